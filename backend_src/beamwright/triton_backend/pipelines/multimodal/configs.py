"""The models of the pipeline: the default ones, with `multimodal_encoders` before the core."""

from beamwright.engine_config import EngineConfig
from beamwright.fields import LIST, MATRIX, SCALAR
from beamwright.triton_backend.config import model_configs as models
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.config.model_configs import EnsembleStep, Model, same_names
from beamwright.triton_backend.config.tensors import TensorSpec
from beamwright.triton_backend.pipelines.other_wires.configs import vllm_model
from beamwright.triton_backend.wire.phases import IS_CANCELLED

ENCODERS = "multimodal_encoders"
IMAGE_INPUTS = (
    TensorSpec("image_url_input", "STRING", LIST),
    TensorSpec("image_bytes_input", "UINT8", (-1, -1, -1, -1)),
)
IMAGE_EMBEDDINGS = TensorSpec("image_embeddings", "FP32", MATRIX)
"""A prompt table. `prompt_embedding_table` is FP16, which would change a float32 model's output."""
ENCODER_INPUTS = (*tensors.TOKEN_INPUTS, *IMAGE_INPUTS, tensors.STOP, tensors.RECEIVED_AT)
ENCODER_OUTPUTS = (
    TensorSpec("expanded_ids", "INT32", LIST),
    TensorSpec("expanded_lengths", "INT32", SCALAR),
    IMAGE_EMBEDDINGS,
    IS_CANCELLED,
)
ENCODED_AS = same_names(ENCODER_OUTPUTS) | {
    "expanded_ids": "input_ids",
    "expanded_lengths": "input_lengths",
}
"""The core's name for each of those."""
ENCODER_SETTINGS = {
    "multimodal_model_path": ("model", str),
    "revision": ("revision", str),
    "dtype": ("dtype", str),
    "device": ("device", str),
    "max_seq_len": ("max_seq_len", int),
    "max_queue_size": ("max_queue_size", int),
    "trust_remote_code": ("trust_remote_code", bool),
}
"""Each parameter of `multimodal_encoders`, with the setting of `EngineConfig` that it holds."""


def multimodal_models(config: EngineConfig, decoupled: bool) -> list[Model]:
    core_inputs = [*tensors.CORE_INPUTS, IMAGE_EMBEDDINGS, IS_CANCELLED]
    # Token ids too, for callers that apply the chat template themselves.
    bls_inputs = [*tensors.TEXT_INPUTS, *tensors.TOKEN_INPUTS, *IMAGE_INPUTS]
    parameters = {key: getattr(config, name) for key, (name, _) in ENCODER_SETTINGS.items()}
    return [
        models.core(config, decoupled, inputs=core_inputs),
        _ensemble(),
        *(
            models.bls(config, streams, name, module="multimodal_bls", inputs=bls_inputs)
            for name, streams in (
                ("tensorrt_llm_bls", decoupled),
                ("tensorrt_llm_bls_unary", False),
            )
        ),
        vllm_model(config, decoupled, "multimodal_vllm"),
        models.python_model(ENCODERS, ENCODERS, parameters, ENCODER_INPUTS, ENCODER_OUTPUTS),
        models.preprocessing(config),
        models.postprocessing(config),
    ]


def _ensemble() -> Model:
    tokenize, generate = models.text_steps(tensors.FORWARDED_INPUTS, same_names(tensors.OUTPUTS))
    encoded = {core_name: name for name, core_name in ENCODED_AS.items()}
    steps = [
        tokenize,
        EnsembleStep(ENCODERS, same_names(ENCODER_INPUTS), same_names(ENCODER_OUTPUTS)),
        EnsembleStep(generate.model_name, {**generate.inputs, **encoded}, generate.outputs),
    ]
    return models.ensemble([*tensors.TEXT_INPUTS, *IMAGE_INPUTS], tensors.OUTPUTS, steps)
