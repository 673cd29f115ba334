"""Paged attention for prefill and decode: an online softmax over cache blocks read in place."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from beamwright.engine_config import ANCESTOR_SPAN
from beamwright.kernels.gpu.attention_layout import MAX_SPLITS, padded, plan_launches
from beamwright.kernels.gpu.launch import dense, kernel, launch, program_index
from beamwright.kernels.interface import MOST_BEAM_READERS, AttentionBatch

NO_WINDOW = 2**30
LOG2_E = tl.constexpr(math.log2(math.e))
ALL_SPLITS = tl.constexpr(MAX_SPLITS)
SPLITS_IN_TILE = tl.constexpr(16)
SEQUENCES_IN_TILE = tl.constexpr(256)
MOST_READERS = tl.constexpr(MOST_BEAM_READERS)
SPAN = tl.constexpr(ANCESTOR_SPAN)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int,
    softcap: float,
    is_chunked: bool = False,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    biases: Tensor | None = None,
) -> Tensor:
    tokens, heads, head_dim = query.shape
    _, kv_heads, block_size, value_dim = value_cache.shape
    window = min(window or NO_WINDOW, NO_WINDOW)
    starts, lengths, tables = dense(batch.query_starts, batch.context_lengths, batch.block_tables)
    output = query.new_empty(tokens, heads, value_dim)
    beams: list[Tensor] = []
    if batch.beams:
        beams = dense(batch.beams.readers, batch.beams.shared_lengths, batch.beams.ancestors)
        # What the launch over shared blocks leaves for the one over each beam's own.
        beams.append(query.new_empty(tokens * heads, value_dim, dtype=torch.float32))
        beams.append(query.new_empty(tokens * heads, dtype=torch.float32))
    for plan in plan_launches(query, kv_heads, batch, window, key_cache.dtype == torch.int8):
        places = len(lengths) * plan.decode_tokens if plan.is_decode else tokens
        partial_shape = (places * heads if plan.splits > 1 else 0, plan.splits)
        partials = query.new_empty(*partial_shape, value_dim, dtype=torch.float32)
        log_sums = partials.new_empty(partial_shape)
        launch(
            _attend,
            (plan.tiles, kv_heads, plan.splits),
            *(query, key_cache, value_cache, output, partials, log_sums, starts, lengths, tables),
            *(*tables.shape, *query.stride()[:2], float(scale), window),
            *(plan.least_span, plan.decode_tokens, key_cache.stride(0), sinks, slopes, biases),
            *(beams if plan.has_beams else [None] * 5),
            BIAS_REACH=0 if biases is None else biases.shape[1] // 2,
            IS_CAUSAL=batch.is_causal,
            SOFTCAP=float(softcap),
            IS_CHUNKED=is_chunked,
            GROUP=heads // kv_heads,
            BLOCK_SIZE=block_size,
            HEAD_DIM=head_dim,
            PADDED_DIM=plan.padded_dim,
            TAIL_DIM=plan.tail_dim,
            VALUE_DIM=value_dim,
            PADDED_VALUE=padded(value_dim),
            VALUE_STRIDE=value_cache.stride(2),
            ROWS=plan.tile.rows,
            KEYS=plan.tile.keys,
            IS_DECODE=plan.is_decode,
            IS_SHARED=plan.is_shared,
            num_warps=plan.tile.num_warps,
            num_stages=plan.tile.num_stages,
        )
        # A merge of prompt rows also fills the others with rubbish, which the next launch replaces.
        launch(
            _merge_splits,
            (len(partials),),
            *(partials, log_sums, output, starts, plan.splits, heads),
            plan.decode_tokens if plan.is_decode else 0,
            HEAD_DIM=value_dim,
            PADDED_DIM=padded(value_dim),
        )
    return output


@kernel(vectorized=("key_cache", "value_cache", "output", "partials", "block_stride"))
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
    decode_tokens: tl.tensor,
    block_stride: tl.tensor,
    sinks: tl.tensor,
    slopes: tl.tensor,
    biases: tl.tensor,
    readers: tl.tensor,
    shared_lengths: tl.tensor,
    ancestors: tl.tensor,
    shared_mixes: tl.tensor,
    shared_log_sums: tl.tensor,
    BIAS_REACH: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
    SOFTCAP: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TAIL_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    IS_DECODE: tl.constexpr,
    IS_SHARED: tl.constexpr,
) -> None:
    """With `IS_SHARED`, neighbouring beams read their shared blocks as a prompt's tokens do."""
    if IS_SHARED:
        tiles: tl.constexpr = (MOST_READERS * GROUP + ROWS - 1) // ROWS
        sequence, first_row = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS
    else:
        sequence, first_row = find_tile(query_starts, sequences, GROUP, ROWS, IS_DECODE)
    first_token, shared = tl.load(query_starts + sequence), 0
    query_length = tl.load(query_starts + sequence + 1) - first_token
    cached = tl.load(context_lengths + sequence) - query_length
    is_mine = (query_length <= decode_tokens) == IS_DECODE
    if readers is not None:
        shared = tl.load(shared_lengths + sequence)
    if IS_SHARED:
        query_length, is_mine = tl.load(readers + sequence), shared > 0
    if ~is_mine | (first_row >= query_length * GROUP):
        return
    # All beams stand at one position.
    PER_POSITION: tl.constexpr = 2**30 if IS_SHARED else GROUP
    kv_head, kv_heads = program_index(1), tl.num_programs(1)
    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    real = rows < query_length * GROUP
    tokens, heads = (first_token + rows // GROUP).to(tl.int64), kv_head * GROUP + rows % GROUP
    places = (tokens * token_stride + heads * head_stride)[:, None]
    queries = tl.load(query + places + dims, real[:, None] & (dims < HEAD_DIM), 0.0)
    tails, tail_dims, value_dims = queries, dims, tl.arange(0, PADDED_VALUE)[None, :]
    if TAIL_DIM > 0:
        tail_dims = PADDED_DIM + tl.arange(0, TAIL_DIM)[None, :]
        tails = tl.load(query + places + tail_dims, real[:, None] & (tail_dims < HEAD_DIM), 0.0)

    positions = (cached + rows // PER_POSITION)[:, None]
    first_position = cached + first_row // PER_POSITION
    last_position = cached + (first_row + ROWS - 1) // PER_POSITION
    reach = positions % window + 1 if IS_CHUNKED else window
    start, stop = _oldest_seen(first_position, window, IS_CHUNKED), cached + query_length
    if IS_CAUSAL:
        stop = tl.minimum(last_position + 1, stop)
    traced = None
    if IS_SHARED:
        stop = shared
    elif readers is not None:
        start, traced = tl.maximum(start, shared), ancestors + sequence * SPAN
    start, stop = _own_split(start, stop, least_span, KEYS)
    table = block_tables + sequence.to(tl.int64) * table_width
    keys_at = _head_in(key_cache, query, BLOCK_SIZE, HEAD_DIM)
    values_at = _head_in(value_cache, query, BLOCK_SIZE, VALUE_STRIDE)

    # A finite start keeps a row that has seen no key yet from turning into NaN.
    largest = tl.full([ROWS], -1e38, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, PADDED_VALUE], tl.float32)
    if sinks is not None and not IS_SHARED:
        has_sink = real & (tl.program_id(2) == 0)
        largest = tl.where(has_sink, tl.load(sinks + heads) * LOG2_E, largest)
        total = has_sink.to(tl.float32)
    if readers is not None and not IS_SHARED:
        merged = tokens * kv_heads * GROUP + heads
        has_shared = rows < tl.where((shared > 0) & (tl.program_id(2) == 0), GROUP, 0)
        log_sum = tl.load(shared_log_sums + merged, has_shared, float("-inf"))
        has_mix = (log_sum > float("-inf"))[:, None] & (value_dims < VALUE_DIM)
        raised = tl.maximum(largest, log_sum)
        weight = tl.exp2(log_sum - raised)
        largest, total = raised, total * tl.exp2(largest - raised) + weight
        mixed = tl.load(shared_mixes + merged[:, None] * VALUE_DIM + value_dims, has_mix, 0.0)
        mixed *= weight[:, None]
    # Most of a prompt's keys are seen by every row of the tile, and need no mask.
    clear_start, clear = stop, 0
    if not IS_DECODE and TAIL_DIM == 0 and slopes is None and biases is None and readers is None:
        oldest_of_last = _oldest_seen(last_position, window, IS_CHUNKED)
        clear_start = start + tl.cdiv(tl.maximum(oldest_of_last - start, 0), KEYS) * KEYS
        clear_stop = tl.minimum(first_position + 1, stop) if IS_CAUSAL else stop
        clear = tl.maximum(clear_stop - clear_start, 0) // KEYS * KEYS
        for first_key in range(clear_start, clear_start + clear, KEYS):
            keys = first_key + tl.arange(0, KEYS)
            found = _locate(table, keys, tl.full([KEYS], True, tl.int1), block_stride, BLOCK_SIZE)
            key_tile = _read(keys_at, found, dims, HEAD_DIM, HEAD_DIM)
            value_tile = _read(values_at, found, value_dims, VALUE_DIM, VALUE_STRIDE)
            scores, unit = _scaled(_dot(queries, key_tile), scale, SOFTCAP)
            largest, total, mixed = _softmax_step(scores, unit, value_tile, largest, total, mixed)
    for first_key in range(start, stop - clear, KEYS):
        keys = first_key + tl.where(first_key >= clear_start, clear, 0) + tl.arange(0, KEYS)
        # Slots past the end are never loaded: a weight of 0 would not cancel their NaN.
        found = _locate(table, keys, keys < stop, block_stride, BLOCK_SIZE, traced, shared)
        key_tile = _read(keys_at, found, dims, HEAD_DIM, HEAD_DIM)
        value_tile = _read(values_at, found, value_dims, VALUE_DIM, VALUE_STRIDE)
        scores = _dot(queries, key_tile)
        if TAIL_DIM > 0:
            scores += _dot(tails, _read(keys_at, found, tail_dims, HEAD_DIM, HEAD_DIM))
        scores, unit = _scaled(scores, scale, SOFTCAP)
        distances = positions - keys[None, :]
        if slopes is not None:
            scores -= tl.load(slopes + heads)[:, None] * (LOG2_E / unit) * distances
        if biases is not None:
            columns = tl.minimum(tl.maximum(BIAS_REACH - distances, 0), 2 * BIAS_REACH)
            own = biases + heads.to(tl.int32)[:, None] * (2 * BIAS_REACH + 1)
            scores += tl.load(own + columns) * (LOG2_E / unit)
        if IS_SHARED:
            seen = (keys < stop)[None, :]
        elif IS_CAUSAL:
            # As unsigned, the distance to a later key is past any window.
            seen = distances.to(tl.uint32, bitcast=True) < reach.to(tl.uint32)
        else:
            seen = (keys < stop)[None, :]
        scores = tl.where(seen, scores, float("-inf"))
        largest, total, mixed = _softmax_step(scores, unit, value_tile, largest, total, mixed)

    mixed /= total[:, None]
    results = tokens * kv_heads * GROUP + heads
    inside = real[:, None] & (value_dims < VALUE_DIM)
    if IS_SHARED:
        tl.store(shared_log_sums + results, largest + tl.log2(total), real)
        tl.store(shared_mixes + results[:, None] * VALUE_DIM + value_dims, mixed, inside)
    elif tl.num_programs(2) == 1:
        tl.store(output + results[:, None] * VALUE_DIM + value_dims, mixed, inside)
    else:
        if IS_DECODE:
            # By sequence and not by token, so that a prompt chunk's tokens take no room.
            results += (sequence * decode_tokens - first_token) * kv_heads * GROUP
        parts = results * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_sums + parts, largest + tl.log2(total), real)
        written = inside & (total != 0)[:, None]
        tl.store(partials + parts[:, None] * VALUE_DIM + value_dims, mixed, written)


