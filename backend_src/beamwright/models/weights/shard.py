"""One rank's part of a weight, and of the layer that has it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from beamwright.kernels.collectives import Ranks
from beamwright.models.weights.quantized_tensor import QuantizedTensor


class Cut(NamedTuple):
    """`start` to `stop`, of the `length` that a weight has on one axis."""

    along: Literal["outputs", "inputs", "experts"]
    axis: int
    start: int
    stop: int
    length: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def of(self, weight: Tensor) -> Tensor:
        """A copy, which keeps nothing of the whole alive."""
        if weight.ndim <= self.axis or weight.shape[self.axis] != self.length:
            raise ValueError(f"a weight of shape {list(weight.shape)} does not fit its config.")
        if isinstance(weight, QuantizedTensor):
            return weight.part(self.axis, self.start, self.stop)
        return _copy(weight.narrow(self.axis, self.start, self.size))

    def of_packed(self, packed: Tensor, axis: int) -> Tensor | None:
        """For words of codes, or scales. None if the cut goes through one of them.

        Only powers of two are taken, since any other ratio may hide a short last group.
        """
        if packed.ndim <= axis or packed.shape[axis] == 1:
            return _copy(packed)
        span, rest = divmod(self.length, packed.shape[axis])
        if rest or span.bit_count() != 1 or self.start % span or self.stop % span:
            return None
        return _copy(packed.narrow(axis, self.start // span, self.size // span))

    def resized(self, shape: torch.Size, size: int) -> torch.Size:
        return torch.Size([*shape[: self.axis], size, *shape[self.axis + 1 :]])


@dataclass(frozen=True)
class Shard:
    """A layer that holds a part of its weight has one of these as its `shard`."""

    ranks: Ranks
    cut: Cut
    gathered_width: int = 0
    """The most outputs that a rank has, if the next layer needs all the ranks' side by side."""

    def combine(self, outputs: Tensor) -> Tensor:
        if self.cut.along != "outputs":
            return self.ranks.sum(outputs)
        if not self.gathered_width:
            return outputs
        if missing := self.gathered_width - self.cut.size:
            outputs = functional.pad(outputs, (0, missing))
        return self.ranks.concatenate(outputs, -1)[..., : self.cut.length].contiguous()

    def localize(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens' or experts' places on this rank, and which of them another rank has."""
        places = indices - self.cut.start
        held = places.clamp(0, self.cut.size - 1)
        return held, held != places

    def look_up(self, embed: Callable[[Tensor], Tensor], token_ids: Tensor) -> Tensor:
        places, is_foreign = self.localize(token_ids)
        return self.ranks.sum(embed(places).masked_fill(is_foreign[..., None], 0))


def shard_of(layer: object) -> Shard | None:
    return getattr(layer, "shard", None)


def _copy(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)
