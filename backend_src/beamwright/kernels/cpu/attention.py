"""Paged attention for decode and prefill alike, with an online softmax.

A job is up to `_JOB_ROWS` queries that share a KV head. It walks the cache a chunk at a time,
turns each chunk into panels once, and multiplies all its queries by them. Chunks start at fixed
positions, so a query's result does not depend on how its prompt was split into steps, nor on
whether it shares a job with other beams of its search.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from beamwright.engine_config import ANCESTOR_SPAN, BLOCK_SIZE
from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.functions import FLOAT_MAX, exp, lanes_below, rough_exp
from beamwright.kernels.cpu.native.launch import InPlace, Kernel
from beamwright.kernels.cpu.native.memory import clear, load, store, store_pairs
from beamwright.kernels.cpu.native.pointers import (
    Floats,
    Ints,
    Stored,
    Values,
    as_bfloats,
    cast_like,
    copy,
    is_int8,
    local_floats,
    local_like,
    per_word,
    prefetch,
)
from beamwright.kernels.cpu.native.tiles import (
    PANEL,
    TILE_ROWS,
    as_factors,
    multiply_tile,
    transpose_words,
)
from beamwright.kernels.cpu.native.vectors import (
    LANES,
    count_from,
    lane_max,
    lane_sum,
    maximum,
    select,
    splat,
    to_floats,
)
from beamwright.kernels.interface import AttentionBatch

_CHUNK = 4 * BLOCK_SIZE
_JOB_ROWS = 96
_BLOCKS_AHEAD = 2
_SLACK = 5.0
"""How far a score may pass its row's maximum before the sums are rescaled to a new one."""


class _Settings(NamedTuple):
    head_dim: int
    padded: int
    """`head_dim` in whole panels."""
    value_dim: int
    padded_value: int
    value_stride: int
    group: int
    window: int
    is_chunked: int
    scale: float
    softcap: float
    is_causal: int
    bias_width: int


class _Scratch(NamedTuple):
    """One part's memory. Rows of queries, keys, values and sums are padded."""

    queries: Values
    block: Values
    keys: Values
    """A chunk's keys, transposed: `_CHUNK` words a line."""
    values: Any
    """In bfloat16, a word holds two neighbouring tokens."""
    scores: Floats
    weights: Any
    zeros: Floats
    sums: Floats
    maxima: Floats
    slopes: Floats
    denominators: Floats
    """`LANES` partial sums of weights a row."""
    gathered: Stored
    """One head of a block whose slots come from a beam's ancestors: keys, values, their scales."""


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
    output = torch.empty(tokens, heads, value_cache.shape[3], dtype=query.dtype)
    attention_kernel.run(
        query.numel() * batch.max_context_length,
        *(query, heads * head_dim, heads, *cache_arguments(key_cache, value_cache)),
        *(batch.query_starts, batch.context_lengths, batch.block_tables, *batch.block_tables.shape),
        *(scale, window, softcap, is_chunked, sinks, slopes, batch.is_causal),
        *(biases, 0 if biases is None else biases.shape[1], *beam_arguments(batch), output),
    )
    return output


def beam_arguments(batch: AttentionBatch) -> tuple[Tensor | None, ...]:
    beams = batch.beams
    return (beams.readers, beams.shared_lengths, beams.ancestors) if beams else (None,) * 3


def cache_arguments(keys: Tensor, values: Tensor) -> tuple[Any, ...]:
    sizes = keys.shape[1], keys.shape[3], values.shape[3], values.stride(2)
    return InPlace(keys), InPlace(values), keys.stride(0), *sizes


