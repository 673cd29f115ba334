"""Beam candidates: one pass over the scores, into a heap of the best so far.

A candidate is one int64 that sorts as it ranks: its score's bits, then its index inverted.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamwright.kernels.cpu.native.compiler import helper, outlined_helper
from beamwright.kernels.cpu.native.launch import Kernel, count_parts
from beamwright.kernels.cpu.native.memory import load_logits
from beamwright.kernels.cpu.native.pointers import Floats, Ints, Longs
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.vectors import LANES, bits_of, first_lane, from_bits, splat

_LOW_32 = 2**32 - 1
_NOTHING = (-0x7F800001 << 32) | _LOW_32
"""Minus infinity at index 0: below every candidate."""


def top_candidates(
    scores: Tensor, row_offsets: Tensor, group_starts: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    groups, vocab = group_starts.shape[0] - 1, scores.shape[1]
    parts = count_parts(scores.numel())
    heaps = torch.empty(groups, parts, count, dtype=torch.int64)
    sums = torch.empty(groups, count, dtype=torch.float32)
    indices = torch.empty(groups, count, dtype=torch.int64)
    _fill_heaps.run(scores.numel(), scores, vocab, row_offsets, group_starts, groups, count, heaps)
    _merge_heaps.run(LANES * heaps.numel(), heaps, *heaps.shape, sums, indices)
    return sums, indices


@Kernel
def _fill_heaps(
    part: int,
    parts: int,
    scores: Floats,
    vocab: int,
    row_offsets: Floats,
    group_starts: Ints,
    groups: int,
    count: int,
    heaps: Longs,
) -> None:
    # A part is a piece of every row, so that a single wide group keeps all threads busy.
    tokens = share(vocab, part, parts)
    for group in range(groups):
        heap, first_row = heaps + (group * parts + part) * count, group_starts[group]
        for place in range(count):
            heap[place] = _NOTHING
        for row in range(first_row, group_starts[group + 1]):
            piece, index = scores + row * vocab + tokens.start, (row - first_row) * vocab
            _scan(piece, len(tokens), row_offsets[row], index + tokens.start, heap, count)


@Kernel
def _merge_heaps(
    part: int,
    parts: int,
    heaps: Longs,
    groups: int,
    per_group: int,
    count: int,
    sums: Floats,
    indices: Longs,
) -> None:
    for group in share(groups, part, parts):
        heap = heaps + group * per_group * count
        for place in range(count, per_group * count):
            if heap[place] > heap[0]:
                _replace_worst(heap, count, heap[place])
        for rank in range(count - 1, -1, -1):
            sums[group * count + rank] = _score_of(heap[0])
            indices[group * count + rank] = -1 if heap[0] == _NOTHING else ~heap[0] & _LOW_32
            _replace_worst(heap, rank, heap[rank])


@helper
def _scan(piece: Floats, length: int, offset: float, index: int, heap: Longs, count: int) -> None:
    worst = _score_of(heap[0])
    for start in range(0, length, LANES):
        sums = load_logits(piece + start, length - start) + offset
        contenders = sums > worst
        while contenders:
            lane = first_lane(contenders)
            # Adding zero turns -0.0 into 0.0, with which it ties.
            bits: Any = np.int64(np.int32(bits_of(sums + 0.0)[lane]))
            _replace_worst(heap, count, _flip(bits) << 32 | _LOW_32 - (index + start + lane))
            worst = _score_of(heap[0])
            contenders &= contenders - 1 & (sums > worst)


@helper
def _flip(bits: int) -> int:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@helper
def _score_of(candidate: int) -> float:
    return from_bits(bits_of(splat(0)) + _flip(candidate >> 32))[0]


@outlined_helper
def _replace_worst(heap: Longs, size: int, candidate: int) -> None:
    place = 0
    while 2 * place + 1 < size:
        child = 2 * place + 1
        child += child + 1 < size and heap[child + 1] < heap[child]
        if heap[child] >= candidate:
            break
        heap[place], place = heap[child], child
    heap[place] = candidate
