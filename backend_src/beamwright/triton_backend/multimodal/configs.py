"""The models of the pipeline: the default ones, with `multimodal_encoders` before the core."""

from beamwright.engine_config import EngineConfig
from beamwright.fields import LIST, MATRIX, SCALAR
from beamwright.triton_backend import model_configs as models
from beamwright.triton_backend import tensors
from beamwright.triton_backend.model_configs import Model, Step, same_names
from beamwright.triton_backend.tensors import TensorSpec

ENCODERS = "multimodal_encoders"
IMAGE_INPUTS = (
    TensorSpec("image_url_input", "STRING", LIST),
    TensorSpec("image_bytes_input", "UINT8", (-1, -1, -1, -1)),
)
IMAGE_EMBEDDINGS = TensorSpec("image_embeddings", "FP32", MATRIX)
"""A prompt table. `prompt_embedding_table` is FP16, which would change a float32 model's output."""
ENCODER_OUTPUTS = (
    TensorSpec("expanded_ids", "INT32", LIST),
    TensorSpec("expanded_lengths", "INT32", SCALAR),
    IMAGE_EMBEDDINGS,
)
ENCODED_AS = {
    "expanded_ids": "input_ids",
    "expanded_lengths": "input_lengths",
    IMAGE_EMBEDDINGS.name: IMAGE_EMBEDDINGS.name,
}
"""The core's name for each of those."""
ENCODER_SETTINGS = {
    "multimodal_model_path": ("model", str),
    "dtype": ("dtype", str),
    "device": ("device", str),
    "max_seq_len": ("max_seq_len", int),
    "trust_remote_code": ("trust_remote_code", bool),
}
"""Each parameter of `multimodal_encoders`, with the setting of `EngineConfig` that it holds."""


def multimodal_models(config: EngineConfig, decoupled: bool) -> list[Model]:
    return [
        models.core(config, decoupled, inputs=[*tensors.CORE_INPUTS, IMAGE_EMBEDDINGS]),
        _ensemble(),
        _bls(config, decoupled, "tensorrt_llm_bls"),
        _bls(config, False, "tensorrt_llm_bls_unary"),
        _encoders(config),
        models.preprocessing(config),
        models.postprocessing(config),
    ]


def _ensemble() -> Model:
    tokenize, generate = models.text_steps(tensors.FORWARDED_INPUTS, same_names(tensors.OUTPUTS))
    encoder_inputs = same_names([*tensors.TOKEN_INPUTS, *IMAGE_INPUTS, tensors.STOP])
    encoded = {core_name: name for name, core_name in ENCODED_AS.items()}
    steps = [
        tokenize,
        Step(ENCODERS, encoder_inputs, same_names(ENCODER_OUTPUTS)),
        Step(generate.model_name, {**generate.inputs, **encoded}, generate.outputs),
    ]
    return models.ensemble([*tensors.TEXT_INPUTS, *IMAGE_INPUTS], tensors.OUTPUTS, steps)


def _bls(config: EngineConfig, decoupled: bool, name: str) -> Model:
    """It takes token ids too, for callers that apply the chat template themselves."""
    parameters = {
        "tensorrt_llm_model_name": models.CORE,
        "max_open_requests": config.max_queue_size + config.max_batch_size,
    }
    inputs = [*tensors.TEXT_INPUTS, *tensors.TOKEN_INPUTS, *IMAGE_INPUTS]
    return models.python_model(
        name, "multimodal_bls", parameters, inputs, tensors.OUTPUTS, decoupled
    )


def _encoders(config: EngineConfig) -> Model:
    parameters = {key: getattr(config, name) for key, (name, _) in ENCODER_SETTINGS.items()}
    inputs = [*tensors.TOKEN_INPUTS, *IMAGE_INPUTS, tensors.STOP]
    return models.python_model(ENCODERS, ENCODERS, parameters, inputs, ENCODER_OUTPUTS)
