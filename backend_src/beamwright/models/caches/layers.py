"""What each layer of a model keeps, and what it asks of the kernels."""

from dataclasses import dataclass
from typing import NamedTuple

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.cache_spec import WHOLE_CONTEXT, Reach


@dataclass(frozen=True, kw_only=True)
class AttentionLayer:
    heads: int
    """0 for the keys of a sparse attention's indexer, which no kernel attends to."""
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float = 1.0
    reach: Reach = WHOLE_CONTEXT
    softcap: float = 0.0
    has_sinks: bool = False
    has_slopes: bool = False
    num_biases: int = 0
    """The number of relative position biases for each head."""
    has_cross_attention: bool = False
    is_latent: bool = False
    """A value is the start of its key, and is not kept apart."""
    source: int | None = None
    """The earlier layer whose keys and values this one reads, and so keeps none."""
    scale_size: int = 0
    """What each head of a token takes besides, in an int8 cache."""

    @property
    def key_size(self) -> int:
        """Elements in a block."""
        return self.kv_heads * BLOCK_SIZE * (self.head_dim + self.scale_size)

    @property
    def value_size(self) -> int:
        width = 0 if self.is_latent else self.value_dim + self.scale_size
        return self.kv_heads * BLOCK_SIZE * width


class ConvLayer(NamedTuple):
    taps: int
    channels: int
    has_bias: bool

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.taps - 1, self.channels


class ScanLayer(NamedTuple):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    decay_dim: int
    has_rates: bool
    has_beta: bool

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.heads, self.key_dim, self.value_dim


class Layers(NamedTuple):
    """A model's cached layers, in the order in which a forward pass calls them."""

    attention: tuple[AttentionLayer, ...] = ()
    states: tuple[ConvLayer | ScanLayer, ...] = ()
