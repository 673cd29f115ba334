"""Kernels that write the KV cache."""

from typing import Any

import torch
from torch import Tensor

from beamwright.engine_config import BLOCK_SIZE
from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.launch import InPlace, Kernel
from beamwright.kernels.cpu.native.memory import load, store
from beamwright.kernels.cpu.native.pointers import (
    Floats,
    Longs,
    Stored,
    Values,
    as_bfloats,
    cast_like,
    copy,
    is_int8,
)
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.vectors import LANES, lane_max, lane_sum, maximum, splat


def write_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    caches = InPlace(key_cache), InPlace(value_cache), key_cache.stride(0)
    _write_cache.run(key.numel(), key, value, *key.shape, value.shape[2], slots, *caches)


def copy_blocks(caches: Tensor, copies: Tensor) -> None:
    count, blocks, size = *caches.shape[:2], caches.stride(1)
    work = count * len(copies) * size
    _copy_blocks.run(work, caches, count, blocks, size, copies.to(torch.int64), len(copies))


def rotate_and_cache(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
) -> Tensor:
    _, kv_heads, _, head_dim = key_cache.shape
    tokens, heads = qkv.shape[0], qkv.shape[1] // head_dim - 2 * kv_heads
    sizes = tokens, heads, kv_heads, head_dim
    caches = InPlace(key_cache), InPlace(value_cache), key_cache.stride(0)
    rotate_kernel.run(qkv.numel(), qkv, *sizes, positions, cos_sin, slots, *caches)
    return qkv[:, : heads * head_dim].view(tokens, heads, head_dim)


@helper
def _put(
    heads: Values, kv_heads: int, head_dim: int, slot: int, cache: Stored, stride: int
) -> None:
    if slot >= 0:
        block = cache + slot // BLOCK_SIZE * stride
        for head in range(kv_heads):
            row, source = head * BLOCK_SIZE + slot % BLOCK_SIZE, heads + head * head_dim
            if is_int8(cache):
                scale = as_bfloats(block + kv_heads * BLOCK_SIZE * head_dim) + row
                _round_head(source, head_dim, block + row * head_dim, scale)
            else:
                copy(cast_like(source, block + row * head_dim), source, head_dim)


@helper
def _round_head(head: Values, head_dim: int, target: Stored, scale: Any) -> None:
    peaks, faults = splat(0), splat(0)
    for at in range(0, head_dim, LANES):
        values = load(head + at, head_dim - at)
        peaks, faults = maximum(maximum(values, 0 - values), peaks), faults + 0 * values
    # A byte cannot hold NaN, so the scale carries it.
    store(scale, 1, splat(lane_max(peaks)) * (1 / 127) + lane_sum(faults))
    step = load(scale, 1)[0]
    for at in range(0, head_dim, LANES):
        store(target + at, head_dim - at, load(head + at, head_dim - at) / (step if step else 1.0))


@Kernel
def _write_cache(
    part: int,
    parts: int,
    key: Values,
    value: Values,
    tokens: int,
    kv_heads: int,
    head_dim: int,
    value_dim: int,
    slots: Longs,
    key_cache: Stored,
    value_cache: Stored,
    stride: int,
) -> None:
    for token in share(tokens, part, parts):
        slot, first = slots[token], token * kv_heads
        _put(key + first * head_dim, kv_heads, head_dim, slot, key_cache, stride)
        _put(value + first * value_dim, kv_heads, value_dim, slot, value_cache, stride)


@Kernel
def _copy_blocks(
    part: int,
    parts: int,
    caches: Values,
    count: int,
    blocks: int,
    size: int,
    copies: Longs,
    pairs: int,
) -> None:
    start, stop = size * part // parts, size * (part + 1) // parts
    for index in range(count):
        cache = caches + index * blocks * size + start
        for pair in range(pairs):
            source, target = copies[2 * pair], copies[2 * pair + 1]
            if source != target:
                copy(cache + target * size, cache + source * size, stop - start)


@Kernel
def rotate_kernel(
    part: int,
    parts: int,
    qkv: Values,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    positions: Longs,
    cos_sin: Floats,
    slots: Longs,
    key_cache: Stored,
    value_cache: Stored,
    stride: int,
) -> None:
    for token in share(tokens, part, parts):
        row = qkv + token * (heads + 2 * kv_heads) * head_dim
        for head in range(heads + kv_heads):
            _rotate(row + head * head_dim, head_dim // 2, cos_sin + positions[token] * head_dim)
        keys = row + heads * head_dim
        _put(keys, kv_heads, head_dim, slots[token], key_cache, stride)
        _put(keys + kv_heads * head_dim, kv_heads, head_dim, slots[token], value_cache, stride)


@helper
def _rotate(head: Values, half: int, cos_sin: Floats) -> None:
    for at in range(0, half, LANES):
        left = half - at
        first, second = load(head + at, left), load(head + half + at, left)
        cos, sin = load(cos_sin + at, left), load(cos_sin + half + at, left)
        store(head + at, left, first * cos - second * sin)
        store(head + half + at, left, second * cos + first * sin)
