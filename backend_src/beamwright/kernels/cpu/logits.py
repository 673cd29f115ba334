"""Kernels that edit or normalise rows of logits."""

import math

import numpy as np
import torch
from torch import Tensor

from beamwright.kernels.cpu.native.compiler import outlined_helper
from beamwright.kernels.cpu.native.functions import exp
from beamwright.kernels.cpu.native.launch import Kernel, count_parts
from beamwright.kernels.cpu.native.memory import load, load_logits, store
from beamwright.kernels.cpu.native.pointers import Floats, Ints, Longs
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.vectors import (
    LANES,
    lane_max,
    lane_sum,
    maximum,
    select,
    splat,
    to_doubles,
)

_ALL_LANES = 2**LANES - 1


def add_bias(logits: Tensor, rows: Tensor, tokens: Tensor, values: Tensor) -> None:
    # In one part, since entries may repeat.
    _add_bias.run(0, logits, logits.shape[1], rows, tokens, values, rows.shape[0])


def apply_penalties(logits: Tensor, tokens: Tensor, spans: Tensor, penalties: Tensor) -> None:
    rows, vocab = logits.shape
    tallies = torch.empty(count_parts(rows * vocab), vocab, dtype=torch.int32)
    history = tokens, tokens.shape[1], spans
    _apply_penalties.run(rows * vocab, logits, rows, vocab, *history, penalties, tallies)


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    count, vocab = rows.shape[0], logits.shape[1]
    _apply_masks.run(count * vocab, logits, vocab, rows, count, masks, masks.shape[1])


def log_softmax(logits: Tensor, output: Tensor | None = None) -> Tensor:
    output = torch.empty(logits.shape, dtype=torch.float32) if output is None else output
    _log_softmax.run(logits.numel(), logits, *logits.shape, output)
    return output


@outlined_helper
def largest_logit(row: Floats, vocab: int) -> float:
    """NaN if the row holds NaN or plus infinity."""
    largest, sound = splat(-math.inf), _ALL_LANES
    for token in range(0, vocab, LANES):
        logits = load_logits(row + token, vocab - token)
        largest = maximum(logits, largest)
        sound &= logits < math.inf
    return lane_max(largest) if sound == _ALL_LANES else math.nan


@Kernel
def _add_bias(
    part: int,
    parts: int,
    logits: Floats,
    vocab: int,
    rows: Ints,
    tokens: Ints,
    values: Floats,
    count: int,
) -> None:
    for entry in range(count):
        logit, value = logits + rows[entry] * vocab + tokens[entry], values[entry]
        logit[0] = value if value == -math.inf else logit[0] + value


@Kernel
def _apply_penalties(
    part: int,
    parts: int,
    logits: Floats,
    rows: int,
    vocab: int,
    tokens: Longs,
    width: int,
    spans: Longs,
    table: Floats,
    tallies: Ints,
) -> None:
    """A token's tally is one more than its count, and 0 again once it has been penalized."""
    tallies += part * vocab
    for index in share(rows, part, parts):
        row, seen = logits + index * vocab, tokens + spans[3 * index] * width
        counted, length = spans[3 * index + 1], spans[3 * index + 2]
        repetition, presence, frequency = (
            table[3 * index],
            table[3 * index + 1],
            table[3 * index + 2],
        )
        for at in range(length):
            if seen[at] < vocab:
                tallies[seen[at]] = 1
        for at in range(counted, length):
            if seen[at] < vocab:
                tallies[seen[at]] += 1
        for at in range(length):
            token = seen[at]
            if token < vocab and tallies[token]:
                row[token] = row[token] / repetition if row[token] > 0 else row[token] * repetition
                if tallies[token] > 1:
                    row[token] -= presence + frequency * np.float32(tallies[token] - 1)
                tallies[token] = 0


@Kernel
def _apply_masks(
    part: int,
    parts: int,
    logits: Floats,
    vocab: int,
    rows: Ints,
    count: int,
    masks: Ints,
    words: int,
) -> None:
    for entry in share(count, part, parts):
        row, mask = logits + rows[entry] * vocab, masks + entry * words
        for token in range(0, vocab, LANES):
            allowed, left = mask[token // 32] >> token % 32, vocab - token
            store(row + token, left, select(allowed, load(row + token, left), -math.inf))


@Kernel
def _log_softmax(
    part: int, parts: int, logits: Floats, rows: int, vocab: int, output: Floats
) -> None:
    for index in share(rows, part, parts):
        row = logits + index * vocab
        largest, total = largest_logit(row, vocab), to_doubles(splat(0))
        for token in range(0, vocab, LANES):
            total += to_doubles(exp(load_logits(row + token, vocab - token) - largest))
        log_total = math.log(lane_sum(total))
        for token in range(0, vocab, LANES):
            shifted = load(row + token, vocab - token) - largest
            store(output + index * vocab + token, vocab - token, shifted - log_total)
