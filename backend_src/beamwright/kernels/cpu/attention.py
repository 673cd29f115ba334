"""Paged attention for decode and prefill alike, with an online softmax.

A job is up to `_JOB_ROWS` queries that share a KV head. It walks the cache a chunk at a time,
turns each chunk into panels once, and multiplies all its queries by them. Chunks start at fixed
positions, so a query's result does not depend on how its prompt was split into steps.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from beamwright.engine_config import BLOCK_SIZE
from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.functions import FLOAT_MAX, exp, lanes_below
from beamwright.kernels.cpu.native.launch import Kernel
from beamwright.kernels.cpu.native.memory import clear, load, store
from beamwright.kernels.cpu.native.pointers import (
    Floats,
    Ints,
    Values,
    local_floats,
    local_like,
    per_word,
    prefetch,
)
from beamwright.kernels.cpu.native.tiles import PANEL, TILE_ROWS, multiply_tile, transpose_words
from beamwright.kernels.cpu.native.vectors import LANES, lane_max, lane_sum, larger, select, spread
from beamwright.kernels.interface import AttentionBatch

_CHUNK = 4 * BLOCK_SIZE
_JOB_ROWS = 96
_BLOCKS_AHEAD = 2


class _Settings(NamedTuple):
    head_dim: int
    padded: int
    """`head_dim` in whole panels."""
    group: int
    window: int
    scale: float
    softcap: float


class _Scratch(NamedTuple):
    """One part's memory. All rows but those of `scores` are `padded` long."""

    queries: Values
    block: Values
    keys: Values
    """A chunk's keys, transposed: `_CHUNK` words a line."""
    values: Floats
    scores: Floats
    zeros: Floats
    sums: Floats
    peaks: Floats
    masses: Floats
    """`LANES` partial sums of weights a row."""


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    _, heads, head_dim = query.shape
    output = torch.empty(query.shape, dtype=query.dtype)
    attention_kernel.run(
        query.numel() * batch.max_context_length,
        *(query, heads * head_dim, key_cache, value_cache, heads, key_cache.shape[1], head_dim),
        *(batch.query_starts, batch.context_lengths, batch.block_tables, *batch.block_tables.shape),
        *(scale, window, softcap, output),
    )
    return output


@Kernel
def attention_kernel(
    part: int,
    parts: int,
    query: Values,
    query_stride: int,
    key_cache: Values,
    value_cache: Values,
    heads: int,
    kv_heads: int,
    head_dim: int,
    query_starts: Ints,
    context_lengths: Ints,
    block_tables: Ints,
    sequences: int,
    table_width: int,
    scale: float,
    window: int,
    softcap: float,
    output: Values,
) -> None:
    group, padded = heads // kv_heads, -(-head_dim // PANEL) * PANEL
    settings = _Settings(head_dim, padded, group, window or 2**31, scale, softcap)
    scratch = _Scratch(
        local_like(query, _JOB_ROWS * padded),
        local_like(query, BLOCK_SIZE * padded),
        local_like(query, _CHUNK * padded),
        local_floats(_CHUNK * padded),
        local_floats(TILE_ROWS * _CHUNK),
        local_floats(PANEL),
        local_floats(_JOB_ROWS * padded),
        local_floats(_JOB_ROWS),
        local_floats(_JOB_ROWS * LANES),
    )
    clear(scratch.zeros, PANEL)
    block_size, job = BLOCK_SIZE * head_dim, -1
    for sequence in range(sequences):
        start, stop = query_starts[sequence], query_starts[sequence + 1]
        table, length = block_tables + sequence * table_width, context_lengths[sequence]
        # Row r of a KV head is its query r % group, of token r // group.
        for first in range(start * group, stop * group, _JOB_ROWS):
            rows = min(_JOB_ROWS, stop * group - first)
            for head in range(kv_heads):
                job += 1
                if job % parts != part:
                    continue
                offset, at = head * group * head_dim, head * block_size
                _begin(scratch, settings, query + offset, query_stride, first, rows)
                cache = key_cache + at, value_cache + at, table, kv_heads * block_size
                # Where this part's next job reads, if the sequences are decoding.
                onward, next_head = divmod(head + parts, kv_heads)
                next_table = block_tables + min(sequence + onward, sequences - 1) * table_width
                following = next_table, (next_head - head) * block_size
                _attend(scratch, settings, cache, following, first + (length - stop) * group, rows)
                _finish(scratch, settings, output + offset, heads * head_dim, first, rows)


@helper
def _copy_padded(target: Any, source: Values, settings: _Settings) -> None:
    for at in range(0, settings.padded, LANES):
        store(target + at, LANES, load(source + at, settings.head_dim - at))


@helper
def _begin(
    scratch: _Scratch, settings: _Settings, query: Values, stride: int, first: int, rows: int
) -> None:
    for row in range(rows):
        token, head = divmod(first + row, settings.group)
        source = query + token * stride + head * settings.head_dim
        _copy_padded(scratch.queries + row * settings.padded, source, settings)
        scratch.peaks[row] = -FLOAT_MAX
    clear(scratch.sums, rows * settings.padded)
    clear(scratch.masses, rows * LANES)


