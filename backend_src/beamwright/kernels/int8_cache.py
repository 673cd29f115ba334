"""A cache of int8, with a bfloat16 scale for each head of each token.

The scales lie in each block right after the keys or values that they belong to. So a cache is
still one tensor, and whatever copies or sends whole blocks takes them along.
"""

import torch
from torch import Tensor

SCALE_TYPE = torch.bfloat16


def scales_of(cache: Tensor) -> Tensor:
    """`[blocks, kv_heads, BLOCK_SIZE]`, as a view. Latent values have their keys' scales."""
    blocks, heads, slots, _ = cache.shape
    start = int(cache.storage_offset()) + heads * slots * cache.stride(2)
    raw = cache.as_strided(
        (blocks, heads * slots * SCALE_TYPE.itemsize), (cache.stride(0), 1), start
    )
    return raw.view(SCALE_TYPE).unflatten(1, (heads, slots))


def write_entries(cache: Tensor, blocks: Tensor, slots: Tensor, heads: Tensor) -> None:
    """`heads` is `[tokens, kv_heads, head_dim]`. The cache may be of any type."""
    if cache.dtype == torch.int8:
        heads = heads.float()
        scales = (heads.abs().amax(2) * (1 / 127)).to(SCALE_TYPE)
        scales_of(cache)[blocks, :, slots] = scales
        # A scale that was rounded down puts the largest element under 127.5.
        heads = (heads / scales[..., None]).nan_to_num_(0, 0, 0).round_().to(torch.int8)
    cache[blocks, :, slots] = heads


def read_entries(cache: Tensor, *index: Tensor | slice | int) -> Tensor:
    """`cache[index]`, over its first three axes. From int8 it is float32."""
    found = cache[index]
    return (
        found * scales_of(cache)[index].float()[..., None] if cache.dtype == torch.int8 else found
    )
