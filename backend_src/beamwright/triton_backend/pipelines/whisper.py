"""The models of the whisper pipeline: the core, and TensorRT-LLM's `whisper_bls` before it."""

from typing import Any

from beamwright.engine_config import EngineConfig
from beamwright.fields import LIST, SCALAR
from beamwright.media.transcription import SPEECH_FIELDS
from beamwright.triton_backend.config import model_configs as models
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.config.model_configs import Model
from beamwright.triton_backend.config.tensors import TensorSpec

INPUTS = (
    TensorSpec("TEXT_PREFIX", "STRING", SCALAR),
    TensorSpec("WAV", "FP32", LIST),
    TensorSpec("WAV_LENS", "INT32", SCALAR),
    *tensors.inputs_for(SPEECH_FIELDS),
    tensors.STOP,
)
OUTPUTS = (
    TensorSpec("TRANSCRIPTS", "STRING", SCALAR),
    TensorSpec("finish_reason", "STRING", SCALAR),
)


def whisper_models(config: EngineConfig, decoupled: bool) -> list[Model]:
    own: dict[str, Any] = {"module": "whisper_bls", "inputs": INPUTS, "outputs": OUTPUTS}
    own |= models.tokenizer_parameters(config)
    return [
        models.core(config, decoupled),
        models.bls(config, decoupled, "whisper_bls", **own),
        models.bls(config, False, "whisper_bls_unary", **own),
    ]
