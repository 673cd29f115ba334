"""Top-k, top-p and min-p as one cut-off a row.

One pass over a row bounds the cut-off from below, and a second lists the logits above that
bound. They are few unless the row is flat, so the pivot search on that list stays in cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from beamwright.kernels.gpu.launch import dense, kernel, launch, program_index
from beamwright.kernels.gpu.selection import (
    NUM_WARPS,
    TILE,
    append,
    from_key,
    mass_threshold,
    rank_threshold,
    to_key,
)

LOWEST_FINITE_KEY = tl.constexpr(-0x7F7FFFFF)


def find_cutoffs(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    rows, vocab = logits.shape
    cutoffs = logits.new_empty(rows)
    keys = torch.empty_like(logits, dtype=torch.int32)
    settings = dense(temperature, top_k, top_p, min_p)
    launch(_find_cutoffs, (rows,), logits, keys, cutoffs, *settings, vocab, num_warps=NUM_WARPS)
    return cutoffs


@kernel(vectorized=("logits", "keys", "vocab"))
def _find_cutoffs(
    logits: tl.tensor,
    keys: tl.tensor,
    cutoffs: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    vocab: tl.tensor,
) -> None:
    row = program_index(0)
    logits += row * vocab
    keys += row * vocab
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    top_k = tl.where(top_k < vocab, top_k, 0)
    searched = (top_k > 0) | (top_p < 1)
    cutoff = tl.full([], LOWEST_FINITE_KEY, tl.int64)
    if (temperature > 0) & (searched | (min_p > 0)):
        maxima = _lane_maxima(logits, vocab)
        largest = tl.max(maxima)
        if tl.abs(largest) < float("inf"):
            if searched:
                cutoff = _search_row(
                    logits, keys, vocab, maxima, largest, temperature, top_k, top_p
                )
            cutoff = tl.maximum(cutoff, _key_of_weight(min_p, largest, temperature))
    tl.store(cutoffs + row, from_key(cutoff))


@triton.jit
def _search_row(
    logits: tl.tensor,
    keys: tl.tensor,
    vocab: tl.tensor,
    maxima: tl.tensor,
    largest: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
) -> tl.tensor:
    """The key of top-k's cut-off, then top-p's. Barriers part the writes of `keys` from reads."""
    floor = tl.full([], LOWEST_FINITE_KEY, tl.int64)
    if top_k > 0:
        # At least k logits reach the k-th largest lane maximum, and seldom many more.
        lanes = tl.arange(0, TILE)
        tl.store(keys + lanes, to_key(maxima), lanes < vocab)
        tl.debug_barrier()
        floor = rank_threshold(keys, tl.minimum(vocab, TILE), floor, top_k)
        tl.debug_barrier()
    else:
        # All the tokens lighter than this cannot make up the mass that top-p leaves out.
        floor = tl.maximum(floor, _key_of_weight((1 - top_p) / vocab, largest, temperature))
    size, unlisted_mass = _list_keys(logits, keys, vocab, from_key(floor), largest, temperature)
    tl.debug_barrier()
    if top_k > 0:
        floor = rank_threshold(keys, size, floor, top_k)
    if top_p < 1:
        unlisted_mass = tl.where(top_k > 0, 0.0, unlisted_mass)
        floor = mass_threshold(keys, size, floor, top_p, unlisted_mass, largest, temperature)
    return floor


@triton.jit
def _lane_maxima(logits: tl.tensor, vocab: tl.tensor) -> tl.tensor:
    """The elementwise maximum of a row's tiles, passing over NaN."""
    maxima = tl.full([TILE], float("-inf"), tl.float32)
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        tile = tl.load(logits + tokens, tokens < vocab, float("-inf"))
        maxima = tl.where(tile > maxima, tile, maxima)
    return maxima


@triton.jit
def _list_keys(
    logits: tl.tensor,
    keys: tl.tensor,
    vocab: tl.tensor,
    least: tl.tensor,
    largest: tl.tensor,
    temperature: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Lists the logits from `least` up. Returns their number, and the mass of the others."""
    size = tl.zeros([], tl.int32)
    unlisted = tl.zeros([TILE], tl.float32)
    for start in range(0, vocab, TILE):
        tokens = start + tl.arange(0, TILE)
        tile = tl.load(logits + tokens, tokens < vocab, float("-inf"))
        size = append(keys, size, to_key(tile), tile >= least)
        unlisted += tl.where(tile < least, tl.exp((tile - largest) / temperature), 0.0)
    return size, tl.sum(unlisted)


@triton.jit
def _key_of_weight(weight: tl.tensor, largest: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """The key of the least logit that has `weight` times the probability of the largest."""
    exact = largest.to(tl.float64) + temperature.to(tl.float64) * tl.log(weight.to(tl.float64))
    nearest = exact.to(tl.float32)
    return to_key(nearest).to(tl.int64) + (nearest.to(tl.float64) < exact).to(tl.int64)
