"""Settings fixed when an engine starts."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from beamwright.errors import ConfigError
from beamwright.limits import MAX_DRAFT_TOKENS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_BEAM_WIDTH = 256
DTYPES = ("auto", "float32", "bfloat16", "float16")
QUANTIZATIONS = ("none", "int8", "int4")
KV_CACHE_DTYPES = ("auto", "int8")
KERNEL_CHOICES = ("auto", "reference")
GENERATION_CONFIG_CHOICES = ("none", "auto")
CATALOG_SCORES = ("exact", "renormalized")
MAX_TENSOR_PARALLEL_SIZE = 64
BLOCK_SIZE = 16
"""Tokens in one block of the KV cache."""
WIDE_BEAM_WIDTH = 16
"""From this width on, a search reads its prompt's keys and values for many beams at once."""
ANCESTOR_SPAN = 3 * BLOCK_SIZE
"""Positions past a prompt's full blocks, for which a wide beam can name the block of each token."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """What to load and how much to hold. `None` means "work it out from the model and machine"."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    """A branch, tag or commit of `model` on the hub."""
    generation_config: str = "none"
    """With "auto", the checkpoint's sampling values fill the fields that a request leaves unset."""
    dtype: str = "auto"
    quantization: str = "none"
    kv_cache_dtype: str = "auto"
    device: str = "auto"
    trust_remote_code: bool = False
    kernels: str = "auto"
    cuda_graphs: bool = True
    engines_per_device: int = 1
    """Engines that share the device. Each takes that share of its threads and free memory."""
    tensor_parallel_size: int = 1
    """Processes that hold the model between them: on `device` and the GPUs after it, or a CPU."""
    step_timeout_seconds: int = 300
    """A step or a rank that hangs for this long stops the engine. 0 waits for ever."""

    max_batch_size: int = 256
    """Sequences in one step. Each beam counts as one."""
    max_num_tokens: int | None = None
    """Tokens in one step. A longer prompt is computed in chunks."""
    max_seq_len: int | None = None
    max_beam_width: int | None = None
    max_queue_size: int = 4096
    kv_cache_tokens: int | None = None
    enable_kv_cache_reuse: bool = True
    exclude_input_in_output: bool = False
    stream_interval_ms: int = 100
    """The longest that a stream's tokens are gathered into one response."""
    logits_processors: Mapping[str, str | Callable] = field(default_factory=dict)
    """By the name that requests give: a callable, or where to import it, as `module:attribute`."""

    num_draft_tokens: int = 0
    draft_model: str | None = None
    loras: Mapping[str, str] = field(default_factory=dict)
    """PEFT adapters by name: a folder or a hub name each."""
    lora_cache_bytes: int = 2**30
    """Room for adapters that requests send as tensors, and those loaded from `lora_dir`."""
    lora_dir: str | None = None
    """The only folder from which adapters may be loaded while serving."""
    catalogs: Mapping[str, Any] = field(default_factory=dict)
    """By the name that requests give: a file of items, or the items."""
    catalog_scores: str = "exact"
    """With "renormalized", a catalogue's probabilities are taken among the allowed tokens only."""

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ConfigError(
                    f"{name} is {getattr(self, name)!r}, but must be one of {', '.join(choices)}."
                )
        if self.revision and os.path.isdir(self.model):
            raise ConfigError(
                f"revision is {self.revision!r}, but {self.model} is a folder, which has none."
            )
        for name, least in _LEAST_VALUES.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < least):
                raise ConfigError(f"{name} is {value!r}, but must be an integer from {least} up.")
        for name, most in _MOST_VALUES.items():
            if (value := getattr(self, name)) > most:
                raise ConfigError(f"{name} is {value}, but must be at most {most}.")
        self._require_within("max_beam_width", "max_batch_size", "each beam takes a batch place")
        self._require_within("max_batch_size", "max_num_tokens", "each sequence takes a token")

    def _require_within(self, inner: str, outer: str, reason: str) -> None:
        inner_value, outer_value = getattr(self, inner), getattr(self, outer)
        if inner_value is not None and outer_value is not None and inner_value > outer_value:
            raise ConfigError(
                f"{inner} {inner_value} is more than {outer} {outer_value}, but {reason}."
            )


_CHOICES = {
    "dtype": DTYPES,
    "quantization": QUANTIZATIONS,
    "kv_cache_dtype": KV_CACHE_DTYPES,
    "kernels": KERNEL_CHOICES,
    "generation_config": GENERATION_CONFIG_CHOICES,
    "catalog_scores": CATALOG_SCORES,
}
_LEAST_VALUES = {
    "engines_per_device": 1,
    "tensor_parallel_size": 1,
    "step_timeout_seconds": 0,
    "max_batch_size": 1,
    "max_num_tokens": 1,
    "max_seq_len": 2,
    "max_beam_width": 1,
    "max_queue_size": 1,
    "kv_cache_tokens": BLOCK_SIZE,
    "stream_interval_ms": 0,
    "num_draft_tokens": 0,
    "lora_cache_bytes": 0,
}
_MOST_VALUES = {
    "num_draft_tokens": MAX_DRAFT_TOKENS,
    "tensor_parallel_size": MAX_TENSOR_PARALLEL_SIZE,
    "step_timeout_seconds": 24 * 3600,
}
