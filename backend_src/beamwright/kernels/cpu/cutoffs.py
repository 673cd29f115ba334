"""Top-k, top-p and min-p as one cut-off a row, found by halving the range of the logits."""

import math

import numpy as np
import torch
from torch import Tensor

from beamwright.kernels.cpu.logits import largest_logit
from beamwright.kernels.cpu.native.compiler import helper, outlined_helper
from beamwright.kernels.cpu.native.functions import FLOAT_MAX, exp
from beamwright.kernels.cpu.native.launch import Kernel, count_parts
from beamwright.kernels.cpu.native.memory import load_logits, store
from beamwright.kernels.cpu.native.pointers import Floats, Ints, to_double
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.vectors import (
    LANES,
    compress,
    count_lanes,
    lane_max,
    lane_sum,
    maximum,
    select,
    splat,
    to_doubles,
)


def find_cutoffs(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    rows, vocab = logits.shape
    work, cutoffs = (rows - 1) * vocab, torch.empty(rows, dtype=torch.float32)
    scratch = torch.empty(count_parts(work), vocab + LANES, dtype=torch.float32)
    settings = temperature, top_k, top_p, min_p
    _find_cutoffs.run(work, logits, rows, vocab, *settings, scratch, cutoffs)
    return cutoffs


@Kernel
def _find_cutoffs(
    part: int,
    parts: int,
    logits: Floats,
    rows: int,
    vocab: int,
    temperatures: Floats,
    top_k: Ints,
    top_p: Floats,
    min_p: Floats,
    scratch: Floats,
    cutoffs: Floats,
) -> None:
    scratch += part * (vocab + LANES)
    for index in share(rows, part, parts):
        row, temperature = logits + index * vocab, to_double(temperatures[index])
        is_cut = top_k[index] > 0 or top_p[index] < 1 or min_p[index] > 0
        peak = largest_logit(row, vocab) if is_cut and temperature > 0 else math.nan
        cutoff = -FLOAT_MAX
        if peak > -math.inf:
            if 0 < top_k[index] < vocab:
                cutoff = _search(row, vocab, scratch, cutoff, peak, 0.0, to_double(top_k[index]))
            if top_p[index] < 1:
                inv_temperature = min(1 / temperature, FLOAT_MAX)
                total = _mass_above(row, vocab, cutoff, peak, inv_temperature)
                # Tokens this light, all together, weigh half of what is to be cut.
                light = (1 - to_double(top_p[index])) * total / (2 * vocab)
                low = max(cutoff, peak + math.log(light) / inv_temperature)
                cutoff = _search(
                    row, vocab, scratch, low, peak, inv_temperature, top_p[index] * total
                )
            if min_p[index] > 0:
                least = peak + temperature * math.log(to_double(min_p[index]))
                cutoff = max(cutoff, _round_up(least))
        cutoffs[index] = cutoff


@helper
def _round_up(value: float) -> float:
    """The least float32 that is not below `value`."""
    nearest = np.float32(value)
    return to_double(nearest if nearest >= value else np.nextafter(nearest, np.float32(math.inf)))


@outlined_helper
def _search(
    row: Floats,
    count: int,
    scratch: Floats,
    low: float,
    peak: float,
    inv_temperature: float,
    need: float,
) -> float:
    """The largest logit from `low` up such that it and those above it weigh at least `need`."""
    count, low, high = _gather_range(row, count, scratch, low, math.inf)
    while low < high:
        pivot = to_double(np.float32((low + high) / 2))
        pivot = pivot if pivot > low else high
        above = _mass_above(scratch, count, pivot, peak, inv_temperature)
        if above >= need:
            low, high = pivot, math.inf
        else:
            need, high = need - above, pivot
        count, low, high = _gather_range(scratch, count, scratch, low, high)
    return low


@outlined_helper
def _mass_above(
    values: Floats, count: int, least: float, peak: float, inv_temperature: float
) -> float:
    """Sums exp((value - peak) * inv_temperature) from `least` up. At 0, that counts them."""
    total, found = to_doubles(splat(0)), 0
    for start in range(0, count, LANES):
        logits = load_logits(values + start, count - start)
        chosen = logits >= least
        found += count_lanes(chosen)
        if inv_temperature:
            total += to_doubles(select(chosen, exp((logits - peak) * inv_temperature), 0))
    return lane_sum(total) if inv_temperature else found


@outlined_helper
def _gather_range(
    values: Floats, count: int, kept: Floats, least: float, below: float
) -> tuple[int, float, float]:
    """Gathers the values in a range, and returns their count, the smallest and the largest."""
    found, negated_low, high = 0, splat(-math.inf), splat(-math.inf)
    for start in range(0, count, LANES):
        logits = load_logits(values + start, count - start)
        chosen = (logits >= least) & (logits < below)
        negated_low = maximum(select(chosen, 0 - logits, -math.inf), negated_low)
        high = maximum(select(chosen, logits, -math.inf), high)
        store(kept + found, LANES, compress(chosen, logits))
        found += count_lanes(chosen)
    return found, to_double(-lane_max(negated_low)), to_double(lane_max(high))