@triton.jit
def find_tile(
    query_starts: tl.tensor,
    sequences: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    IS_DECODE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This program's sequence, and its first row within it.

    The tiles of sequence s start at (rows before s) // ROWS + s, which leaves each enough.
    """
    tile = tl.program_id(0)
    if IS_DECODE:
        sequence, first_tile = tile, tile
    else:
        # A chunk's last tiles see the most keys, so they go first.
        tile = tl.num_programs(0) - 1 - tile
        sequence = tl.full([], -1, tl.int32)
        for first in range(0, sequences, SEQUENCES_IN_TILE):
            some = first + tl.arange(0, SEQUENCES_IN_TILE)
            first_tiles = tl.load(query_starts + some, some < sequences, 0) * GROUP // ROWS + some
            sequence += tl.sum(((first_tiles <= tile) & (some < sequences)).to(tl.int32))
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
def _oldest_seen(position: tl.tensor, window: tl.tensor, IS_CHUNKED: tl.constexpr) -> tl.tensor:
    return position - position % window if IS_CHUNKED else tl.maximum(position - window + 1, 0)


@triton.jit
def _locate(
    table: tl.tensor,
    keys: tl.tensor,
    wanted: tl.tensor,
    block_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    ancestors: tl.tensor = None,
    shared: tl.tensor = 0,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For these positions: where each one's block starts, and its slot there."""
    blocks = tl.load(table + keys // BLOCK_SIZE, wanted, 0)
    if ancestors is not None:
        traced = tl.load(ancestors + (keys - shared), wanted & (keys - shared < SPAN), -1)
        blocks = tl.where(traced >= 0, traced, blocks)
    return blocks.to(tl.int64) * block_stride, keys % BLOCK_SIZE, wanted


@triton.jit
def _head_in(
    cache: tl.tensor, query: tl.tensor, BLOCK_SIZE: tl.constexpr, STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's head in the first block, its scales if it is int8, and the type to read as."""
    slots, before = tl.num_programs(1) * BLOCK_SIZE, program_index(1) * BLOCK_SIZE
    return cache + before * STRIDE, cache + slots * STRIDE + 2 * before, query


@triton.jit
def _read(
    head: tl.tuple, found: tl.tuple, dims: tl.tensor, DIM: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    starts, slots, wanted = found
    cache, scales, like = head
    places = cache + starts[:, None] + (slots[:, None] * STRIDE + dims)
    tile = tl.load(places, wanted[:, None] & (dims < DIM), 0.0)
    if cache.dtype.element_ty == tl.int8:
        own = tl.load((scales + starts).to(tl.pointer_type(tl.bfloat16)) + slots, wanted, 0.0)
        tile = (tile.to(tl.float32) * own.to(tl.float32)[:, None]).to(like.dtype.element_ty)
    return tile


@triton.jit
def _dot(queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """With "ieee", float32 stays off the tensor cores, which would round it."""
    return tl.dot(queries, tl.trans(keys), input_precision="ieee")


@triton.jit
def _scaled(
    scores: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scores, and the factor that turns them into exponents of 2.

    A later multiply-add applies that factor at no cost.
    """
    if SOFTCAP > 0:
        scores, unit = _tanh(scores * (scale / SOFTCAP)), SOFTCAP * LOG2_E
    else:
        unit = scale * LOG2_E
    return scores, unit


@triton.jit
def _tanh(value: tl.tensor) -> tl.tensor:
    """The closed form cancels near 0, where most scores are, so there it is the series."""
    square = value * value
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    closed = 1 - 2 / (tl.exp(2 * value) + 1)
    return tl.where(square < 1 / 16, value + value * square * series, closed)


@triton.jit
def _softmax_step(
    scores: tl.tensor,
    unit: tl.tensor,
    values: tl.tensor,
    largest: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax."""
    raised = tl.maximum(largest, tl.max(scores, 1) * unit)
    weights, shrink = tl.exp2(scores * unit - raised[:, None]), tl.exp2(largest - raised)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None], "ieee")
    return raised, total * shrink + tl.sum(weights, 1), mixed


@kernel(vectorized=("partials", "output"))
def _merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    output: tl.tensor,
    query_starts: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    decode_tokens: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Averages one row's splits by their softmax sums. An empty split wrote only its sum.

    The rows are the output's own, or else `decode_tokens` times `heads` for each sequence.
    """
    row, dims = program_index(0), tl.arange(0, PADDED_DIM)
    result = row
    if decode_tokens > 0:
        sequence, within = row // (decode_tokens * heads), row % (decode_tokens * heads)
        first_token = tl.load(query_starts + sequence)
        query_length = tl.load(query_starts + sequence + 1) - first_token
        if (query_length > decode_tokens) | (within >= query_length * heads):
            return
        result = first_token * heads + within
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
    tl.store(output + result * HEAD_DIM + dims, merged, dims < HEAD_DIM)
