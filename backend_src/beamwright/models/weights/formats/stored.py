"""What the readers of quantized formats share."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from beamwright.kernels.quantized import LEAST_GROUP, UNIT_SPAN, Quantized, join_nibbles
from beamwright.models.weights.quantized_tensor import QuantizedTensor
from beamwright.models.weights.shard import Cut

_SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float32)


class Stored(NamedTuple):
    """One weight of a checkpoint."""

    name: str
    """What a plain checkpoint calls it."""
    parts: Mapping[str, str]
    """For each argument of `read`, the tensor that holds it, if the checkpoint has that."""
    read: Callable[..., Quantized]
    is_transposed: bool = False
    has_inputs_first: bool = False
    """Its parts are laid out `[in, out]`."""

    def cut_parts(self, parts: Mapping[str, Tensor], cut: Cut) -> dict[str, Any] | None:
        """The parts of one rank's share. None if the cut goes through a word or a group."""
        axis, shares = int(cut.along == ("outputs" if self.has_inputs_first else "inputs")), {}
        for key, part in parts.items():
            if key == "shape":
                shares[key] = part.index_fill(0, torch.tensor(axis), cut.size)
            elif key == "g_idx":
                own = part[cut.start : cut.stop] if cut.along == "inputs" else part
                shares[key] = own - own.min().clamp(min=0)
            elif (share := cut.of_packed(part, axis)) is not None:
                shares[key] = share
            else:
                return None
        return shares


class Deferred(NamedTuple):
    """Is read only when transformers' loader slices it."""

    read: Callable[[Cut | None], Tensor]
    cut: Cut | None = None

    def __getitem__(self, _: Any) -> Tensor:  # type: ignore[override]
        return self.read(self.cut)


class InFile(NamedTuple):
    """A tensor of a safetensors file."""

    file: str
    name: str
    handle: Any

    def __getitem__(self, _: Any) -> Tensor:  # type: ignore[override]
        return self.handle[...]


def mapped(source: InFile | Tensor) -> Tensor:
    """Maps the tensor into memory, so only what is copied out gets read.

    A safetensors handle reads the whole tensor for any slice.
    """
    if isinstance(source, Tensor):
        return source
    with safe_open(source.file, "pt", backend="mmap") as reader:
        return reader.get_tensor(source.name)


def share_of(source: Deferred | InFile | Tensor, cut: Cut) -> Deferred:
    if isinstance(source, Deferred):
        return Deferred(source.read, cut)
    return Deferred(lambda _: cut.of(mapped(source)))


def layers_with(names: Iterable[str], suffix: str) -> Iterator[str]:
    return (name.removesuffix(suffix) for name in names if name.endswith(suffix))


def require(method: str, setting: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        served = " or ".join(dict.fromkeys(str(each) for each in allowed if each is not None))
        raise ValueError(f"its {method} {setting} is {value}, but must be {served or 'unset'}.")


def as_tensor(weight: Quantized, dtype: torch.dtype, is_transposed: bool = False) -> Tensor:
    """Rows or groups of a length that no kernel takes are rare, and are held plain."""
    rows, width = weight.shape[:-1], weight.shape[-1]
    for name, plane in weight.planes.items():
        count = -(-width // (UNIT_SPAN if name.endswith("units") else weight.group))
        if name != "codes" and plane.shape != (*rows, count):
            raise IndexError(f"{name} has the shape {list(plane.shape)}.")
    tensor = QuantizedTensor(weight, dtype, is_transposed)
    return tensor.plain() if width % LEAST_GROUP or weight.group % LEAST_GROUP else tensor


def span_of(length: int, count: int, stated: Iterable[int | None] = ()) -> int:
    """How many of `length` share each of `count` scales. The last may cover fewer."""
    spans = (length, *filter(None, stated), length // count)
    return next(span for span in spans if span > 0 and -(-length // span) == count)


def by_row(factors: Tensor, shape: torch.Size, heights: Iterable[int | None] = ()) -> Tensor:
    """`[..., out, groups]` from factors for a whole tensor, for rows, or for blocks of rows."""
    if factors.is_floating_point() and factors.dtype not in _SCALE_TYPES:
        factors = factors.float()
    factors = factors.reshape(*factors.shape, *[1] * (len(shape) - factors.ndim))
    height = span_of(shape[-2], factors.shape[-2], heights)
    return factors.repeat_interleave(height, -2)[..., : shape[-2], :].contiguous()


def integers(
    codes: Tensor,
    bits: int,
    group: int,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
) -> Quantized:
    """Builds weights from `[out, in]` codes of a byte each.

    Codes and zeros are unsigned, and `groups` gives each input's group.
    """
    order = None
    if groups is not None and not torch.equal(
        groups.long(), even := torch.arange(len(groups)) // group
    ):
        ordered, order = groups.long().sort(stable=True)
        if not torch.equal(ordered, even):
            raise ValueError("its g_idx makes groups of different sizes.")
        codes = codes[..., order]
    if zeros is not None:
        zeros = (zeros.short() - 2 ** (bits - 1)).to(torch.int8).contiguous()
    codes = (codes if bits == 8 else join_nibbles(codes)).contiguous()
    kind: Any = f"int{bits}"
    return Quantized(kind, codes, group, scales.contiguous(), zeros, order=order)
