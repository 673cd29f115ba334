"""Matrix products over weights packed once, from one row to a whole prompt.

A row's sums are taken in the same order whatever the batch, so its result is too.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.huge_pages import HugePages
from beamwright.kernels.cpu.native.launch import Call, Kernel
from beamwright.kernels.cpu.native.memory import clear, load, store
from beamwright.kernels.cpu.native.pointers import Floats, Values, local_floats, per_word
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.tiles import PANEL, TILE_ROWS, multiply_tile
from beamwright.kernels.cpu.native.vectors import LANES, spread

_BLOCK_WORDS = 2**16
"""Input that is multiplied by every panel before more is read: it should stay in level 2."""
_LEAST_BLOCK_TILES = 8
_MOST_STREAMED_ROWS = 4
"""This few wait only for memory, which the processor's own prefetcher then reads faster."""
_RUN_WORDS = 64
"""Float32 logits are summed this many terms at a time. One long sum rounds every term at the
logit's size, which is near 100 in GPT-2 and puts its log-probabilities off by 1e-4."""
_PAGES = HugePages()


class PackedLinear:
    """Holds the only copy of a weight, as the panels that `native.tiles` describes."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.out_features, self.in_features = weight.shape
        self.dtype = weight.dtype
        self._padding = -self.in_features % (4 // weight.itemsize)
        self._depth = (self.in_features + self._padding) * weight.itemsize // 4
        panels = -(-self.out_features // PANEL)
        self._words = _PAGES.allocate_words(panels * self._depth * PANEL).view(panels, -1, PANEL)
        self._panels = self._words.view(self.dtype)
        self._bias = None if bias is None else torch.empty(self.out_features, dtype=torch.float32)
        self.assign(weight, bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        output = torch.empty(inputs.shape[0], self.out_features, dtype=self.dtype)
        self._multiply(inputs, output, None)
        return output

    def float32(self, inputs: Tensor) -> Tensor:
        output = torch.empty(inputs.shape[0], self.out_features, dtype=torch.float32)
        self._multiply(inputs, None, output)
        return output

    def read_rows(self, rows: Tensor) -> Tensor:
        words = self._words[rows // PANEL, :, rows % PANEL].contiguous()
        return words.view(self.dtype)[:, : self.in_features].contiguous()

    @torch.inference_mode()
    def assign(self, weight: Tensor, bias: Tensor | None) -> None:
        words = self._padded(weight.to("cpu", self.dtype)).contiguous().view(torch.int32)
        whole, rest = divmod(self.out_features, PANEL)
        columns = self._words.mT
        columns[:whole] = words[: whole * PANEL].view(whole, PANEL, self._depth)
        columns[whole:, :rest] = words[whole * PANEL :]
        columns[whole:, rest:] = 0
        if self._bias is not None and bias is not None:
            self._bias.copy_(bias)

    def call(self, rows: Any, inputs: Any, output: Any, float_output: Any = None) -> Call:
        """For a program: `inputs` must fill whole words."""
        weights = self._panels, self._bias, self._depth, self.out_features
        return _multiply, (*weights, rows, inputs, output, float_output)

    def _multiply(self, inputs: Tensor, output: Tensor | None, float_output: Tensor | None) -> None:
        rows, features = inputs.shape
        if features != self.in_features:
            raise ValueError(f"The input has {features} features, not {self.in_features}.")
        kernel, arguments = self.call(rows, self._padded(inputs), output, float_output)
        kernel.run(rows * self._words.numel(), *arguments)

    def _padded(self, matrix: Tensor) -> Tensor:
        return functional.pad(matrix, (0, self._padding)) if self._padding else matrix


def prepare_linear(weight: Tensor, bias: Tensor | None) -> PackedLinear:
    return PackedLinear(weight, bias)


@Kernel
def _multiply(
    part: int,
    parts: int,
    panels: Values,
    bias: Floats,
    depth: int,
    columns: int,
    rows: int,
    inputs: Values,
    output: Values,
    float_output: Floats,
) -> None:
    width, line = depth * per_word(panels), PANEL * per_word(panels)
    initial, sums = local_floats(PANEL), local_floats(TILE_ROWS * PANEL)
    zeros, run_sums = local_floats(PANEL), local_floats(TILE_ROWS * PANEL)
    clear(zeros, PANEL)
    run = depth if output or per_word(panels) > 1 else _RUN_WORDS
    block_rows = TILE_ROWS * max(_BLOCK_WORDS // (depth * TILE_ROWS), _LEAST_BLOCK_TILES)
    for first_row in range(0, rows, block_rows):
        tiles = -(-min(block_rows, rows - first_row) // TILE_ROWS)
        # Between them, a panel's tiles prefetch the next panel at an even pace.
        pace = -(-line // tiles) if rows > _MOST_STREAMED_ROWS else 0
        for index in share(-(-columns // PANEL), part, parts):
            panel, column = panels + index * depth * line, index * PANEL
            for lane in range(0, PANEL, LANES):
                start = load(bias + column + lane, columns - column - lane) if bias else spread(0)
                store(initial + lane, LANES, start)
            for tile in range(tiles):
                row = first_row + tile * TILE_ROWS
                count = min(TILE_ROWS, rows - row)
                next_lines = panel + depth * line + depth * line * tile // tiles
                for word in range(0, depth, run):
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
