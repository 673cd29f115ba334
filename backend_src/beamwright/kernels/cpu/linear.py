"""Matrix products over weights packed once, from one row to a whole prompt.

A row's sums are taken in the same order whatever the batch, so its result is too.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from beamwright.kernels.cpu.native import amx
from beamwright.kernels.cpu.native.compiler import helper, outlined_helper
from beamwright.kernels.cpu.native.huge_pages import WEIGHT_PAGES, new_logits
from beamwright.kernels.cpu.native.launch import Call, Kernel
from beamwright.kernels.cpu.native.memory import clear, load, store
from beamwright.kernels.cpu.native.pointers import (
    Floats,
    Ints,
    Stored,
    Values,
    local_floats,
    per_word,
)
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.tiles import PANEL, TILE_ROWS, fill_panels, multiply_tile
from beamwright.kernels.cpu.native.vectors import LANES, splat
from beamwright.kernels.cpu.quantized_linear import QuantizedLinear, QuantizedPanels
from beamwright.kernels.quantized import Quantized, row_chunks

_BLOCK_WORDS = 2**16
"""Input that is multiplied by every panel before more is read: it should stay in level 2."""
_LEAST_BLOCK_ROWS = 96
_MOST_STREAMED_ROWS = 4
"""Up to this many rows, memory is the limit, and the processor's own prefetcher is faster."""
_RUN_TERMS = 64
"""Float32 logits are summed this many terms at a time. One long sum rounds every term at the
logit's size, which is near 100 in GPT-2 and puts its log-probabilities off by 1e-4."""
_NARROW = (torch.bfloat16, torch.float16)


