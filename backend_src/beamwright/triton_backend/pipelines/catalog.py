"""Which models each pipeline has."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.fields import LIST, MATRIX, SCALAR
from beamwright.triton_backend.adapters.config import adapters_model
from beamwright.triton_backend.config import model_configs as models
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.config.model_configs import Model
from beamwright.triton_backend.config.tensors import TensorSpec
from beamwright.triton_backend.pipelines.disaggregation.configs import disaggregated_models
from beamwright.triton_backend.pipelines.multimodal.configs import multimodal_models
from beamwright.triton_backend.pipelines.other_wires.configs import llmapi_models, vllm_models
from beamwright.triton_backend.pipelines.whisper import whisper_models


def _default(config: EngineConfig, decoupled: bool) -> list[Model]:
    steps = models.text_steps(tensors.FORWARDED_INPUTS, models.same_names(tensors.OUTPUTS))
    return [
        models.core(config, decoupled),
        models.ensemble(tensors.TEXT_INPUTS, tensors.OUTPUTS, steps),
        models.bls(config, decoupled, "tensorrt_llm_bls"),
        models.bls(config, False, "tensorrt_llm_bls_unary"),
        models.preprocessing(config),
        models.postprocessing(config),
    ]


def _gpt(config: EngineConfig, decoupled: bool) -> list[Model]:
    """TensorRT-LLM's older ensemble, always unary. Its texts have a row for each prompt."""
    # It spells `return_log_probs` like our output, and an ensemble cannot use one name twice.
    switch = TensorSpec("output_log_probs", "BOOL", SCALAR)
    inputs = _with_dims(tensors.TEXT_INPUTS, LIST, "text_input", "max_tokens")
    outputs, core_outputs = (
        _with_dims(specs, MATRIX, *models.same_names(tensors.TEXT_OUTPUTS))
        for specs in (tensors.OUTPUTS, tensors.UNSPLIT_CORE_OUTPUTS)
    )
    names = models.same_names(outputs) | {switch.name: "log_probs"}
    steps = models.text_steps([*tensors.FORWARDED_INPUTS, switch], names)
    return [
        models.core(config, False, inputs=[*tensors.CORE_INPUTS, switch], outputs=core_outputs),
        models.ensemble(
            [*inputs, switch], [replace(spec, name=names[spec.name]) for spec in outputs], steps
        ),
        models.preprocessing(config),
        models.postprocessing(config),
    ]


def _with_dims(specs: Iterable[TensorSpec], dims: tuple[int, ...], *names: str) -> list[TensorSpec]:
    return [replace(spec, dims=dims) if spec.name in names else spec for spec in specs]


MODELS_OF: Mapping[str, Callable[[EngineConfig, bool], list[Model]]] = MappingProxyType(
    {
        "default": _default,
        "disaggregated": disaggregated_models,
        "multimodal": multimodal_models,
        "gpt": _gpt,
        "llmapi": llmapi_models,
        "vllm": vllm_models,
        "whisper": whisper_models,
    }
)
PIPELINES = tuple(MODELS_OF)


def models_of(
    pipeline: str, config: EngineConfig, decoupled: bool, generation_url: str | None = None
) -> list[Model]:
    if pipeline not in PIPELINES:
        raise ConfigError(f"pipeline is {pipeline!r}, but must be one of {', '.join(PIPELINES)}.")
    if generation_url is None:
        own = MODELS_OF[pipeline](config, decoupled)
    elif pipeline == "disaggregated":
        own = disaggregated_models(config, decoupled, generation_url)
    else:
        raise ConfigError(f"generation_url needs the disaggregated pipeline, not {pipeline}.")
    return [*own, adapters_model(own)] if config.lora_dir else own
