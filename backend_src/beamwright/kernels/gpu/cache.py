"""Writes to the paged cache: plain, after RoPE, and block to block."""

import math

import triton
import triton.language as tl
from torch import Tensor

from beamwright.kernels.gpu.launch import dense, kernel, launch, program_index

HEADS_IN_TILE = tl.constexpr(16)
COPY_TILE = tl.constexpr(2048)


def write_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    _, kv_heads, block_size, head_dim = key_cache.shape
    grid = (len(key), triton.cdiv(kv_heads, HEADS_IN_TILE.value))
    tensors = (key, value, key_cache, value_cache, *dense(slots))
    strides = (*key.stride()[:2], *value.stride()[:2], key_cache.stride(0))
    dims = head_dim, value.shape[2]
    shape = (kv_heads, block_size, *dims, triton.next_power_of_2(max(dims)))
    launch(_write_cache, grid, *tensors, *strides, *shape)


def rotate_and_cache(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
) -> Tensor:
    _, kv_heads, block_size, head_dim = key_cache.shape
    tokens, all_heads = len(qkv), qkv.shape[1] // head_dim
    heads = all_heads - 2 * kv_heads
    query = qkv.new_empty(tokens, heads, head_dim)
    grid = (tokens, triton.cdiv(all_heads, HEADS_IN_TILE.value))
    tensors = (qkv, query, key_cache, value_cache, *dense(cos_sin, positions, slots))
    shape = (heads, kv_heads, block_size, head_dim, triton.next_power_of_2(head_dim // 2))
    launch(_rotate_and_cache, grid, *tensors, key_cache.stride(0), *shape)
    return query


def copy_blocks(caches: Tensor, copies: Tensor) -> None:
    size = math.prod(caches.shape[2:])
    grid = (len(copies), len(caches), triton.cdiv(size, COPY_TILE.value))
    launch(_copy_blocks, grid, caches, *dense(copies), caches.shape[1], size)


@kernel(vectorized=("key_cache", "value_cache", "block_stride"))
def _write_cache(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    block_stride: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    token = program_index(0)
    heads = (program_index(1) * HEADS_IN_TILE + tl.arange(0, HEADS_IN_TILE))[:, None]
    dims = tl.arange(0, PADDED_DIM)[None, :]
    slot = tl.load(slots + token)
    if slot < 0:
        return
    real = (heads < KV_HEADS) & (dims < HEAD_DIM)
    keys = tl.load(key + token * key_token_stride + heads * key_head_stride + dims, real)
    places = _head_start(slot, heads, block_stride, BLOCK_SIZE, HEAD_DIM) + dims
    if key_cache.dtype.element_ty == tl.int8:
        keys, scales = tl.where(real, keys.to(tl.float32), 0.0), (slot, heads, block_stride)
        step = _store_scales(key_cache, scales, _peaks(keys), KV_HEADS, BLOCK_SIZE, HEAD_DIM)
        keys = _nearest(keys, step)
    tl.store(key_cache + places, keys, real)
    real = (heads < KV_HEADS) & (dims < VALUE_DIM)
    values = tl.load(value + token * value_token_stride + heads * value_head_stride + dims, real)
    places = _head_start(slot, heads, block_stride, BLOCK_SIZE, VALUE_DIM) + dims
    if value_cache.dtype.element_ty == tl.int8:
        values, scales = tl.where(real, values.to(tl.float32), 0.0), (slot, heads, block_stride)
        step = _store_scales(value_cache, scales, _peaks(values), KV_HEADS, BLOCK_SIZE, VALUE_DIM)
        values = _nearest(values, step)
    tl.store(value_cache + places, values, real)


@kernel(vectorized=("qkv", "query", "key_cache", "value_cache", "cos_sin", "block_stride"))
def _rotate_and_cache(
    qkv: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    block_stride: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    HALF: tl.constexpr = HEAD_DIM // 2
    token = program_index(0)
    heads = (tl.program_id(1) * HEADS_IN_TILE + tl.arange(0, HEADS_IN_TILE))[:, None]
    dims = tl.arange(0, PADDED_HALF)[None, :]
    real = (heads < HEADS + 2 * KV_HEADS) & (dims < HALF)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * HEAD_DIM + dims
    first, second = tl.load(source, real, 0.0), tl.load(source + HALF, real, 0.0)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * HEAD_DIM + dims
    cos, sin = tl.load(angles, dims < HALF, 0.0), tl.load(angles + HALF, dims < HALF, 0.0)
    turned_first = first.to(tl.float32) * cos - second.to(tl.float32) * sin
    turned_second = second.to(tl.float32) * cos + first.to(tl.float32) * sin

    target = query + (token * HEADS + heads) * HEAD_DIM + dims
    _store_halves(target, turned_first, turned_second, real & (heads < HEADS), HALF)
    slot = tl.load(slots + token)
    if slot < 0:
        return
    is_value = heads >= HEADS + KV_HEADS
    kv_heads = heads - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    places = _head_start(slot, kv_heads, block_stride, BLOCK_SIZE, HEAD_DIM) + dims
    cached = real & (heads >= HEADS)
    if key_cache.dtype.element_ty == tl.int8:
        # Keys are first rounded as they would be for any other cache.
        first = tl.where(is_value, first, turned_first.to(first.dtype)).to(tl.float32)
        second = tl.where(is_value, second, turned_second.to(second.dtype)).to(tl.float32)
        peaks = tl.maximum(_peaks(first), _peaks(second), tl.PropagateNan.ALL)
        of_keys = slot, heads - HEADS, block_stride
        of_values = slot, heads - HEADS - KV_HEADS, block_stride
        _store_scales(key_cache, of_keys, peaks, KV_HEADS, BLOCK_SIZE, HEAD_DIM)
        step = _store_scales(value_cache, of_values, peaks, KV_HEADS, BLOCK_SIZE, HEAD_DIM)
        first, second = _nearest(first, step), _nearest(second, step)
        turned_first, turned_second = first, second
    _store_halves(key_cache + places, turned_first, turned_second, cached & ~is_value, HALF)
    _store_halves(value_cache + places, first, second, cached & is_value, HALF)


@kernel(vectorized=("caches", "size"))
def _copy_blocks(caches: tl.tensor, copies: tl.tensor, blocks: tl.tensor, size: tl.tensor) -> None:
    copy, first_block = program_index(0), program_index(1) * blocks
    source_block, target_block = tl.load(copies + 2 * copy), tl.load(copies + 2 * copy + 1)
    if source_block == target_block:
        return
    source = caches + (first_block + source_block) * size
    target = caches + (first_block + target_block) * size
    places = tl.program_id(2) * COPY_TILE + tl.arange(0, COPY_TILE)
    tl.store(target + places, tl.load(source + places, places < size), places < size)


@triton.jit
def _head_start(
    slot: tl.tensor,
    head: tl.tensor,
    block_stride: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    return slot // BLOCK_SIZE * block_stride + (head * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_DIM


@triton.jit
def _peaks(heads: tl.tensor) -> tl.tensor:
    """A byte cannot hold NaN, so the scale carries it."""
    return (tl.max(tl.abs(heads), 1) + tl.sum(0 * heads, 1))[:, None]


@triton.jit
def _store_scales(
    cache: tl.tensor,
    place: tl.tuple,
    peaks: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Stores the scales and returns them. Heads that the cache does not have are skipped."""
    slot, heads, block_stride = place
    scales = (peaks * (1 / 127)).to(tl.bfloat16)
    start = cache + slot // BLOCK_SIZE * block_stride + KV_HEADS * BLOCK_SIZE * HEAD_DIM
    targets = start.to(tl.pointer_type(tl.bfloat16)) + heads * BLOCK_SIZE + slot % BLOCK_SIZE
    tl.store(targets, scales, (heads >= 0) & (heads < KV_HEADS))
    return scales.to(tl.float32)


@triton.jit
def _nearest(values: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2**23 leaves the nearest integer in the low bits."""
    rounded = tl.div_rn(values, tl.where(step > 0, step, 1.0)) + 12582912.0
    return rounded.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _store_halves(
    target: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(target, first, mask)
    tl.store(target + HALF, second, mask)