@Kernel
def attention_kernel(
    part: int,
    parts: int,
    query: Values,
    query_stride: int,
    heads: int,
    key_cache: Stored,
    value_cache: Stored,
    block_stride: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int,
    value_stride: int,
    query_starts: Ints,
    context_lengths: Ints,
    block_tables: Ints,
    sequences: int,
    table_width: int,
    scale: float,
    window: int,
    softcap: float,
    is_chunked: int,
    sinks: Floats,
    slopes: Floats,
    is_causal: int,
    biases: Floats,
    bias_width: int,
    readers: Ints,
    shared_lengths: Ints,
    ancestors: Ints,
    output: Values,
) -> None:
    group = heads // kv_heads
    padded, padded_value = -(-head_dim // PANEL) * PANEL, -(-value_dim // PANEL) * PANEL
    settings = _Settings(
        head_dim,
        padded,
        value_dim,
        padded_value,
        value_stride,
        group,
        window or 2**31,
        is_chunked,
        scale,
        softcap,
        is_causal,
        bias_width,
    )
    scratch = _Scratch(
        local_like(query, _JOB_ROWS * padded),
        local_like(query, BLOCK_SIZE * padded),
        local_like(query, _CHUNK * padded),
        local_like(as_factors(query), _CHUNK * padded_value),
        local_floats(TILE_ROWS * _CHUNK),
        local_like(as_factors(query), TILE_ROWS * _CHUNK),
        local_floats(PANEL),
        local_floats(_JOB_ROWS * padded_value),
        local_floats(_JOB_ROWS),
        local_floats(_JOB_ROWS),
        local_floats(_JOB_ROWS * LANES),
        local_like(key_cache, BLOCK_SIZE * (head_dim + value_stride + 4)),
    )
    clear(scratch.zeros, PANEL)
    head_size, job = BLOCK_SIZE * head_dim, -1
    for sequence in range(sequences):
        start, stop = query_starts[sequence], query_starts[sequence + 1]
        count, length = readers[sequence] if readers else 1, context_lengths[sequence]
        shared = shared_lengths[sequence] if readers else 0
        stop, most = (stop, _JOB_ROWS) if count == 1 else (start + count, _whole_beams(group))
        # Row r of a KV head is its query r % group, of token r // group.
        for first in range(start * group, stop * group, most):
            rows = min(most, stop * group - first)
            member = sequence + (first // group - start) * (count > 1)
            table = block_tables + member * table_width
            ancestor_row = ancestors + member * ANCESTOR_SPAN if readers else ancestors
            beams = count > 1 and rows > group, shared, ancestor_row, table_width
            for head in range(kv_heads):
                job += 1
                if job % parts != part:
                    continue
                queries = query + head * group * head_dim, query_stride
                _begin_job(scratch, settings, queries, (sinks, slopes, head * group), first, rows)
                values = value_cache + head * BLOCK_SIZE * value_stride
                # From a head's keys to their scales, and from its values, if they are int8.
                rest, before = (kv_heads - head) * BLOCK_SIZE, 2 * head * BLOCK_SIZE
                to_scales = rest * head_dim + before, rest * value_stride + before
                cache = key_cache + head * head_size, values, table, block_stride, to_scales
                # Where this part's next job reads, if the sequences are decoding.
                onward, next_head = divmod(head + parts, kv_heads)
                next_table = block_tables + min(member + onward, sequences - 1) * table_width
                following = next_table, (next_head - head) * head_size
                placed = first - (stop if count == 1 else first // group + 1) * group
                own = placed + length * group, rows, biases + head * group * bias_width
                _attend(scratch, settings, cache, following, own, length, beams)
                results = output + head * group * value_dim
                _finish_job(scratch, settings, results, heads * value_dim, first, rows)


@helper
def _whole_beams(group: int) -> int:
    """Rows of a job of beams. A beam with more rows than a job is cut evenly."""
    rows = _JOB_ROWS
    while rows % group if group <= _JOB_ROWS else group % rows:
        rows -= 1
    return rows


@helper
def _copy_padded(target: Any, padded: int, source: Any, count: int, scale: float) -> None:
    for at in range(0, padded, LANES):
        store(target + at, LANES, load(source + at, count - at) * scale)


@helper
def _oldest_seen(settings: _Settings, position: int) -> int:
    if settings.is_chunked:
        return position - position % settings.window
    return max(position + 1 - settings.window, 0)


@helper
def _end_seen(settings: _Settings, position: int, length: int) -> int:
    return position + 1 if settings.is_causal else length


@helper
def _begin_job(
    scratch: _Scratch, settings: _Settings, queries: Any, by_head: Any, first: int, rows: int
) -> None:
    (query, stride), (sinks, slopes, first_head), padded = queries, by_head, settings.padded
    clear(scratch.sums, rows * settings.padded_value)
    clear(scratch.denominators, rows * LANES)
    for row in range(rows):
        token, head = divmod(first + row, settings.group)
        source = query + token * stride + head * settings.head_dim
        _copy_padded(scratch.queries + row * padded, padded, source, settings.head_dim, 1.0)
        scratch.slopes[row] = slopes[first_head + head] if slopes else 0
        scratch.maxima[row] = sinks[first_head + head] if sinks else -FLOAT_MAX
        scratch.denominators[row * LANES] = 1 if sinks else 0


@helper
def _finish_job(
    scratch: _Scratch, settings: _Settings, output: Values, stride: int, first: int, rows: int
) -> None:
    for row in range(rows):
        token, head = divmod(first + row, settings.group)
        target = output + token * stride + head * settings.value_dim
        scale = 1 / lane_sum(load(scratch.denominators + row * LANES, LANES))
        for at in range(0, settings.value_dim, LANES):
            sums = load(scratch.sums + row * settings.padded_value + at, LANES)
            store(target + at, settings.value_dim - at, sums * scale)


@helper
def _attend(
    scratch: _Scratch,
    settings: _Settings,
    cache: Any,
    following: Any,
    job: Any,
    length: int,
    beams: Any,
) -> None:
    """The query in row r stands at position (first + r) // group, or all at one if they are beams.

    Those take the chunks that they share together, and the others one beam at a time.
    """
    (first, rows, biases), (are_beams, shared, ancestors, table_width) = job, beams
    keys, values, tables, stride, to_scales = cache
    (next_table, next_offset), group = following, settings.group
    oldest = _oldest_seen(settings, first // group)
    end = length if are_beams else _end_seen(settings, (first + rows - 1) // group, length)
    blocks, is_traced = -(-end // BLOCK_SIZE), ancestors[0] >= 0 if ancestors else False
    for chunk in range(oldest - oldest % _CHUNK, end, _CHUNK):
        unseen = max(oldest - chunk, 0)
        height = group if are_beams and chunk + _CHUNK > shared else rows
        for beam in range(rows // height):
            table, known = tables + beam * table_width, shared - chunk if beam else 0
            for at in range(unseen - unseen % BLOCK_SIZE, min(end - chunk, _CHUNK), BLOCK_SIZE):
                if at < known:
                    continue
                index, span = (chunk + at) // BLOCK_SIZE, (unseen - at, end - chunk - at)
                if is_traced and chunk + at >= shared:
                    ancestor_row = ancestors + beam * ANCESTOR_SPAN + (chunk + at - shared)
                    own, ahead = _gather(scratch, settings, cache, ancestor_row, span), 0
                else:
                    block, later = table[index] * stride, index + _BLOCKS_AHEAD
                    if later < blocks:
                        ahead = table[later] * stride - block
                    else:
                        ahead = next_table[later % blocks] * stride + next_offset - block
                    own = keys + block, values + block, to_scales
                _unpack_keys(scratch, settings, own, ahead, at)
                _unpack_values(scratch, settings, own, span, at)
            tiles = beam * height, (beam + 1) * height, first, are_beams
            _attend_to_chunk(scratch, settings, tiles, (chunk, unseen, length), biases)


@helper
def _attend_to_chunk(
    scratch: _Scratch, settings: _Settings, tiles: Any, keys: Any, biases: Floats
) -> None:
    (start, stop, first, are_beams), (chunk, unseen, length) = tiles, keys
    group, padded, width = settings.group, settings.padded, settings.padded_value
    pack, value_pack = per_word(scratch.keys), per_word(scratch.values)
    for row in range(start, stop, TILE_ROWS):
        count = min(TILE_ROWS, stop - row)
        last = length - 1 if are_beams else (first + row + count - 1) // group
        seen = min(_end_seen(settings, last, length) - chunk, _CHUNK)
        if seen <= unseen:
            continue
        for at in range(0, seen, PANEL):
            left = scratch.queries + row * padded, padded
            right = scratch.keys + at * pack, _CHUNK * pack
            scores, depth = (scratch.scores + at, _CHUNK), padded // pack
            multiply_tile(count, depth, left, right, (scratch.zeros, 0), scores, None)
        token, head = divmod(first + row, group)
        for member in range(count):
            position = min(token, last)
            visible = _end_seen(settings, position, length) - chunk
            span = _oldest_seen(settings, position) - chunk, visible
            bias = biases + head * settings.bias_width, chunk - position
            _softmax_step(scratch, settings, member, row + member, span, bias)
            token, head = (token, head + 1) if head + 1 < group else (token + 1, 0)
        begin = unseen - unseen % value_pack
        depth = -(-(seen - begin) // value_pack)
        for at in range(0, width, PANEL):
            weights = scratch.weights + begin, _CHUNK
            contents = scratch.values + begin * width + at * value_pack, width * value_pack
            sums = scratch.sums + row * width + at, width
            multiply_tile(count, depth, weights, contents, sums, sums, None)


@helper
def _gather(scratch: _Scratch, settings: _Settings, cache: Any, blocks: Ints, span: Any) -> Any:
    """Puts a block together from the one that holds each slot of the span."""
    keys, values, _, stride, (to_key_scales, to_value_scales) = cache
    head_dim, value_stride = settings.head_dim, settings.value_stride
    own_keys, own_values = scratch.gathered, scratch.gathered + BLOCK_SIZE * head_dim
    to_scales = BLOCK_SIZE * (head_dim + value_stride), BLOCK_SIZE * (value_stride + 2)
    for slot in range(max(span[0], 0), min(span[1], BLOCK_SIZE)):
        key, value = keys + blocks[slot] * stride, values + blocks[slot] * stride
        copy(own_keys + slot * head_dim, key + slot * head_dim, head_dim)
        copy(own_values + slot * value_stride, value + slot * value_stride, settings.value_dim)
        if is_int8(keys):
            copy(own_keys + to_scales[0] + 2 * slot, key + to_key_scales + 2 * slot, 2)
            copy(own_values + to_scales[1] + 2 * slot, value + to_value_scales + 2 * slot, 2)
    return own_keys, own_values, to_scales


@helper
def _unpack_keys(scratch: _Scratch, settings: _Settings, block: Any, ahead: int, at: int) -> None:
    """Puts a block at position `at` of the chunk, and prefetches one that lies `ahead` of it."""
    keys, values, (to_key_scales, _) = block
    head_dim, padded, pack = settings.head_dim, settings.padded, per_word(scratch.keys)
    is_padded = padded > head_dim or is_int8(keys)
    key_scales = load(as_bfloats(keys + to_key_scales), LANES) if is_int8(keys) else splat(1)
    for line in range(0, BLOCK_SIZE * head_dim, LANES * pack):
        prefetch(keys + ahead + line)
        prefetch(values + ahead + line)
    for slot in range(BLOCK_SIZE if is_padded else 0):
        key = keys + slot * head_dim
        _copy_padded(scratch.block + slot * padded, padded, key, head_dim, key_scales[slot])
    source = scratch.block if is_padded else cast_like(scratch.block, keys)
    for element in range(0, padded, LANES * pack):
        columns = scratch.keys + element * _CHUNK + at * pack
        transpose_words((source + element, padded), (columns, _CHUNK * pack))


@helper
def _unpack_values(scratch: _Scratch, settings: _Settings, block: Any, span: Any, at: int) -> None:
    """Slots outside the span become zeros: one may share a word with a seen one, and hold NaN."""
    (_, values, (_, to_scales)), (first, stop) = block, span
    width, stride, pack = settings.padded_value, settings.value_stride, per_word(scratch.values)
    scales = load(as_bfloats(values + to_scales), LANES) if is_int8(values) else splat(1)
    for slot in range(0, min(stop, BLOCK_SIZE), pack):
        source, target = values + slot * stride, scratch.values + (at + slot) * width
        for lane in range(0, width, LANES):
            left = settings.value_dim - lane
            even = load(source + lane, left) * (scales[slot] if is_int8(values) else 1.0)
            if pack == 1:
                store(target + lane, LANES, even)
            else:
                odd = load(source + stride + lane, left)
                odd *= scales[slot + 1] if is_int8(values) else 1.0
                even = even if slot >= first else splat(0)
                store_pairs(target + 2 * lane, even, odd if slot + 1 < stop else splat(0))


@helper
def _softmax_step(
    scratch: _Scratch, settings: _Settings, member: int, row: int, span: Any, bias: Any
) -> None:
    """Turns the scores of a tile's member into weights. It sees that span of the chunk."""
    scores, weights = scratch.scores + member * _CHUNK, scratch.weights + member * _CHUNK
    scale, row_max, maxima = settings.scale, scratch.maxima[row], splat(-math.inf)
    is_masked = span[0] > 0 or span[1] < _CHUNK
    if is_masked or settings.softcap or settings.bias_width or scratch.slopes[row]:
        _adjust_scores(settings, scores, scratch.slopes[row], span, bias)
        scale = 1.0
    for at in range(0, _CHUNK, LANES):
        maxima = maximum(load(scores + at, LANES) * scale, maxima)
    denominator = load(scratch.denominators + row * LANES, LANES)
    if maxima - row_max > _SLACK:
        scratch.maxima[row] = lane_max(maxima)
        rescale, row_max = exp(splat(row_max - scratch.maxima[row])), scratch.maxima[row]
        denominator *= rescale
        for at in range(row * settings.padded_value, (row + 1) * settings.padded_value, LANES):
            store(scratch.sums + at, LANES, load(scratch.sums + at, LANES) * rescale)
    for at in range(0, _CHUNK, LANES):
        lowered = load(scores + at, LANES) * scale - row_max
        weight = rough_exp(lowered) if per_word(weights) > 1 else exp(lowered)
        store(weights + at, LANES, weight)
        denominator += weight
    store(scratch.denominators + row * LANES, LANES, denominator)


@helper
def _adjust_scores(settings: _Settings, scores: Floats, slope: float, span: Any, bias: Any) -> None:
    """Scales, caps, biases and masks a row's scores."""
    (biases, first_distance), (oldest, visible) = bias, span
    for at in range(0, _CHUNK, LANES):
        scaled = load(scores + at, LANES) * settings.scale
        if settings.softcap:
            growth = exp(scaled * (2 / settings.softcap))
            scaled = (growth - 1) / (growth + 1) * settings.softcap
        if slope:
            scaled += (to_floats(count_from(at + 1)) - visible) * slope
        if settings.bias_width:
            column = settings.bias_width // 2 + first_distance + at
            scaled += load(biases + min(max(column, 0), settings.bias_width - LANES), LANES)
        if at + LANES > visible or at < oldest:
            shown = lanes_below(visible - at) & ~lanes_below(oldest - at)
            scaled = select(shown, scaled, -math.inf)
        store(scores + at, LANES, scaled)
