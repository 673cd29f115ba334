"""The models of the llmapi and vllm pipelines. Their own tensors have no batch axis."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from beamwright.engine_config import EngineConfig
from beamwright.fields import LIST, SCALAR
from beamwright.triton_backend.config import model_configs as models
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.config.model_configs import Model
from beamwright.triton_backend.config.tensors import TensorSpec

VLLM_MODEL = "vllm_model"
SAMPLING_PARAM = "sampling_param_"


def _specs(wire_type: str, dims: tuple[int, ...], names: str, prefix: str = "") -> list[TensorSpec]:
    return [TensorSpec(prefix + name, wire_type, dims) for name in names.split()]


_LLMAPI_INPUTS = (
    *_specs("STRING", LIST, "text_input sampling_param_stop"),
    *_specs("INT32", SCALAR, "best_of top_k max_tokens", SAMPLING_PARAM),
    *_specs("FP32", SCALAR, "temperature top_p frequency_penalty presence_penalty", SAMPLING_PARAM),
    *_specs("UINT64", SCALAR, "seed", SAMPLING_PARAM),
    *_specs("BOOL", SCALAR, "exclude_input_from_output return_perf_metrics", SAMPLING_PARAM),
    *_specs("BOOL", SCALAR, "finish_reason stop_reason cumulative_logprob", "return_"),
    tensors.STOP,
)
_LLMAPI_OUTPUTS = (
    *_specs("STRING", LIST, "text_output finish_reason stop_reason"),
    *_specs("FP32", LIST, "cumulative_logprob"),
    *_specs("INT32", LIST, "reused_block missed_block", "kv_cache_"),
    *_specs("INT32", LIST, "alloc_new_blocks alloc_total_blocks", "kv_cache_"),
    *_specs("FP32", LIST, "kv_cache_hit_rate"),
)
# There is no `stop` tensor, since /generate would put vLLM's stop strings in it.
_VLLM_INPUTS = (
    *_specs("STRING", SCALAR, "text_input sampling_parameters"),
    *_specs("STRING", LIST, "image"),
    *_specs("BOOL", SCALAR, "finish_reason cumulative_logprob logprobs", "return_"),
)
_VLLM_OUTPUTS = (
    *_specs("STRING", LIST, "text_output finish_reason"),
    *_specs("FP32", LIST, "cumulative_logprob"),
    *_specs("STRING", LIST, "logprobs"),
    *_specs("UINT32", SCALAR, "num_input_tokens"),
    *_specs("UINT32", LIST, "num_output_tokens"),
)


def llmapi_models(config: EngineConfig, decoupled: bool) -> list[Model]:
    core = models.RENAMED_CORE
    return [
        *_around_core(config, decoupled, core),
        _model(config, decoupled, models.CORE, core, "llmapi", _LLMAPI_INPUTS, _LLMAPI_OUTPUTS),
    ]


def vllm_models(config: EngineConfig, decoupled: bool) -> list[Model]:
    return [*_around_core(config, decoupled, models.CORE), vllm_model(config, decoupled)]


def vllm_model(
    config: EngineConfig, decoupled: bool, module: str = "vllm", core: str = models.CORE
) -> Model:
    tokenizer = models.tokenizer_parameters(config)
    return _model(
        config, decoupled, VLLM_MODEL, core, module, _VLLM_INPUTS, _VLLM_OUTPUTS, **tokenizer
    )


def _around_core(config: EngineConfig, decoupled: bool, core: str) -> list[Model]:
    """Adds the ensemble, which the client and `beamwright generate` use."""
    steps = models.text_steps(tensors.FORWARDED_INPUTS, models.same_names(tensors.OUTPUTS), core)
    return [
        models.core(config, decoupled, core),
        models.ensemble(tensors.TEXT_INPUTS, tensors.OUTPUTS, steps),
        models.preprocessing(config),
    ]


def _model(
    config: EngineConfig,
    decoupled: bool,
    name: str,
    core: str,
    module: str,
    inputs: Iterable[TensorSpec],
    outputs: Iterable[TensorSpec],
    **parameters: Any,
) -> Model:
    all_inputs, all_outputs = _plus(inputs, tensors.FIELD_INPUTS), _plus(outputs, tensors.OUTPUTS)
    model = models.bls(config, decoupled, name, core, module, all_inputs, all_outputs, **parameters)
    return replace(model, config={**model.config, "max_batch_size": 0})


def _plus(theirs: Iterable[TensorSpec], ours: Iterable[TensorSpec]) -> list[TensorSpec]:
    by_name = {spec.name: spec for spec in theirs}
    return [*by_name.values(), *(spec for spec in ours if spec.name not in by_name)]
