"""What a model's config alone tells: whether it can be served, and how far."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
)
from transformers import logging as transformers_logging

from beamwright.errors import ConfigError
from beamwright.gguf_files import settings_of
from beamwright.models.weights.formats import check_quantization

_LENGTH_SETTINGS = (
    *("max_position_embeddings", "max_seq_len"),
    *("max_target_positions", "max_decoder_position_embeddings"),
)
_UNBOUNDED_ENCODER = 4096
"""The input limit of an encoder that has none of its own, such as T5's.

Its cost is quadratic, and comes in one step.
"""


class EncoderLimits(NamedTuple):
    longest: int
    """Positions of its output."""
    num_mels: int
    """0 for one that reads tokens."""


def check_supported(model: str, trust_remote_code: bool, revision: str | None = None) -> None:
    """Refuses what the config rules out, before any weights are fetched."""
    read_supported_config(model, trust_remote_code, revision)


def read_supported_config(model: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    source, revision = settings_of(model, revision)
    with failures_as(f"Cannot read the config of model {model}"):
        config = AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=trust_remote_code
        )
    with failures_as(f"Cannot serve {model} ({config.model_type})"):
        if obstacle := _find_obstacle(config):
            raise ValueError(f"{obstacle}.")
        check_quantization(config)
    return config


@contextmanager
def failures_as(context: str) -> Iterator[None]:
    """Loaders raise many types, with paragraphs of advice. Users get the cause in one line."""
    try:
        yield
    except Exception as error:
        cause, _, rest = str(error).strip().partition("\n")
        if cause.endswith(":"):
            cause += " " + rest.strip().partition("\n")[0]
        elif isinstance(error, KeyError) and error.args and cause == repr(error.args[0]):
            cause = f"{cause} is unknown or missing."
        raise ConfigError(f"{context}: {cause or type(error).__name__}") from error


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silences what transformers says of weights or code that will not be used."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def longest_sequence(config: Any) -> int | None:
    limits = (getattr(config, name, None) or 0 for name in _LENGTH_SETTINGS)
    return next((limit for limit in limits if limit > 0), None)


def encoder_limits(config: Any, max_seq_len: int | None) -> EncoderLimits | None:
    if not config.is_encoder_decoder:
        return None
    if config.model_type == "whisper":
        return EncoderLimits(config.max_source_positions, config.num_mel_bins)
    own = getattr(config, "max_encoder_position_embeddings", None)
    own = own or longest_sequence(config.get_text_config(encoder=True))
    return EncoderLimits(min(filter(None, (own, max_seq_len)), default=_UNBOUNDED_ENCODER), 0)


def short_rope_length(config: Any) -> int:
    """The longest sequence that takes LongRoPE's short positions, or 0 without LongRoPE."""
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):
        if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
            return settings["original_max_position_embeddings"]
    return 0


def auto_class_for(config: Any) -> Any:
    """A vision-language checkpoint is read by the class that wrote it."""
    remote = getattr(config, "auto_map", {})
    if config.is_encoder_decoder:
        if type(config) in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            return AutoModelForSeq2SeqLM
        if config.model_type == "whisper":
            return AutoModelForSpeechSeq2Seq
        return AutoModelForSeq2SeqLM if "AutoModelForSeq2SeqLM" in remote else None
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.sub_configs:
        return AutoModelForImageTextToText
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote:
        return AutoModelForCausalLM
    is_known = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return (
        AutoModelForImageTextToText if is_known or "AutoModelForImageTextToText" in remote else None
    )


def _find_obstacle(config: Any) -> str | None:
    if auto_class_for(config):
        return None
    if config.is_encoder_decoder:
        return "its encoder reads neither text nor Whisper's audio features"
    return "it is not a causal language model"
