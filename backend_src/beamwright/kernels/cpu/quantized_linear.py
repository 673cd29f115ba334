"""Matrix products over quantized weights, with the same sums for a row whatever its batch.

The inputs are rounded to int8 first, with a scale for each step of 32 or 16. A panel holds its
factors and then its codes, so that a product reads memory from start to end.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.cpu.native.compiler import helper, outlined_helper
from beamwright.kernels.cpu.native.functions import nearest
from beamwright.kernels.cpu.native.huge_pages import WEIGHT_PAGES
from beamwright.kernels.cpu.native.launch import Call, Kernel
from beamwright.kernels.cpu.native.memory import load, store
from beamwright.kernels.cpu.native.packed_tiles import (
    CENTERS,
    ELEMENTS,
    PACKED_ROWS,
    SCALE_FACTORS,
    add_packed_tile,
    evens_first,
)
from beamwright.kernels.cpu.native.pointers import (
    Floats,
    Ints,
    Longs,
    Stored,
    Values,
    as_bfloats,
    as_bytes,
    as_floats,
    as_halves,
    as_ints,
    local_floats,
)
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.tiles import PANEL, fill_panels
from beamwright.kernels.cpu.native.vectors import (
    LANES,
    lane_max,
    lane_sum,
    larger,
    multiply_add,
    spread,
)
from beamwright.kernels.quantized import BITS, FACTORS, UNIT_SPAN, Quantized

_BLOCK_WORDS = 2**16
"""Input that is multiplied by every panel before more is read: it should stay in level 2."""
_LEAST_BLOCK_ROWS = 96
_STREAM_AHEAD = 2048
"""Bytes between what a single tile reads and what it prefetches."""
_FACTOR_TYPES = (torch.float16, torch.bfloat16, torch.int8, torch.float32)
_SCALES, _ZEROS, _OFFSETS, _SCALE_UNITS, _OFFSET_UNITS = range(0, 3 * len(FACTORS), 3)
"""Where the table of factors has each one's start in a panel, type, and steps an entry."""


