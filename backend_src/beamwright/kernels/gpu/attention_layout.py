"""How one call of paged attention is cut into programs."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from beamwright.kernels.interface import AttentionBatch

MAX_SPLITS = 64
LEAST_TILE = 16
"""The least side of a matrix that `tl.dot` takes."""
SPLIT_ROWS_BUDGET = 65536
"""Bounds the partial results' memory, and the programs that find their split empty."""


@dataclass(frozen=True, kw_only=True)
class AttentionLayout:
    """A program takes one tile of query rows, one KV head and one split of the context.

    A row is a (token, head) pair, so the heads of a group share each read of the cache.
    """

    rows: int
    keys: int
    """Cache entries read at a time."""
    padded_dim: int
    num_warps: int
    one_tile_each: bool
    """Every sequence fits one tile, as in a decode step."""
    tiles: int
    splits: int
    least_span: int
    """The fewest keys worth a split. The device decides from this how many splits have work."""


def lay_out(query: Tensor, kv_heads: int, batch: AttentionBatch, window: int) -> AttentionLayout:
    """A model meets two tile shapes at most, so warm-up compiles all that any batch needs."""
    tokens, heads, head_dim = query.shape
    group, sequences = heads // kv_heads, len(batch.context_lengths)
    padded_dim = max(triton.next_power_of_2(head_dim), LEAST_TILE)
    most_rows, keys, num_warps = _largest_tile(query.dtype, padded_dim)
    rows = min(max(triton.next_power_of_2(group), LEAST_TILE), most_rows)
    one_tile_each = batch.max_query_length * group <= rows
    if one_tile_each:
        tiles = sequences
    else:
        rows, tiles = most_rows, tokens * group // most_rows + sequences

    # The more programs there are already, the longer a context must be to gain from splitting.
    programs = max(tiles * kv_heads, 1)
    least_span = min(max(programs * rows // 4, 128), 2048)
    longest = min(batch.max_context_length, window + batch.max_query_length)
    splits = min(triton.cdiv(longest, least_span), SPLIT_ROWS_BUDGET // (programs * rows))
    return AttentionLayout(
        rows=rows,
        keys=keys,
        padded_dim=padded_dim,
        num_warps=num_warps,
        one_tile_each=one_tile_each,
        tiles=tiles,
        splits=min(max(splits, 1), MAX_SPLITS),
        least_span=least_span,
    )


def _largest_tile(dtype: torch.dtype, padded_dim: int) -> tuple[int, int, int]:
    """Rows, keys and warps that fit the registers, and the 99 KiB of shared memory of any card."""
    if dtype == torch.float32:
        return (32, 32, 8) if padded_dim <= 64 else (16, 16, 8)
    if padded_dim <= 128:
        return 64, 64, 4
    return (32, 32, 8) if padded_dim == 256 else (16, 16, 8)
