"""Matrix products over quantized weights, with the same sums for a row whatever its batch.

The inputs are rounded to int8 first, with a scale for each step of 32 or 16. A panel holds its
factors and then its codes, so that a product reads memory from start to end.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from beamwright.kernels.cpu.native.compiler import helper, outlined_helper
from beamwright.kernels.cpu.native.functions import nearest
from beamwright.kernels.cpu.native.huge_pages import WEIGHT_PAGES, new_logits
from beamwright.kernels.cpu.native.launch import Call, InPlace, Kernel
from beamwright.kernels.cpu.native.memory import load, store
from beamwright.kernels.cpu.native.packed_tiles import (
    CENTERS,
    PACKED_ROWS,
    SCALE_FACTORS,
    STEP_EXTRAS,
    Form,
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
    maximum,
    multiply_add,
    splat,
)
from beamwright.kernels.quantized import BITS, FACTORS, OWN_GROUP, UNIT_SPAN, Quantized

_BLOCK_WORDS = 2**16
"""Input that is multiplied by every panel before more is read: it should stay in level 2."""
_LEAST_BLOCK_ROWS = 96
_STREAM_AHEAD = 2048
"""Bytes between what a single tile reads and what it prefetches."""
_FACTOR_TYPES = (torch.float16, torch.bfloat16, torch.int8, torch.float32)
_SCALES, _ZEROS, _OFFSETS, _SCALE_UNITS, _OFFSET_UNITS = range(0, 3 * len(FACTORS), 3)
"""Rows of the table of factors.

