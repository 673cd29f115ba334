"""The config of each kind of model, built from the tensor lists."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beamwright.engine_config import EngineConfig
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.config.parameters import engine_parameters, write_parameters
from beamwright.triton_backend.config.pbtxt import Message, Symbol
from beamwright.triton_backend.config.tensors import TensorSpec

CORE = "tensorrt_llm"
RENAMED_CORE = "beamwright_core"
"""The core's name where TensorRT-LLM's LLM API model has taken its own."""
PREPROCESSING = "preprocessing"
MAX_ROWS = 256
"""Prompts in one request: Triton's max_batch_size, which has no bearing on the engine's."""


@dataclass(frozen=True)
class Model:
    config: Message
    module: str | None = None
    """Where in `triton_backend.models` its class is. An ensemble has none."""


@dataclass(frozen=True)
class EnsembleStep:
    """One model of an ensemble. Each map goes from that model's tensor to the ensemble's."""

    model_name: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


def same_names(specs: Iterable[TensorSpec]) -> dict[str, str]:
    return {spec.name: spec.name for spec in specs}


def core(
    config: EngineConfig,
    decoupled: bool,
    name: str = CORE,
    inputs: Sequence[TensorSpec] = tensors.CORE_INPUTS,
    outputs: Sequence[TensorSpec] = tensors.CORE_OUTPUTS,
) -> Model:
    # KIND_AUTO is one instance on each GPU, or one on the CPU. Otherwise the engine finds its own.
    is_placed = config.device in ("auto", "cuda") and config.tensor_parallel_size == 1
    kind = "KIND_AUTO" if is_placed else "KIND_CPU"
    return python_model(name, "core", engine_parameters(config), inputs, outputs, decoupled, kind)


def bls(
    config: EngineConfig,
    decoupled: bool,
    name: str,
    core: str = CORE,
    module: str = "bls",
    inputs: Sequence[TensorSpec] = tensors.TEXT_INPUTS,
    outputs: Sequence[TensorSpec] = tensors.OUTPUTS,
    **own_parameters: Any,
) -> Model:
    parameters = {
        "tensorrt_llm_model_name": core,
        "max_open_requests": config.max_queue_size + config.max_batch_size,
        **own_parameters,
    }
    return python_model(name, module, parameters, inputs, outputs, decoupled)


def preprocessing(config: EngineConfig) -> Model:
    parameters = {**tokenizer_parameters(config), "add_special_tokens": True}
    inputs, outputs = tensors.PREPROCESSING_INPUTS, tensors.PREPROCESSING_OUTPUTS
    return python_model(PREPROCESSING, "preprocessing", parameters, inputs, outputs)


def postprocessing(config: EngineConfig) -> Model:
    parameters = {**tokenizer_parameters(config), "skip_special_tokens": True}
    inputs, outputs = tensors.POSTPROCESSING_INPUTS, tensors.POSTPROCESSING_OUTPUTS
    return python_model("postprocessing", "postprocessing", parameters, inputs, outputs)


def text_steps(
    forwarded: Iterable[TensorSpec], outputs: Mapping[str, str], core: str = CORE
) -> list[EnsembleStep]:
    """Tokenize, then generate.

    Preprocessing sees `stop` so that it can let junk text pass. It sees `max_tokens` so that it
    can name a missing text: Triton fails a step with no inputs by itself, and obscurely.
    """
    seen = {"QUERY": "text_input", "REQUEST_OUTPUT_LEN": "max_tokens", "stop": "stop"}
    seen["add_special_tokens"] = "add_special_tokens"
    tokenized = dict(tensors.TOKENIZED_AS) | same_names([tensors.RECEIVED_AT])
    return [
        EnsembleStep(PREPROCESSING, seen, tokenized),
        EnsembleStep(
            core, {name: name for name in tokenized.values()} | same_names(forwarded), outputs
        ),
    ]


def ensemble(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], steps: Sequence[EnsembleStep]
) -> Model:
    return Model(
        {
            "name": "ensemble",
            "platform": "ensemble",
            "max_batch_size": MAX_ROWS,
            **_declare(inputs, outputs),
            "ensemble_scheduling": {"step": [_step(step) for step in steps]},
        }
    )


def python_model(
    name: str,
    module: str,
    parameters: Mapping[str, Any],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    decoupled: bool = False,
    kind: str = "KIND_CPU",
) -> Model:
    config = {
        "name": name,
        "backend": "python",
        "max_batch_size": MAX_ROWS,
        "model_transaction_policy": {"decoupled": decoupled},
        "instance_group": {"count": 1, "kind": Symbol(kind)},
        "parameters": write_parameters(parameters),
        **_declare(inputs, outputs),
    }
    return Model(config, module)


def tokenizer_parameters(config: EngineConfig) -> dict[str, Any]:
    return {
        "tokenizer_dir": config.model,
        "revision": config.revision,
        "trust_remote_code": config.trust_remote_code,
    }


def _declare(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> Message:
    # No input is required of Triton: `stop` comes alone, and `max_tokens` has two spellings.
    return {
        "input": [{**_tensor(spec), "optional": True} for spec in inputs],
        "output": [_tensor(spec) for spec in outputs],
    }


def _tensor(spec: TensorSpec) -> Message:
    return {"name": spec.name, "data_type": Symbol(f"TYPE_{spec.wire_type}"), "dims": spec.dims}


def _step(step: EnsembleStep) -> Message:
    return {
        "model_name": step.model_name,
        "model_version": -1,
        "input_map": [{"key": key, "value": value} for key, value in step.inputs.items()],
        "output_map": [{"key": key, "value": value} for key, value in step.outputs.items()],
    }