class QuantizedPanels:
    """`[groups, out, in]` weights. The only copy of them."""

    def __init__(self, weight: Quantized) -> None:
        groups, self.columns, depth = weight.shape
        step = 32 if depth % 32 == weight.group % 32 == 0 else 16
        self._steps, self._kind = depth // step, weight.kind
        self._center = CENTERS.get(weight.kind, weight.center)
        self._step_words = step if weight.kind == "fp8" else step // 4
        self.row_words = self._steps * (self._step_words + 3)
        """Of a row of input, as `_round_inputs` leaves it."""
        planes = self._in_lines(weight)
        sizes = [-(-PANEL * plane[0, 0].nbytes // 64) * 64 for plane in planes.values()]
        starts = dict(zip(planes, accumulate(sizes, initial=0), strict=False))
        count = -(-self.columns // PANEL)
        memory = WEIGHT_PAGES.allocate_words(groups * count * sum(sizes) // 4)
        self._bytes = memory.view(torch.uint8).view(groups, count, -1)
        self._planes = {
            name: self._bytes[..., starts[name] : starts[name] + PANEL * plane[0, 0].nbytes]
            .view(plane.dtype)
            .unflatten(2, (-1, PANEL))
            for name, plane in planes.items()
        }
        table = []
        for name in FACTORS:
            span = (UNIT_SPAN if name.endswith("units") else weight.group) // step
            has_it = name in planes
            table += (
                [starts[name], _FACTOR_TYPES.index(planes[name].dtype), span] if has_it else [0] * 3
            )
        self._table, self._codes_start = torch.tensor(table), starts["codes"]
        self._blank = weight.map(lambda plane: plane.new_empty(0))
        self.copy_(weight)

    def copy_(self, weight: Quantized) -> None:
        for name, plane in self._in_lines(weight).items():
            for panels, matrix in zip(self._planes[name], plane, strict=True):
                fill_panels(panels, matrix)

    def rows(self, rows: Tensor) -> Quantized:
        """Of the first group."""
        panels, lanes = rows // PANEL, rows % PANEL
        found: dict[str, Any] = {
            name: plane[0, panels, :, lanes].contiguous() for name, plane in self._planes.items()
        }
        return replace(self._blank, **found | {"codes": found["codes"].view(torch.uint8)})

    def round_call(self, rows: Any, inputs: Any, scratch: Any) -> Call:
        """`scratch` gets `row_words` float32 words for each row."""
        form = self._kind == "fp8", BITS[self._kind] == 4, self._center
        return _round_inputs, (inputs, rows, self._steps, self._step_words, *form, scratch)

    def multiply_call(self, bias: Tensor | None, count: Any, starts: Any, *tensors: Any) -> Call:
        """`tensors` are the arguments of `_multiply` from `scratch` on."""
        sizes = self._bytes.shape[2], self._codes_start, self.columns, self._steps, self._step_words
        panels = self._bytes.view(ELEMENTS[self._kind])
        weight = panels, self._table, *sizes, SCALE_FACTORS[self._kind], bias
        return _multiply, (*weight, count, starts, *tensors)

    def multiply(
        self, inputs: Tensor, bias: Tensor | None, starts: Tensor | None, is_float32: bool = False
    ) -> Tensor:
        rows, scratch = len(inputs), torch.empty(len(inputs), self.row_words, dtype=torch.float32)
        kernel, arguments = self.round_call(rows, inputs, scratch)
        kernel.run(inputs.numel(), *arguments)
        output = inputs.new_empty(rows, self.columns, dtype=torch.float32 if is_float32 else None)
        # The unused one still says which dtype to compile for.
        outputs = (inputs, output) if is_float32 else (output, None)
        count = rows if starts is None else len(self._bytes)
        kernel, arguments = self.multiply_call(
            bias, count, starts, scratch, *outputs, 0, self.columns
        )
        kernel.run(output.numel() * inputs.shape[1], *arguments)
        return output

    def _in_lines(self, weight: Quantized) -> dict[str, Tensor]:
        planes = weight.planes
        codes = planes.pop("codes").contiguous()
        return planes | {"codes": codes if self._kind == "fp8" else codes.view(torch.int32)}


class QuantizedLinear:
    def __init__(self, weight: Quantized, bias: Tensor | None, dtype: torch.dtype) -> None:
        (self.out_features, self.in_features), self.dtype = weight.shape, dtype
        self._panels = QuantizedPanels(weight.map(lambda plane: plane[None]))
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self.scratch_words = self._panels.row_words

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._panels.multiply(self._checked(inputs), self._bias, None)

    def float32(self, inputs: Tensor) -> Tensor:
        return self._panels.multiply(self._checked(inputs), self._bias, None, is_float32=True)

    def read_rows(self, rows: Tensor) -> Tensor:
        return self._panels.rows(rows).dequantize(self.dtype)

    def read(self) -> Quantized:
        return self._panels.rows(torch.arange(self.out_features))

    @torch.inference_mode()
    def assign(self, weight: Quantized, bias: Tensor | None) -> None:
        self._panels.copy_(weight.map(lambda plane: plane[None]))
        if self._bias is not None and bias is not None:
            self._bias.copy_(bias)

    def calls(
        self, rows: Any, inputs: Any, output: Any, scratch: Any, first: int = 0, width: int = 0
    ) -> Iterator[Call]:
        """For a program. The results may be columns from `first` on, in rows of `width`."""
        yield self._panels.round_call(rows, inputs, scratch)
        places = first, width or self.out_features
        yield self._panels.multiply_call(self._bias, rows, None, scratch, output, None, *places)

    def _checked(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1] != self.in_features:
            raise ValueError(f"The input has {inputs.shape[1]} features, not {self.in_features}.")
        return inputs


@Kernel
def _round_inputs(
    part: int,
    parts: int,
    inputs: Values,
    rows: int,
    steps: int,
    step_words: int,
    keeps_floats: int,
    is_paired: int,
    center: int,
    scratch: Floats,
) -> None:
    """Writes the rows that `add_packed_tile` takes, each followed by its steps' sums."""
    step, depth = step_words if keeps_floats else 4 * step_words, steps * step_words
    for row in share(rows, part, parts):
        source, target = inputs + row * steps * step, scratch + row * (depth + 3 * steps)
        for at in range(0, depth if keeps_floats else 0, LANES):
            store(target + at, LANES, load(source + at, LANES))
        for index in range(0 if keeps_floats else steps):
            first = load(source + index * step, LANES)
            second = load(source + index * step + LANES, LANES) if step > LANES else spread(0)
            peak = lane_max(larger(larger(first, 0 - first), larger(second, 0 - second)))
            inverse = 127 / peak if peak > 1e-30 else 0.0
            first, second = nearest(first * inverse), nearest(second * inverse)
            total = lane_sum(first + second)
            if is_paired:
                first, second = evens_first(first), evens_first(second)
            store(as_bytes(target) + index * step, LANES, first)
            if step > LANES:
                store(as_bytes(target) + index * step + LANES, LANES, second)
            # A byte cannot hold NaN, so the scale carries it.
            scale = peak * (1 / 127) + 0 * total
            target[depth + index] = scale
            as_ints(target)[depth + steps + index] = -center * total if scale >= 0 else 0
            target[depth + 2 * steps + index] = scale * total


@Kernel
def _multiply(
    part: int,
    parts: int,
    panels: Stored,
    table: Longs,
    panel_bytes: int,
    codes_start: int,
    columns: int,
    steps: int,
    step_words: int,
    factor: float,
    bias: Floats,
    count: int,
    starts: Ints,
    scratch: Floats,
    output: Values,
    float_output: Floats,
    first_column: int,
    width: int,
) -> None:
    """`count` rows by one weight or, with `starts`, that many groups of rows by a weight each."""
    scales, offsets = local_floats(steps * PANEL), local_floats(steps * PANEL)
    sums, stride = local_floats(PACKED_ROWS * PANEL), steps * (step_words + 3)
    block_rows = max(_BLOCK_WORDS // stride, _LEAST_BLOCK_ROWS) // PACKED_ROWS * PACKED_ROWS
    num_panels, turns = -(-columns // PANEL), steps * step_words // 4
    for group in range(count if starts else 1):
        first, stop = (starts[group] + 0, starts[group + 1] + 0) if starts else (0, count)
        for first_row in range(first, stop, block_rows):
            tiles = -(-min(block_rows, stop - first_row) // PACKED_ROWS)
            # Between them, a panel's tiles prefetch the next panel at an even pace.
            pace = -(-panel_bytes // (turns * tiles))
            for index in share(num_panels, part, parts):
                panel, column = panels + (group * num_panels + index) * panel_bytes, index * PANEL
                has_offsets = _read_factors(as_bytes(panel), table, steps, factor, scales, offsets)
                ahead = panel + (panel_bytes if tiles > 1 else codes_start + _STREAM_AHEAD)
                for tile in range(tiles):
                    row = first_row + tile * PACKED_ROWS
                    rows, left = min(PACKED_ROWS, stop - row), scratch + row * stride
                    for at in range(0, rows * PANEL, LANES):
                        own = column + at % PANEL
                        total = load(bias + own, columns - own) if bias else spread(0)
                        step_sums = left + (at // PANEL + 1) * stride + -steps
                        for step in range(steps if has_offsets else 0):
                            offset = load(offsets + step * PANEL + at % PANEL, LANES)
                            total = multiply_add(offset, step_sums[step], total)
                        store(sums + at, LANES, total)
                    codes, coming = panel + codes_start, (ahead + tile * turns * pace, pace)
                    add_packed_tile(
                        rows, steps, step_words, (left, stride), codes, scales, sums, coming
                    )
                    for at in range(0, rows * PANEL, LANES):
                        own, total = column + at % PANEL, load(sums + at, LANES)
                        place = (row + at // PANEL) * width + first_column + own
                        if float_output:
                            store(float_output + place, columns - own, total)
                        else:
                            store(output + place, columns - own, total)


@helper
def _read_factors(
    panel: Any, table: Longs, steps: int, factor: float, scales: Floats, offsets: Floats
) -> bool:
    """Gives each step a line of float32 scales and one of offsets, and tells if there are any."""
    _expand(panel, table + _SCALES, steps, factor, scales, False, scales)
    _expand(panel, table + _SCALE_UNITS, steps, 1.0, scales, True, scales)
    _expand(panel, table + _ZEROS, steps, -1.0, scales, True, offsets)
    _expand(panel, table + _OFFSETS, steps, 1.0, offsets, False, offsets)
    _expand(panel, table + _OFFSET_UNITS, steps, 1.0, offsets, True, offsets)
    return table[_ZEROS + 2] + table[_OFFSETS + 2] > 0


@outlined_helper
def _expand(
    panel: Any, entry: Longs, steps: int, factor: float, by: Floats, is_product: bool, lines: Floats
) -> None:
    """lines = a factor of the table * `factor`, and times `by` if `is_product`."""
    source, element, span, index, left = panel + entry[0], entry[1], entry[2], -PANEL, 0
    for line in range(0, steps * PANEL if span else 0, PANEL):
        index, left = (index, left - 1) if left else (index + PANEL, span - 1)
        for lane in range(0, PANEL, LANES):
            if element == 0:
                values = load(as_halves(source) + index + lane, LANES)
            elif element == 1:
                values = load(as_bfloats(source) + index + lane, LANES)
            elif element == 2:
                values = load(source + index + lane, LANES)
            else:
                values = load(as_floats(source) + index + lane, LANES)
            if is_product:
                values *= load(by + line + lane, LANES)
            store(lines + line + lane, LANES, values * factor)