Each gives a factor's start in a panel, its type, and the steps that one entry covers.
"""


def new_scratch(rows: int, row_words: int) -> Tensor:
    return torch.empty(-(-rows // PACKED_ROWS) * PACKED_ROWS * row_words, dtype=torch.float32)


class _Pass(NamedTuple):
    """How a product walks the panels."""

    form: Form
    steps: int
    table: Tensor | None
    """The table of factors. None if the form has its own scales."""

    @property
    def row_words(self) -> int:
        """The words of one input row, as `_round_inputs` writes it."""
        return self.steps * (self.form.step_words + STEP_EXTRAS)


class QuantizedPanels:
    """`[groups, out, in]` weights. The only copy of them."""

    def __init__(self, weight: Quantized) -> None:
        (groups, self.columns, depth), self._kind = weight.shape, weight.kind
        self._center = CENTERS.get(weight.kind, weight.center)
        planes = self._in_lines(weight)
        sizes = [-(-PANEL * plane[0, 0].nbytes // 64) * 64 for plane in planes.values()]
        self._starts = starts = dict(zip(planes, accumulate(sizes, initial=0), strict=False))
        count = -(-self.columns // PANEL)
        memory = WEIGHT_PAGES.allocate_words(groups * count * sum(sizes) // 4)
        self._bytes = memory.view(torch.uint8).view(groups, count, -1)
        self._planes = {
            name: self._bytes[..., starts[name] : starts[name] + PANEL * plane[0, 0].nbytes]
            .view(plane.dtype)
            .unflatten(2, (-1, PANEL))
            for name, plane in planes.items()
        }
        self.usual = self._plan(weight, 32 if depth % 32 == weight.group % 32 == 0 else 16)
        # Rounding the output layer's inputs by 32 costs about as much as rounding all the others'.
        self._for_logits = self.usual if weight.kind == "fp8" else self._plan(weight, 16)
        self._blank = weight.map(lambda plane: plane.new_empty(0))
        self.copy_(weight)

    def _plan(self, weight: Quantized, step: int) -> _Pass:
        dtypes = {name: plane.dtype for name, plane in weight.planes.items() if name != "codes"}
        steps, table = weight.shape[-1] // step, []
        is_simple = dtypes == {"scales": torch.float16} and SCALE_FACTORS[weight.kind] == 1
        if is_simple and weight.group == OWN_GROUP:
            return _Pass(Form(weight.kind, step, has_own_scales=True), steps, None)
        for name in FACTORS:
            span = (UNIT_SPAN if name.endswith("units") else weight.group) // step
            is_there = name in dtypes
            table += (
                [self._starts[name], _FACTOR_TYPES.index(dtypes[name]), span]
                if is_there
                else [0] * 3
            )
        return _Pass(Form(weight.kind, step, has_own_scales=False), steps, torch.tensor(table))

    def copy_(self, weight: Quantized) -> None:
        for name, plane in self._in_lines(weight).items():
            for panels, matrix in zip(self._planes[name], plane, strict=True):
                fill_panels(panels, matrix)

    def rows(self, rows: Tensor) -> Quantized:
        """These rows of the first group's weight."""
        panels, lanes = rows // PANEL, rows % PANEL
        found: dict[str, Any] = {
            name: plane[0, panels, :, lanes].contiguous() for name, plane in self._planes.items()
        }
        return replace(self._blank, **found | {"codes": found["codes"].view(torch.uint8)})

    def round_call(self, way: _Pass, rows: Any, inputs: Any, scratch: Any) -> Call:
        """`scratch` comes from `new_scratch`."""
        form = way.form.step, way.form.step_words, BITS[self._kind] == 4, self._center
        return _round_inputs, (inputs, rows, way.steps, *form, scratch)

    def multiply_call(self, way: _Pass, *rest: Any) -> Call:
        """`rest` are the arguments of `_multiply` from `bias` on."""
        panels = InPlace(self._bytes, way.form.element), way.table, self._bytes.shape[2]
        sizes = self._starts["codes"], self.columns, way.steps, way.row_words // way.steps
        return _multiply, (*panels, *sizes, SCALE_FACTORS[self._kind], *rest)

    def multiply(
        self, inputs: Tensor, bias: Tensor | None, starts: Tensor | None, is_float32: bool = False
    ) -> Tensor:
        way, rows = self._for_logits if is_float32 else self.usual, len(inputs)
        scratch = new_scratch(rows, way.row_words)
        kernel, arguments = self.round_call(way, rows, inputs, scratch)
        kernel.run(inputs.numel(), *arguments)
        output = (new_logits if is_float32 else inputs.new_empty)(rows, self.columns)
        # The unused one still says which dtype to compile for.
        outputs = (inputs, output) if is_float32 else (output, None)
        groups = rows if starts is None else len(self._bytes), starts
        kernel, arguments = self.multiply_call(
            way, bias, *groups, scratch, *outputs, 0, self.columns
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
        self.scratch_words = self._panels.usual.row_words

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
        """The kernel calls of this layer, for a `Program`.

        The results fill the columns from `first` on, in rows of `width`.
        """
        way = self._panels.usual
        yield self._panels.round_call(way, rows, inputs, scratch)
        places = first, width or self.out_features
        yield self._panels.multiply_call(
            way, self._bias, rows, None, scratch, output, None, *places
        )

    def _checked(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1] != self.in_features:
            raise ValueError(f"The input has {inputs.shape[1]} features, not {self.in_features}.")
        return inputs


@helper
def _row_in(scratch: Floats, row: int, steps: int, row_words: int) -> Floats:
    """The address of a row's first step. The rows of a tile are interleaved step by step."""
    return scratch + (row // PACKED_ROWS * steps * PACKED_ROWS + row % PACKED_ROWS) * row_words


@Kernel
def _round_inputs(
    part: int,
    parts: int,
    inputs: Values,
    rows: int,
    steps: int,
    step: int,
    words: int,
    is_paired: int,
    center: int,
    scratch: Floats,
) -> None:
    """Writes the rows that `add_packed_tile` takes. With a word an input, they stay floats."""
    for row in share(rows, part, parts):
        source, target = (
            inputs + row * steps * step,
            _row_in(scratch, row, steps, words + STEP_EXTRAS),
        )
        for _ in range(steps):
            first = load(source, LANES)
            second = load(source + LANES, LANES) if step > LANES else splat(0)
            if words == step:
                store(target, LANES, first)
                store(target + LANES, step - LANES, second)
            else:
                peak = lane_max(maximum(maximum(first, 0 - first), maximum(second, 0 - second)))
                inverse = 127 / peak if peak > 1e-30 else 0.0
                first, second = nearest(first * inverse), nearest(second * inverse)
                total = lane_sum(first + second)
                if is_paired:
                    first, second = evens_first(first), evens_first(second)
                store(as_bytes(target), LANES, first)
                store(as_bytes(target) + LANES, step - LANES, second)
                # A byte cannot hold NaN, so the scale carries it.
                scale = peak * (1 / 127) + 0 * total
                target[words], target[words + 2] = scale, scale * total
                as_ints(target)[words + 1] = -center * total if scale >= 0 else 0
            source, target = source + step, target + PACKED_ROWS * (words + STEP_EXTRAS)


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
    row_words: int,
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
    sums, num_panels = local_floats(PACKED_ROWS * PANEL), -(-columns // PANEL)
    block_rows = max(_BLOCK_WORDS // (steps * row_words), _LEAST_BLOCK_ROWS)
    block_tiles = block_rows // PACKED_ROWS
    for group in range(count if starts else 1):
        first, stop = (starts[group] + 0, starts[group + 1] + 0) if starts else (0, count)
        last_tile = -(-stop // PACKED_ROWS) if stop > first else 0
        for first_tile in range(first // PACKED_ROWS, last_tile, block_tiles):
            tiles = min(block_tiles, last_tile - first_tile)
            # Between them, a panel's tiles prefetch the next panel at an even pace.
            pace = -(-panel_bytes // (steps * tiles))
            for index in share(num_panels, part, parts):
                panel, column = panels + (group * num_panels + index) * panel_bytes, index * PANEL
                has_offsets = bool(table) and _read_factors(
                    as_bytes(panel), table, steps, factor, scales, offsets
                )
                ahead = panel + (panel_bytes if tiles > 1 else codes_start + _STREAM_AHEAD)
                for tile in range(first_tile, first_tile + tiles):
                    row = max(tile * PACKED_ROWS, first)
                    rows = min((tile + 1) * PACKED_ROWS, stop) - row
                    left = _row_in(scratch, row, steps, row_words)
                    for lane in range(0, PANEL, LANES):
                        start = (
                            load(bias + column + lane, columns - column - lane)
                            if bias
                            else splat(0)
                        )
                        for member in range(rows):
                            total, step_sum = start, left + (member + 1) * row_words + -1
                            for step in range(steps if has_offsets else 0):
                                offset = load(offsets + step * PANEL + lane, LANES)
                                total = multiply_add(
                                    offset, step_sum[step * PACKED_ROWS * row_words], total
                                )
                            store(sums + member * PANEL + lane, LANES, total)
                    add_packed_tile(
                        rows, steps, left, panel, panel + codes_start, scales, sums, (ahead, pace)
                    )
                    ahead += steps * pace
                    place = row * width + first_column + column
                    if float_output:
                        _put_rows(sums, rows, float_output + place, width, columns - column)
                    else:
                        _put_rows(sums, rows, output + place, width, columns - column)


@helper
def _put_rows(sums: Floats, rows: int, output: Any, width: int, columns: int) -> None:
    for row in range(rows):
        for lane in range(0, PANEL, LANES):
            store(
                output + row * width + lane, columns - lane, load(sums + row * PANEL + lane, LANES)
            )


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