@helper
def _finish(
    scratch: _Scratch, settings: _Settings, output: Values, stride: int, first: int, rows: int
) -> None:
    for row in range(rows):
        token, head = divmod(first + row, settings.group)
        target = output + token * stride + head * settings.head_dim
        scale = 1 / lane_sum(load(scratch.masses + row * LANES, LANES))
        for at in range(0, settings.head_dim, LANES):
            sums = load(scratch.sums + row * settings.padded + at, LANES)
            store(target + at, settings.head_dim - at, sums * scale)


@helper
def _attend(
    scratch: _Scratch, settings: _Settings, cache: Any, following: Any, first: int, rows: int
) -> None:
    """The query in row r stands at position (first + r) // group."""
    (keys, values, table, stride), (next_table, next_offset) = cache, following
    group, padded, line = settings.group, settings.padded, _CHUNK * per_word(keys)
    oldest, end = max(first // group + 1 - settings.window, 0), (first + rows - 1) // group + 1
    blocks = -(-end // BLOCK_SIZE)
    for chunk in range(oldest - oldest % _CHUNK, end, _CHUNK):
        unseen = max(oldest - chunk, 0)
        for at in range(unseen - unseen % BLOCK_SIZE, min(end - chunk, _CHUNK), BLOCK_SIZE):
            index = (chunk + at) // BLOCK_SIZE
            block, later = table[index] * stride, index + _BLOCKS_AHEAD
            if later < blocks:
                ahead = table[later] * stride
            else:
                ahead = next_table[later % blocks] * stride + next_offset
            _unpack_block(scratch, settings, keys + block, values + block, ahead - block, at)
        for row in range(0, rows, TILE_ROWS):
            count = min(TILE_ROWS, rows - row)
            seen = min((first + row + count - 1) // group + 1 - chunk, _CHUNK)
            if seen <= unseen:
                continue
            for at in range(0, seen, PANEL):
                left = scratch.queries + row * padded, padded
                right = scratch.keys + at * per_word(keys), line
                scores, depth = (scratch.scores + at, _CHUNK), padded // per_word(keys)
                multiply_tile(count, depth, left, right, (scratch.zeros, 0), scores, None)
            for member in range(count):
                visible = (first + row + member) // group + 1 - chunk
                _weigh(scratch, settings, scratch.scores + member * _CHUNK, row + member, visible)
            for at in range(0, padded, PANEL):
                weights = scratch.scores + unseen, _CHUNK
                contents = scratch.values + unseen * padded + at, padded
                sums = scratch.sums + row * padded + at, padded
                multiply_tile(count, seen - unseen, weights, contents, sums, sums, None)


@helper
def _unpack_block(
    scratch: _Scratch, settings: _Settings, keys: Values, values: Values, ahead: int, at: int
) -> None:
    """Puts a block at position `at` of the chunk, and prefetches one that lies `ahead` of it."""
    head_dim, padded, pack = settings.head_dim, settings.padded, per_word(keys)
    is_padded = padded > head_dim
    for line in range(0, BLOCK_SIZE * head_dim, LANES * pack):
        prefetch(keys + ahead + line)
        prefetch(values + ahead + line)
        for piece in range(0 if is_padded else pack):
            element = line + piece * LANES
            store(scratch.values + at * padded + element, LANES, load(values + element, LANES))
    for slot in range(BLOCK_SIZE if is_padded else 0):
        _copy_padded(scratch.values + (at + slot) * padded, values + slot * head_dim, settings)
        _copy_padded(scratch.block + slot * padded, keys + slot * head_dim, settings)
    source = scratch.block if is_padded else keys
    for element in range(0, padded, LANES * pack):
        target = scratch.keys + element * _CHUNK + at * pack
        transpose_words((source + element, padded), (target, _CHUNK * pack))


@helper
def _weigh(scratch: _Scratch, settings: _Settings, scores: Floats, row: int, visible: int) -> None:
    """Turns a row's scores into weights, of which the window ends before `visible`."""
    peaks = spread(scratch.peaks[row])
    for at in range(0, _CHUNK, LANES):
        scaled = load(scores + at, LANES) * settings.scale
        if settings.softcap:
            growth = exp(scaled * (2 / settings.softcap))
            scaled = (growth - 1) / (growth + 1) * settings.softcap
        if at + LANES > visible or at < visible - settings.window:
            shown = lanes_below(visible - at) & ~lanes_below(visible - settings.window - at)
            scaled = select(shown, scaled, -math.inf)
        store(scores + at, LANES, scaled)
        peaks = larger(scaled, peaks)
    peak = lane_max(peaks)
    fading = exp(spread(scratch.peaks[row] - peak))
    mass = load(scratch.masses + row * LANES, LANES) * fading
    for at in range(0, _CHUNK, LANES):
        weights = exp(load(scores + at, LANES) - peak)
        store(scores + at, LANES, weights)
        mass += weights
    store(scratch.masses + row * LANES, LANES, mass)
    scratch.peaks[row] = peak
    for at in range(row * settings.padded, (row + 1) * settings.padded, LANES):
        store(scratch.sums + at, LANES, load(scratch.sums + at, LANES) * fading)
