"""An encoder-decoder as the paged network sees it: two stacks of the model's own modules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from beamwright.models.step_inputs import StepInputs


@dataclass(frozen=True, kw_only=True)
class Attention:
    norm: Any
    query: Any
    key: Any
    value: Any
    output: Any


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    norm: Any
    up: Any
    activation: Callable[[Tensor], Tensor]
    multiplier: Any = None
    """In a gated layer, its outputs multiply the activations."""
    down: Any


@dataclass(frozen=True, kw_only=True)
class Stack:
    embed: Callable[[StepInputs], Tensor]
    """All that comes before the first layer."""
    attentions: Sequence[Attention]
    cross_attentions: Sequence[Attention]
    feed_forwards: Sequence[FeedForward]
    final_norm: Any
    """None where each norm follows its layer, and does not precede it."""
    heads: int
    head_dim: int
    scale: float
    biases: Callable[[], Tensor] | None = None
    """Self-attention's relative position biases, as `paged_attention` takes them."""


@dataclass(frozen=True, kw_only=True)
class Stacks:
    encoder: Stack
    decoder: Stack
    logits: Callable[[Tensor], Tensor]


Describe = TypeVar("Describe", bound=Callable[[Any], Stacks])

FAMILIES: dict[str, Callable[[Any], Stacks]] = {}


def describes(*model_types: str) -> Callable[[Describe], Describe]:
    """The function gets the model, before its layers are packed and again after."""

    def register(describe: Describe) -> Describe:
        FAMILIES.update(dict.fromkeys(model_types, describe))
        return describe

    return register


def stacks_of(model: Any) -> Stacks:
    """An exception says why the model cannot be paged."""
    describe = FAMILIES.get(model.config.model_type)
    if describe is None or not type(model).__module__.startswith("transformers."):
        raise ValueError("it is an encoder-decoder of another family than T5's and BART's")
    stacks = describe(model)
    if len({(each.heads, each.head_dim) for each in (stacks.encoder, stacks.decoder)}) > 1:
        raise ValueError("its encoder's heads differ from its decoder's")
    return stacks
