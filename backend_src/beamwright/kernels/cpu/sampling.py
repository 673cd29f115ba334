"""The draw: the first largest logit, or Gumbel-max with the reference's noise."""

import math

import torch
from torch import Tensor

from beamwright.kernels.cpu.logits import largest_logit
from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.functions import FLOAT_MAX
from beamwright.kernels.cpu.native.launch import Kernel
from beamwright.kernels.cpu.native.memory import load_logits
from beamwright.kernels.cpu.native.pointers import Floats, Longs, to_double
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.vectors import (
    LANES,
    Lanes,
    bits_of,
    count_from,
    first_lane,
    multiply_add,
    to_floats,
)
from beamwright.kernels.interface import BROKEN_LOGITS, NO_LEGAL_TOKEN
from beamwright.kernels.reference.noise import MIX_MULTIPLIERS

_LN2 = math.log(2)
_ROUNDING_MARGIN = 1e-3


def draw(logits: Tensor, temperature: Tensor, cutoffs: Tensor, keys: Tensor) -> Tensor:
    rows, vocab = logits.shape
    tokens = torch.empty(rows, dtype=torch.int64)
    _draw.run((rows - 1) * vocab, logits, rows, vocab, temperature, cutoffs, keys, tokens)
    return tokens


@Kernel
def _draw(
    part: int,
    parts: int,
    logits: Floats,
    rows: int,
    vocab: int,
    temperatures: Floats,
    cutoffs: Floats,
    keys: Longs,
    tokens: Longs,
) -> None:
    for index in share(rows, part, parts):
        row, temperature = logits + index * vocab, to_double(temperatures[index])
        peak = largest_logit(row, vocab)
        if math.isnan(peak):
            tokens[index] = BROKEN_LOGITS
        elif peak == -math.inf:
            tokens[index] = NO_LEGAL_TOKEN
        elif temperature > 0:
            tokens[index] = _gumbel_max(row, vocab, peak, temperature, cutoffs[index], keys[index])
        else:
            tokens[index] = _find(row, vocab, peak)


@helper
def _find(row: Floats, vocab: int, peak: float) -> int:
    start = 0
    while not load_logits(row + start, vocab - start) >= peak:
        start += LANES
    return start + first_lane(load_logits(row + start, vocab - start) >= peak)


@helper
def _gumbel_max(
    row: Floats, vocab: int, peak: float, temperature: float, cutoff: float, key: int
) -> int:
    """Takes logarithms only for the few tokens that a cheap bound leaves a chance of winning."""
    inv_temperature, cutoff = min(1 / temperature, FLOAT_MAX), max(cutoff, -FLOAT_MAX)
    # The largest logit scores above this even with the least noise.
    winner, best = 0, -4.0
    for start in range(0, vocab, LANES):
        logits = load_logits(row + start, vocab - start)
        contenders = logits >= cutoff
        if not contenders:
            continue
        hashes = _mix(_mix(count_from(start) ^ key) + (key >> 32))
        bounds = multiply_add(logits - peak, inv_temperature, _noise_bound(hashes))
        contenders &= bounds > best - _ROUNDING_MARGIN
        while contenders:
            lane = first_lane(contenders)
            contenders &= contenders - 1
            noise = -math.log(-math.log1p(-(hashes[lane] + 0.5) / 2**32))
            score = (logits[lane] - peak) / temperature + noise
            if score > best:
                winner, best = start + lane, score
    return winner


@helper
def _mix(value: Lanes) -> Lanes:
    value = (value ^ value >> 16) * MIX_MULTIPLIERS[0]
    value = (value ^ value >> 13) * MIX_MULTIPLIERS[1]
    return value ^ value >> 16


@helper
def _noise_bound(hashes: Lanes) -> Lanes:
    """The noise is at most -log(u), and a float's bits, read as an integer, bound its logarithm."""
    scaled_log = to_floats(bits_of(to_floats(hashes) + 0.5))
    return multiply_add(scaled_log, -_LN2 / 2**23, (127 + 32) * _LN2)