class PackedLinear:
    """Holds the only copy of a weight, as the panels that `native.tiles` describes."""

    relocations = 0
    """How often any weight has had to move, which leaves the programs that hold it stale."""
    scratch_words = 0

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.out_features, self.in_features = weight.shape
        self.dtype = weight.dtype
        self._panels = _pack(weight[None])[0]
        self._uses_amx = amx.can_multiply(self.dtype, self._panels.shape[1])
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)

    def __call__(self, inputs: Tensor) -> Tensor:
        output = torch.empty(inputs.shape[0], self.out_features, dtype=self.dtype)
        self._multiply(inputs, output, None)
        return output

    def float32(self, inputs: Tensor) -> Tensor:
        output = new_logits(inputs.shape[0], self.out_features)
        self._multiply(inputs, None, output)
        return output

    def read_rows(self, rows: Tensor) -> Tensor:
        words = self._panels.view(torch.int32)[rows // PANEL, :, rows % PANEL].contiguous()
        return words.view(self._panels.dtype)[:, : self.in_features].to(self.dtype).contiguous()

    def read(self) -> Tensor:
        return self.read_rows(torch.arange(self.out_features))

    @torch.inference_mode()
    def assign(self, weight: Tensor, bias: Tensor | None) -> None:
        weight = weight.to("cpu", self.dtype)
        if _is_exact_in(self._panels.dtype, weight):
            _fill(self._panels, weight)
        else:
            self._panels = _pack(weight[None])[0]
            PackedLinear.relocations += 1
        if self._bias is not None and bias is not None:
            self._bias.copy_(bias)

    def calls(self, rows: Any, inputs: Any, output: Any, scratch: Any) -> Iterator[Call]:
        """The kernel calls of this layer, for a `Program`.

        Rows of `inputs` must fill whole words.
        """
        yield _multiply, (*self._weight(), rows, None, inputs, output, None)

    def _weight(self) -> tuple[Any, ...]:
        return self._panels, self._bias, self._panels.shape[1], self.out_features, self._uses_amx

    def _multiply(self, inputs: Tensor, output: Tensor | None, float_output: Tensor | None) -> None:
        rows, features = inputs.shape
        if features != self.in_features:
            raise ValueError(f"The input has {features} features, not {self.in_features}.")
        tensors = _padded(inputs), output, float_output
        _multiply.run(rows * self._panels.numel(), *self._weight(), rows, None, *tensors)


def prepare_linear(
    weight: Tensor | Quantized, bias: Tensor | None, dtype: torch.dtype | None = None
) -> PackedLinear | QuantizedLinear:
    if isinstance(weight, Quantized):
        return QuantizedLinear(weight, bias, dtype or torch.float32)
    return PackedLinear(weight, bias)


def pack_groups(weights: Tensor | Quantized) -> Tensor | QuantizedPanels:
    return QuantizedPanels(weights) if isinstance(weights, Quantized) else _pack(weights)


def grouped_product(
    inputs: Tensor, packed: Tensor | QuantizedPanels, starts: Tensor, out: int
) -> Tensor:
    if isinstance(packed, QuantizedPanels):
        return packed.multiply(inputs, None, starts)
    output, (groups, _, depth, _) = inputs.new_empty(len(inputs), out), packed.shape
    weights = packed, None, depth, out, amx.can_multiply(inputs.dtype, depth)
    _multiply.run(output.numel() * depth, *weights, groups, starts, _padded(inputs), output, None)
    return output


def _pack(weights: Tensor) -> Tensor:
    """Float32 that came from 16 bits is held in those, and so is read in half the time."""
    (groups, columns, features), dtype = weights.shape, weights.dtype
    if dtype == torch.float32 and features % 2 == 0:
        dtype = next((each for each in _NARROW if _is_exact_in(each, weights)), dtype)
    shape = groups, -(-columns // PANEL), -(-features * dtype.itemsize // 4), PANEL
    packed = WEIGHT_PAGES.allocate_words(math.prod(shape)).view(shape).view(dtype)
    for panels, weight in zip(packed, weights, strict=True):
        _fill(panels, weight)
    return packed


def _is_exact_in(dtype: torch.dtype, weights: Tensor) -> bool:
    matrices = weights if weights.ndim > 2 else [weights]
    chunks = (matrix[chunk] for matrix in matrices for chunk in row_chunks(matrix))
    return dtype == weights.dtype or all(
        torch.equal(each.to(dtype).to(each), each) for each in chunks
    )


def _fill(panels: Tensor, weight: Tensor) -> None:
    words = _padded(weight.to(panels.dtype)).contiguous().view(torch.int32)
    fill_panels(panels.view(torch.int32), words)


def _padded(matrix: Tensor) -> Tensor:
    """Pads each row to whole 32-bit words."""
    padding = -matrix.shape[1] % (4 // matrix.itemsize)
    return functional.pad(matrix, (0, padding)) if padding else matrix


@Kernel
def _multiply(
    part: int,
    parts: int,
    panels: Stored,
    bias: Floats,
    depth: int,
    columns: int,
    uses_amx: int,
    count: int,
    starts: Ints,
    inputs: Values,
    output: Values,
    float_output: Floats,
) -> None:
    """`count` rows by one weight or, with `starts`, that many groups of rows by a weight each."""
    size = -(-columns // PANEL) * PANEL * depth * per_word(panels)
    for group in range(count if starts else 1):
        rows = (starts[group] + 0, starts[group + 1] + 0) if starts else (0, count)
        weight = panels + group * size, bias, depth, columns, uses_amx
        _multiply_rows(part, parts, weight, rows, inputs, output, float_output)


@outlined_helper
def _multiply_rows(
    part: int,
    parts: int,
    weight: Any,
    span: Any,
    inputs: Values,
    output: Values,
    float_output: Floats,
) -> None:
    (panels, bias, depth, columns, wants_amx), (first, stop) = weight, span
    # The compiler drops a branch that it knows is never taken. Kept, it slows the other by a tenth.
    uses_amx = wants_amx != 0 if amx.IS_COMPILED and per_word(inputs) > 1 else False
    width, line = depth * per_word(panels), PANEL * per_word(panels)
    height, configured = amx.ROWS if uses_amx else TILE_ROWS, 0
    initial, sums = local_floats(PANEL), local_floats(amx.ROWS * PANEL)
    zeros, run_sums = local_floats(PANEL), local_floats(TILE_ROWS * PANEL)
    clear(zeros, PANEL)
    run = depth if output or per_word(inputs) > 1 else _RUN_TERMS // per_word(panels)
    block_rows = height * max(
        _BLOCK_WORDS * per_word(inputs) // (width * height), _LEAST_BLOCK_ROWS // height
    )
    for first_row in range(first, stop, block_rows):
        tiles = -(-min(block_rows, stop - first_row) // height)
        # Between them, a panel's tiles prefetch the next panel at an even pace.
        pace = -(-line // tiles) if uses_amx or stop - first > _MOST_STREAMED_ROWS else 0
        for index in share(-(-columns // PANEL), part, parts):
            panel, column = panels + index * depth * line, index * PANEL
            for lane in range(0, PANEL, LANES):
                start = load(bias + column + lane, columns - column - lane) if bias else splat(0)
                store(initial + lane, LANES, start)
            for tile in range(tiles):
                row = first_row + tile * height
                count = min(height, stop - row)
                next_lines = panel + depth * line + depth * line * tile // tiles
                if uses_amx:
                    if count != configured:
                        amx.set_rows(configured := count)
                    ahead = next_lines, pace
                    amx.multiply_rows(
                        count, depth, inputs + row * width, panel, initial, sums, ahead
                    )
                for word in range(0, 0 if uses_amx else depth, run):
                    multiply_tile(
                        count,
                        min(run, depth - word),
                        (inputs + row * width + word * per_word(panels), width),
                        (panel + word * line, line),
                        (zeros if word else initial, 0),
                        (run_sums if word else sums, PANEL),
                        (next_lines + word * pace, pace),
                    )
                    if word:
                        _add_tile(run_sums, count, sums)
                if output:
                    _put_tile(sums, count, output + row * columns, column, columns)
                else:
                    _put_tile(sums, count, float_output + row * columns, column, columns)


@helper
def _add_tile(terms: Floats, rows: int, sums: Floats) -> None:
    for lane in range(0, rows * PANEL, LANES):
        store(sums + lane, LANES, load(sums + lane, LANES) + load(terms + lane, LANES))


@helper
def _put_tile(sums: Floats, rows: int, output: Values, column: int, columns: int) -> None:
    for row in range(rows):
        for lane in range(0, PANEL, LANES):
            total = load(sums + row * PANEL + lane, LANES)
            store(output + row * columns + column + lane, columns - column - lane, total)
