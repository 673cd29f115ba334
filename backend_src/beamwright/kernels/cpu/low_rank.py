"""LoRA updates, a token at a time, so that a token's result does not depend on its neighbours."""

from torch import Tensor

from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.launch import Kernel
from beamwright.kernels.cpu.native.memory import load, store
from beamwright.kernels.cpu.native.pointers import (
    Floats,
    Longs,
    Values,
    ints_at,
    local_floats,
    values_at,
)
from beamwright.kernels.cpu.native.vectors import LANES, lane_sum, multiply_add, splat
from beamwright.kernels.packed_adapter import ENTRY_WORDS, OFFSET_BYTES

_RANKS_IN_PASS = 256
_SIDE_BY_SIDE = 4
"""Independent sums in each loop below, which hide the latency of a multiply-add."""


def add_low_rank(inputs: Tensor, outputs: Tensor, adapters: Tensor, layers: range) -> None:
    sizes = *inputs.shape, outputs.shape[1], layers.start, len(layers)
    low_rank_kernel.run(LANES * outputs.numel(), inputs, outputs, adapters, *sizes)


@Kernel
def low_rank_kernel(
    part: int,
    parts: int,
    inputs: Values,
    outputs: Values,
    adapters: Longs,
    tokens: int,
    in_features: int,
    out_features: int,
    first_layer: int,
    layers: int,
) -> None:
    low, job = local_floats(_RANKS_IN_PASS), -1
    # Layer by layer, so that an adapter's matrices stay in the cache from one token to the next.
    for layer in range(first_layer, first_layer + layers):
        for token in range(tokens):
            if not adapters[token]:
                continue
            job += 1
            if job % parts != part:
                continue
            entry = ints_at(adapters[token]) + layer * ENTRY_WORDS
            down = values_at(inputs, adapters[token] + entry[0] * OFFSET_BYTES)
            rank, width = entry[1], entry[3]
            row, target = inputs + token * in_features, outputs + token * out_features + entry[2]
            for first in range(0, rank, _RANKS_IN_PASS):
                count = min(_RANKS_IN_PASS, rank - first)
                _shrink(row, down + first * in_features, in_features, count, low)
                _expand(low, down + rank * in_features + first * width, width, count, target)


@helper
def _shrink(row: Values, down: Values, features: int, rank: int, low: Floats) -> None:
    for first in range(0, rank, _SIDE_BY_SIDE):
        # Past the last row of `down`, the sums repeat it and go unused.
        line_a = down + first * features
        line_b = down + min(first + 1, rank - 1) * features
        line_c = down + min(first + 2, rank - 1) * features
        line_d = down + min(first + 3, rank - 1) * features
        a = b = c = d = splat(0)
        for at in range(0, features, LANES):
            left = features - at
            values = load(row + at, left)
            a = multiply_add(values, load(line_a + at, left), a)
            b = multiply_add(values, load(line_b + at, left), b)
            c = multiply_add(values, load(line_c + at, left), c)
            d = multiply_add(values, load(line_d + at, left), d)
        low[first], low[first + 1] = lane_sum(a), lane_sum(b)
        low[first + 2], low[first + 3] = lane_sum(c), lane_sum(d)


@helper
def _expand(low: Floats, up: Values, width: int, rank: int, target: Values) -> None:
    for at in range(0, width, _SIDE_BY_SIDE * LANES):
        left = width - at
        a = b = c = d = splat(0)
        for index in range(rank):
            line, weight = up + index * width + at, splat(low[index])
            a = multiply_add(weight, load(line, left), a)
            b = multiply_add(weight, load(line + LANES, left - LANES), b)
            c = multiply_add(weight, load(line + 2 * LANES, left - 2 * LANES), c)
            d = multiply_add(weight, load(line + 3 * LANES, left - 3 * LANES), d)
        place = target + at
        for change in (a, b, c, d):
            store(place, left, load(place, left) + change)
            place, left = place + LANES, left - LANES
