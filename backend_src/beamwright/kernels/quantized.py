"""The layouts that every quantized format is read into, and their plain torch arithmetic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

Kind = Literal["int8", "int4", "fp8", "fp4"]
BITS = {"int8": 8, "int4": 4, "fp8": 8, "fp4": 4}
LEAST_GROUP = 16
"""Kernels take groups and rows whose length is a multiple of this."""
UNIT_SPAN = 256
"""Inputs that share a scale's or an offset's unit."""
OWN_GROUP = 32
"""The group that `quantize` makes, as ggml's plain types do."""
FACTORS = ("scales", "zeros", "offsets", "scale_units", "offset_units")

_UNITS = {"scales": "scale_units", "offsets": "offset_units", "zeros": ""}
_CHUNK = 2**18
"""Weights handled at a time, so that their float32 copies stay in the processor's cache."""
_TRIES = 6


@dataclass(frozen=True, eq=False)
class Quantized:
    """Weights `[..., out, in]`: (value - zero) * scale * its unit + offset * its unit.

    Each of `FACTORS` is `[..., out, groups]` or, for a unit, `[..., out, in / UNIT_SPAN]`, in
    int8 or any float type. Only integer kinds have zeros or offsets, and never both.
    """

    kind: Kind
    codes: Tensor
    """uint8: an integer plus `center`, E4M3, or E2M1. Of two in a byte, the first is low."""
    group: int
    """Neighbouring inputs that share a scale. A row's last group may be short."""
    scales: Tensor
    zeros: Tensor | None = None
    offsets: Tensor | None = None
    scale_units: Tensor | None = None
    offset_units: Tensor | None = None
    order: Tensor | None = None
    """int64 `[..., in]`: the input that each column multiplies. Kernels are never given one."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.codes.shape[:-1], self.codes.shape[-1] * 8 // BITS[self.kind]])

    @property
    def center(self) -> int:
        """The code of an integer kind whose value is 0. Beside offsets, int4 has no sign."""
        return 128 if self.kind == "int8" else 8 * (self.kind == "int4" and self.offsets is None)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def planes(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output."""
        named = ((name, getattr(self, name)) for name in ("codes", *FACTORS))
        return {name: plane for name, plane in named if plane is not None}

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes.values())

    @property
    def layout(self) -> tuple[Any, ...]:
        """What weights must share to be joined, or to run the same compiled kernel."""
        rows = ((name, plane.dtype, plane.shape[-1]) for name, plane in self.planes.items())
        return self.kind, self.group, *rows

    def map(self, change: Callable[[Tensor], Tensor], axis: int = -2) -> "Quantized":
        """`change` acts along `axis`, which is that of the outputs or an earlier one."""
        changed: dict[str, Any] = {name: change(plane) for name, plane in self.planes.items()}
        if self.order is not None and axis != -2:
            changed["order"] = change(self.order.unsqueeze(-2)).squeeze(-2)
        return replace(self, **changed)

    def to(self, device: torch.device) -> "Quantized":
        return self.map(lambda plane: plane.to(device), axis=0)

    def copy_(self, source: "Quantized") -> None:
        for name, plane in self.planes.items():
            plane.copy_(source.planes[name])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        rows = self.map(lambda plane: plane.flatten(0, -2))
        weight = torch.empty(rows.shape, dtype=dtype, device=self.device)
        for chunk in row_chunks(weight):
            weight[chunk] = rows.rows(chunk)._exact()
        weight = weight.view(self.shape)
        if self.order is None:
            return weight
        return weight.gather(-1, self.order.argsort().unsqueeze(-2).expand_as(weight))

    def rows(self, which: Tensor | slice) -> "Quantized":
        """Some rows of a two-dimensional weight."""
        return self.map(lambda plane: plane[which])

    def columns(self, start: int, stop: int) -> "Quantized | None":
        """The same weights, in smaller groups if need be. None if no kernel takes those."""
        if self.order is not None:
            raise ValueError("its g_idx reorders inputs, which its config does not say.")
        if (group := math.gcd(self.group, start, stop)) % LEAST_GROUP:
            return None
        firsts, bits = torch.arange(start, stop, group, device=self.device), BITS[self.kind]
        planes: dict[str, Any] = {"codes": self.codes[..., start * bits // 8 : stop * bits // 8]}
        for name, units_name in _UNITS.items():
            if (plane := getattr(self, name)) is not None:
                planes[name] = plane[..., firsts // self.group]
            if (units := getattr(self, units_name, None)) is None:
                continue
            if start % UNIT_SPAN:
                planes[name] = planes[name] * units[..., firsts // UNIT_SPAN].float()
            else:
                planes[units_name] = units[..., start // UNIT_SPAN : -(-stop // UNIT_SPAN)]
        return Quantized(self.kind, group=group, **planes)

    def _exact(self) -> Tensor:
        weight, width = self._values(), self.shape[-1]

        def each(plane: Tensor, span: int) -> Tensor:
            return plane.float()[:, :, None].expand(-1, -1, span).flatten(1)[:, :width]

        def with_unit(plane: Tensor, units: Tensor | None) -> Tensor:
            spread = each(plane, self.group)
            return spread if units is None else spread * each(units, UNIT_SPAN)

        if self.zeros is not None:
            weight -= each(self.zeros, self.group)
        weight *= with_unit(self.scales, self.scale_units)
        if self.offsets is not None:
            weight += with_unit(self.offsets, self.offset_units)
        return weight

    def _values(self) -> Tensor:
        codes = self.codes if BITS[self.kind] == 8 else split_nibbles(self.codes)
        if self.kind == "fp8":
            return codes.view(torch.float8_e4m3fn).float()
        if self.kind == "fp4":
            # Its bits, moved to the same places in a half, give the value over 2**14.
            halves = (codes & 8).short() << 12 | (codes & 7).short() << 9
            return halves.view(torch.float16).float().mul_(2**14)
        return codes.float().sub_(self.center)


def split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def row_chunks(matrix: Tensor | Quantized) -> list[slice]:
    rows, width = matrix.shape
    count = max(_CHUNK * (1 if matrix.device.type == "cpu" else 64) // width, 1)
    return [slice(first, first + count) for first in range(0, rows, count)]


def can_join(weights: Sequence[Quantized], axis: int = -2) -> bool:
    """Side by side, outputs must also take their inputs in the same order."""
    first = weights[0]

    def is_alike(order: Tensor | None) -> bool:
        if order is None or first.order is None:
            return order is first.order
        return axis != -2 or torch.equal(order, first.order)

    return all(each.layout == first.layout and is_alike(each.order) for each in weights)


def join(weights: Sequence[Quantized], axis: int = -2) -> Quantized:
    """`torch.cat` along a negative axis, for weights that `can_join`."""
    first = weights[0]
    joined: dict[str, Any] = {
        name: torch.cat([each.planes[name] for each in weights], axis) for name in first.planes
    }
    if orders := [each.order for each in weights if each.order is not None and axis != -2]:
        joined["order"] = torch.cat(orders, axis + 1)
    return replace(first, **joined)


def can_quantize(width: int) -> bool:
    return width % OWN_GROUP == 0


def quantize(weight: Tensor, kind: Kind) -> Quantized:
    """Rounds to int8 or int4, with a float16 scale for each 32 inputs."""
    rows, center = weight.flatten(0, -2), 2 ** (BITS[kind] - 1)
    codes = rows.new_empty(len(rows), rows.shape[1] * BITS[kind] // 8, dtype=torch.uint8)
    scales = rows.new_empty(len(rows), rows.shape[1] // OWN_GROUP, dtype=torch.float16)
    for chunk in row_chunks(rows):
        groups = rows[chunk].float().unflatten(1, (-1, OWN_GROUP))
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        # There is one more step below zero than above, so the largest weight is sent that way.
        peak = torch.where(high > -low, high, low)
        scale = (_best_tried_scale if kind == "int8" else _least_squares_scale)(
            groups, peak, center
        )
        plain = _nearest(groups, scale.float(), center).add_(center).flatten(1).to(torch.uint8)
        codes[chunk] = plain if kind == "int8" else join_nibbles(plain)
        scales[chunk] = scale[..., 0]
    flat = Quantized(kind, codes, OWN_GROUP, scales)
    return flat.map(lambda plane: plane.unflatten(0, weight.shape[:-1]))


def _least_squares_scale(groups: Tensor, peak: Tensor, center: int) -> Tensor:
    """The scale that best fits the steps of the plain one, by least squares."""
    values = _nearest(groups, peak / -center, center)
    return _half((groups * values).sum(2, True) / values.square().sum(2, True).clamp_(min=1))


def _best_tried_scale(groups: Tensor, peak: Tensor, center: int) -> Tensor:
    """Tries a few slightly wider scales, and keeps the one with the least rounding error."""
    scales = _half(peak / -torch.arange(center, center - _TRIES, -1, device=peak.device))
    errors = [
        _nearest(groups, scale, center).mul_(scale).sub_(groups).square_().sum(2)
        for scale in scales.float().split(1, 2)
    ]
    return scales.gather(2, torch.stack(errors, 2).argmin(2, keepdim=True))


def _half(scales: Tensor) -> Tensor:
    return scales.clamp_(-65504, 65504).half()


def _nearest(groups: Tensor, scale: Tensor, center: int) -> Tensor:
    inverse = scale.reciprocal().nan_to_num_(0, 0, 0)
    return (groups * inverse).round_().clamp_(-center, center - 1)
