"""Paged attention for prefill and decode: an online softmax over cache blocks read in place."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from beamwright.kernels.gpu.attention_layout import MAX_SPLITS, lay_out
from beamwright.kernels.gpu.launch import dense, kernel, launch, program_index
from beamwright.kernels.interface import AttentionBatch

NO_WINDOW = 2**30
LOG2_E = tl.constexpr(math.log2(math.e))
ALL_SPLITS = tl.constexpr(MAX_SPLITS)
SPLITS_IN_TILE = tl.constexpr(16)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    tokens, heads, head_dim = query.shape
    _, kv_heads, block_size, _ = key_cache.shape
    window = min(window or NO_WINDOW, NO_WINDOW)
    layout = lay_out(query, kv_heads, batch, window)
    output = query.new_empty(query.shape)
    partial_shape = (tokens * heads if layout.splits > 1 else 0, layout.splits)
    partials = query.new_empty(*partial_shape, head_dim, dtype=torch.float32)
    log_sums = partials.new_empty(partial_shape)
    launch(
        _attend,
        (layout.tiles, kv_heads, layout.splits),
        *(query, key_cache, value_cache, output, partials, log_sums),
        *dense(batch.query_starts, batch.context_lengths, batch.block_tables),
        *(*batch.block_tables.shape, *query.stride()[:2], float(scale), window, layout.least_span),
        SOFTCAP=float(softcap),
        GROUP=heads // kv_heads,
        BLOCK_SIZE=block_size,
        HEAD_DIM=head_dim,
        PADDED_DIM=layout.padded_dim,
        ROWS=layout.rows,
        KEYS=layout.keys,
        ONE_TILE_EACH=layout.one_tile_each,
        num_warps=layout.num_warps,
        num_stages=3,
    )
    shape = (layout.splits, head_dim, layout.padded_dim)
    launch(_merge_splits, (len(partials),), partials, log_sums, output, *shape)
    return output


@kernel(vectorized=("key_cache", "value_cache", "output", "partials"))
def _attend(
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    sequences: tl.tensor,
    table_width: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    least_span: tl.tensor,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ONE_TILE_EACH: tl.constexpr,
) -> None:
    sequence, first_row = _find_tile(query_starts, sequences, GROUP, ROWS, ONE_TILE_EACH)
    first_token = tl.load(query_starts + sequence)
    query_length = tl.load(query_starts + sequence + 1) - first_token
    if first_row >= query_length * GROUP:
        return
    kv_head, kv_heads = program_index(1), tl.num_programs(1)
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    real = rows < query_length * GROUP
    inside = real[:, None] & (dims < HEAD_DIM)
    tokens, heads = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    places = (tokens * token_stride + heads * head_stride)[:, None] + dims
    queries = tl.load(query + places, inside, 0.0)

    cached = tl.load(context_lengths + sequence) - query_length
    positions = (cached + rows // GROUP)[:, None]
    start = tl.maximum(cached + first_row // GROUP - window + 1, 0)
    stop = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, query_length)
    start, stop = _own_split(start, stop, least_span, KEYS)
    table = block_tables + sequence.to(tl.int64) * table_width

    # A finite start keeps a row that has seen no key yet from turning into NaN.
    largest = tl.full([ROWS], -1e38, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for first_key in range(start, stop, KEYS):
        keys = first_key + tl.arange(0, KEYS)
        blocks = tl.load(table + keys // BLOCK_SIZE, keys < stop, 0).to(tl.int64)
        entries = ((blocks * kv_heads + kv_head) * BLOCK_SIZE + keys % BLOCK_SIZE) * HEAD_DIM
        # Slots past the end are never loaded: a weight of 0 would not cancel their NaN.
        stored = (keys < stop)[:, None] & (dims < HEAD_DIM)
        key_tile = tl.load(key_cache + entries[:, None] + dims, stored, 0.0)
        value_tile = tl.load(value_cache + entries[:, None] + dims, stored, 0.0)
        scores = _scores(queries, key_tile, scale, SOFTCAP)
        distance = positions - keys[None, :]
        seen = (keys < stop)[None, :] & (distance >= 0) & (distance < window)
        scores = tl.where(seen, scores, float("-inf"))
        largest, total, mixed = _absorb(scores, value_tile, largest, total, mixed)

    mixed /= total[:, None]
    results = tokens * kv_heads * GROUP + heads
    if tl.num_programs(2) == 1:
        tl.store(output + results[:, None] * HEAD_DIM + dims, mixed, inside)
    else:
        parts = results * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_sums + parts, largest + tl.log2(total), real)
        tl.store(partials + parts[:, None] * HEAD_DIM + dims, mixed, inside & (total != 0)[:, None])


@triton.jit
def _find_tile(
    query_starts: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    ONE_TILE_EACH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This program's sequence, and its first row within it.

    The tiles of sequence s start at (rows before s) // ROWS + s, which leaves each enough.
    """
    tile = tl.program_id(0)
    if ONE_TILE_EACH:
        sequence, first_tile = tile, tile
    else:
        sequence, beyond = tl.zeros([], tl.int32), sequences
        while beyond - sequence > 1:
            middle = (sequence + beyond) // 2
            started = tl.load(query_starts + middle) * GROUP // ROWS + middle <= tile
            sequence = tl.where(started, middle, sequence)
            beyond = tl.where(started, beyond, middle)
        first_tile = tl.load(query_starts + sequence) * GROUP // ROWS + sequence
    return sequence, (tile - first_tile) * ROWS


