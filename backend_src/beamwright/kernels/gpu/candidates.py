"""Beam candidates: the best sums of each group of rows, at a cost linear in the width.

A candidate is one int64 key, its sum above its position reversed, so no two tie. The best
`count` candidates lie in the `count` chunks with the best maxima, and only those are read twice.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from beamwright.kernels.gpu.launch import dense, kernel, launch, program_index
from beamwright.kernels.gpu.selection import (
    KEY_BOUND,
    NUM_WARPS,
    TILE,
    append,
    from_key,
    rank_threshold,
    to_key,
)

CHUNK = tl.constexpr(256)
CHUNKS_IN_TILE = tl.constexpr(TILE.value // CHUNK.value)
POSITION_BITS = tl.constexpr(31)
LAST_POSITION = tl.constexpr(2**POSITION_BITS.value - 1)
NO_CANDIDATE = tl.constexpr(-KEY_BOUND.value)


def top_candidates(
    scores: Tensor, row_offsets: Tensor, group_starts: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    if scores.numel() > LAST_POSITION.value:
        raise ValueError(f"{scores.numel()} beam scores in one step are more than 2**31 - 1.")
    (rows, vocab), groups = scores.shape, len(group_starts) - 1
    row_offsets, group_starts = dense(row_offsets, group_starts)
    chunks = triton.cdiv(vocab, CHUNK.value)
    maxima = scores.new_empty(rows, chunks, dtype=torch.int64)
    grid = (rows, triton.cdiv(vocab, TILE.value))
    launch(_chunk_maxima, grid, scores, row_offsets, maxima, vocab, num_warps=8)

    shortlists = maxima.new_empty(min(rows * vocab, groups * count * CHUNK.value))
    best = maxima.new_full((groups, count), NO_CANDIDATE.value)
    inputs = (scores, row_offsets, group_starts, maxima)
    launch(_select, (groups,), *inputs, shortlists, best, count, vocab, num_warps=NUM_WARPS)

    best = best.sort(descending=True).values
    sums, indices = scores.new_empty(groups, count), torch.empty_like(best)
    grid = (groups, triton.cdiv(count, CHUNK.value))
    launch(_unpack, grid, best, group_starts, sums, indices, count, vocab)
    return sums, indices


@kernel(vectorized=("scores", "vocab"))
def _chunk_maxima(
    scores: tl.tensor, row_offsets: tl.tensor, maxima: tl.tensor, vocab: tl.tensor
) -> None:
    chunks = tl.program_id(1) * CHUNKS_IN_TILE + tl.arange(0, CHUNKS_IN_TILE)
    rows = tl.program_id(0) + tl.zeros_like(chunks)
    real = chunks * CHUNK < vocab
    keys = _chunk_keys(scores, row_offsets, rows, chunks, real, vocab)
    tl.store(maxima + rows * tl.cdiv(vocab, CHUNK) + chunks, tl.max(keys, 1), real)


@kernel(vectorized=("scores", "vocab"))
def _select(
    scores: tl.tensor,
    row_offsets: tl.tensor,
    group_starts: tl.tensor,
    maxima: tl.tensor,
    shortlists: tl.tensor,
    best: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
) -> None:
    """Leaves a group's best keys in `best`, unordered. It first holds the best chunks' maxima."""
    group = program_index(0)
    first_row, stop_row = tl.load(group_starts + group), tl.load(group_starts + group + 1)
    chunks = tl.cdiv(vocab, CHUNK)
    best += group * count
    # A shortlist is no longer than its group's scores, nor than `count` chunks.
    shortlist = shortlists + tl.minimum(first_row.to(tl.int64) * vocab, group * count * CHUNK)

    floor = tl.full([], NO_CANDIDATE + 1, tl.int64)
    num_maxima = (stop_row - first_row) * chunks
    floor, num_best = _keep_best(maxima + first_row * chunks, num_maxima, floor, count, best)
    tl.debug_barrier()
    size = tl.zeros([], tl.int32)
    for start in range(0, num_best, CHUNKS_IN_TILE):
        places = start + tl.arange(0, CHUNKS_IN_TILE)
        real = places < num_best
        positions = _position(tl.load(best + places, real, 0))
        rows, tokens = positions // vocab, positions % vocab
        keys = _chunk_keys(scores, row_offsets, rows, tokens // CHUNK, real, vocab)
        keys = tl.reshape(keys, [TILE])
        size = append(shortlist, size, keys, keys >= floor)
    tl.debug_barrier()
    _keep_best(shortlist, size, floor, count, best)


@kernel()
def _unpack(
    best: tl.tensor,
    group_starts: tl.tensor,
    sums: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
) -> None:
    group = program_index(0)
    ranks = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    places, real = group * count + ranks, ranks < count
    keys = tl.load(best + places, real, 0)
    found = keys != NO_CANDIDATE
    index = _position(keys) - tl.load(group_starts + group) * vocab
    tl.store(sums + places, tl.where(found, from_key(keys >> POSITION_BITS), float("-inf")), real)
    tl.store(indices + places, tl.where(found, index, -1), real)


@triton.jit
def _keep_best(
    keys: tl.tensor, size: tl.tensor, floor: tl.tensor, count: tl.tensor, best: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Copies at most `count` largest keys to `best`. Returns their threshold and their number."""
    threshold = rank_threshold(keys, size, floor, count)
    kept = tl.zeros([], tl.int32)
    for start in range(0, size, TILE):
        places = start + tl.arange(0, TILE)
        tile = tl.load(keys + places, places < size, NO_CANDIDATE)
        kept = append(best, kept, tile, tile >= threshold)
    return threshold, kept


@triton.jit
def _chunk_keys(
    scores: tl.tensor,
    row_offsets: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    real: tl.tensor,
    vocab: tl.tensor,
) -> tl.tensor:
    """The keys of chunk `chunks[i]` of row `rows[i]`, as row i of the result."""
    tokens = chunks[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    positions = rows[:, None] * vocab + tokens
    sums = tl.load(scores + positions, real[:, None] & (tokens < vocab), float("-inf"))
    sums += tl.load(row_offsets + rows, real, 0.0)[:, None]
    keys = (to_key(sums).to(tl.int64) << POSITION_BITS) + (LAST_POSITION - positions)
    return tl.where(sums > float("-inf"), keys, NO_CANDIDATE)


@triton.jit
def _position(keys: tl.tensor) -> tl.tensor:
    return LAST_POSITION - (keys & LAST_POSITION).to(tl.int32)
