"""Serve Hugging Face language models with every decoding control."""

from typing import TYPE_CHECKING, Any

from beamwright.engine_config import EngineConfig
from beamwright.errors import BeamwrightError, InvalidRequestError
from beamwright.outputs import RequestOutput, Segment, SequenceOutput, Transcription
from beamwright.sampling_config import SamplingConfig

if TYPE_CHECKING:
    from beamwright.engine.llm import LLM

__all__ = [
    "LLM",
    "BeamwrightError",
    "EngineConfig",
    "InvalidRequestError",
    "RequestOutput",
    "SamplingConfig",
    "Segment",
    "SequenceOutput",
    "Transcription",
]


def __getattr__(name: str) -> Any:
    # The tokenizer and BLS processes import this package and must stay free of torch.
    if name == "LLM":
        from beamwright.engine.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