@triton.jit
def _own_split(
    start: tl.tensor, stop: tl.tensor, least_span: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of the keys, perhaps empty. Under a graph only the device knows it."""
    span = tl.maximum(tl.cdiv(stop - start, tl.num_programs(2)), least_span)
    span = tl.cdiv(span, KEYS) * KEYS
    start += tl.program_id(2) * span
    return start, tl.minimum(stop, start + span)


@triton.jit
def _scores(
    queries: tl.tensor, keys: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr
) -> tl.tensor:
    """In units of log 2. "ieee" keeps float32 off the tensor cores, which would round it."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if SOFTCAP > 0:
        scores = _tanh(scores * (scale / SOFTCAP)) * (SOFTCAP * LOG2_E)
    else:
        scores *= scale * LOG2_E
    return scores


@triton.jit
def _tanh(value: tl.tensor) -> tl.tensor:
    """The closed form cancels near 0, where most scores are, so there it is the series."""
    square = value * value
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    closed = 1 - 2 / (tl.exp(2 * value) + 1)
    return tl.where(square < 1 / 16, value + value * square * series, closed)


@triton.jit
def _absorb(
    scores: tl.tensor, values: tl.tensor, largest: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax."""
    raised = tl.maximum(largest, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None], "ieee")
    return raised, total * shrink + tl.sum(weights, 1), mixed


@kernel(vectorized=("partials", "output"))
def _merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    output: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Averages one row's splits by their softmax sums. An empty split wrote only its sum."""
    row, dims = program_index(0), tl.arange(0, PADDED_DIM)
    every = tl.arange(0, ALL_SPLITS)
    all_sums = tl.load(log_sums + row * splits + every, every < splits, float("-inf"))
    largest = tl.max(all_sums)
    mixed = tl.zeros([SPLITS_IN_TILE, PADDED_DIM], tl.float32)
    for first in range(0, splits, SPLITS_IN_TILE):
        some = (first + tl.arange(0, SPLITS_IN_TILE))[:, None]
        parts = row * splits + some
        sums = tl.load(log_sums + parts, some < splits, float("-inf"))
        written = (sums != float("-inf")) & (dims < HEAD_DIM)[None, :]
        tile = tl.load(partials + parts * HEAD_DIM + dims[None, :], written, 0.0)
        mixed += tile * tl.exp2(sums - largest)
    merged = tl.sum(mixed, 0) / tl.sum(tl.exp2(all_sums - largest))
    tl.store(output + row * HEAD_DIM + dims, merged, dims < HEAD_DIM)
