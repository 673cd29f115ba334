"""How one call of paged attention is cut into launches and programs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from beamwright.kernels.interface import MOST_BEAM_READERS, AttentionBatch

MAX_SPLITS = 64
LEAST_TILE = 16
"""The least side of a matrix that `tl.dot` takes."""
SPLIT_ROWS_BUDGET = 65536
"""Bounds the partial results' memory, and the programs that find their split empty."""


class Tile(NamedTuple):
    rows: int
    """A row is a (token, head) pair, so the heads of a group share each read of the cache."""
    keys: int
    """Cache entries read at a time."""
    num_warps: int
    num_stages: int


@dataclass(frozen=True, kw_only=True)
class AttentionLaunch:
    """A program takes one tile of query rows, one KV head and one split of the context."""

    tile: Tile
    padded_dim: int
    tail_dim: int
    """A latent key of 576 is read as 512 and 64, since 1,024 would not fit. Other keys have 0."""
    is_decode: bool
    """Whether it takes the sequences of at most `decode_tokens`, a tile each, or the others."""
    decode_tokens: int
    tiles: int
    splits: int
    least_span: int
    """The fewest keys worth a split. The device decides from this how many splits have work."""
    has_beams: bool
    is_shared: bool = False
    """Whether it takes the blocks that beams share, for `MOST_BEAM_READERS` of them at a time."""


def plan_launches(
    query: Tensor, kv_heads: int, batch: AttentionBatch, window: int, is_int8: bool = False
) -> Iterator[AttentionLaunch]:
    """Beams' shared blocks, prompt chunks, and then the sequences that decode, whose splits a chunk
    so does not limit. A model meets only these two tile shapes, so warm-up compiles them all.
    """
    tokens, heads, head_dim = query.shape
    group, sequences = heads // kv_heads, len(batch.context_lengths)
    padded_dim, tail_dim = padded(head_dim), 0
    if padded_dim > head_dim > 256:
        padded_dim, tail_dim = padded_dim // 2, padded(head_dim - padded_dim // 2)
    prompt_tile, decode_tile = _tiles(query.dtype, padded_dim + tail_dim, group)
    if is_int8:  # Widened keys and values take the registers of half the rows.
        prompt_tile = prompt_tile._replace(
            rows=max(prompt_tile.rows // 2, LEAST_TILE), num_stages=min(prompt_tile.num_stages, 3)
        )
    decode_tokens = min(decode_tile.rows // group, batch.max_query_length)
    longest = min(batch.max_context_length, window + batch.max_query_length)

    def launch(tile: Tile, tiles: int, is_decode: bool) -> AttentionLaunch:
        # The more programs there are already, the longer a context must be to gain from a split.
        rows = max(tiles * kv_heads, 1) * tile.rows
        least_span = min(max(rows // 4, 128), 2048)
        splits = min(triton.cdiv(longest, least_span), SPLIT_ROWS_BUDGET // rows, MAX_SPLITS)
        return AttentionLaunch(
            tile=tile,
            padded_dim=padded_dim,
            tail_dim=tail_dim,
            is_decode=is_decode,
            decode_tokens=decode_tokens,
            tiles=tiles,
            splits=max(splits, 1),
            least_span=least_span,
            has_beams=batch.beams is not None and is_decode == (decode_tokens > 0),
        )

    if batch.beams:
        tiles = sequences * triton.cdiv(MOST_BEAM_READERS * group, prompt_tile.rows)
        yield replace(launch(prompt_tile, tiles, False), splits=1, has_beams=True, is_shared=True)
    if batch.max_query_length > decode_tokens:
        yield launch(prompt_tile, tokens * group // prompt_tile.rows + sequences, is_decode=False)
    shortest = max(tokens - (sequences - 1) * batch.max_query_length, 1)
    if shortest <= decode_tokens:
        yield launch(decode_tile, sequences, is_decode=True)


def padded(dim: int) -> int:
    return max(triton.next_power_of_2(dim), LEAST_TILE)


def _tiles(dtype: torch.dtype, padded_dim: int, group: int) -> tuple[Tile, Tile]:
    """The tiles for prompts and for decoding.

    They fit the registers, and the 99 KiB of shared memory that any supported card has.
    """
    if padded_dim > 512:
        prompt = decode = Tile(16, 16, 8, 1)
    elif dtype == torch.float32:
        prompt = decode = Tile(32, 32, 8, 3) if padded_dim <= 64 else Tile(16, 16, 8, 3)
    elif padded_dim <= 128:
        prompt, decode = Tile(128, 64, 8, _stages_to_read_ahead()), Tile(64, 64, 4, 3)
    else:
        prompt = decode = Tile(32, 32, 8, 3) if padded_dim == 256 else Tile(16, 16, 8, 3)
    rows = min(max(triton.next_power_of_2(group), LEAST_TILE), decode.rows)
    return prompt, decode._replace(rows=rows)


@cache
def _stages_to_read_ahead() -> int:
    """Looking up the blocks takes a stage too, so three leave Ampere a single buffer of keys.

    Hopper's asynchronous products get a second buffer anyway.
    """
    if triton.knobs.runtime.interpret:
        return 3
    return 3 if triton.runtime.driver.active.get_current_target().arch // 10 in (9, 10) else 5
