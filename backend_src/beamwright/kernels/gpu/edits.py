"""In-place edits of logits: bias and bans, penalties, grammar masks."""

import triton
import triton.language as tl
from torch import Tensor

from beamwright.kernels.gpu.launch import dense, kernel, launch, program_index

TILE = tl.constexpr(1024)


def add_bias(logits: Tensor, rows: Tensor, tokens: Tensor, values: Tensor) -> None:
    grid = (triton.cdiv(len(rows), TILE.value),)
    launch(_add_bias, grid, logits, *dense(rows, tokens, values), len(rows), logits.shape[1])


def apply_penalties(
    logits: Tensor, starts: Tensor, tokens: Tensor, counts: Tensor, penalties: Tensor
) -> None:
    rows, vocab = logits.shape
    seen = dense(starts, tokens, counts, penalties)
    # A fused multiply-add would round differently from transformers.
    launch(_apply_penalties, (rows,), logits, *seen, vocab, enable_fp_fusion=False)


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    vocab = logits.shape[1]
    grid = (len(rows), triton.cdiv(vocab, TILE.value))
    launch(_apply_masks, grid, logits, *dense(rows, masks), vocab)


@kernel()
def _add_bias(
    logits: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
) -> None:
    entries = program_index(0) * TILE + tl.arange(0, TILE)
    real = entries < count
    row = tl.load(rows + entries, real, 0).to(tl.int64)
    targets = logits + row * vocab + tl.load(tokens + entries, real, 0)
    value = tl.load(values + entries, real, 0.0)
    # A ban is a store and a bias is atomic, so the ban wins in whichever order they land.
    tl.store(targets, value, real & (value == float("-inf")))
    tl.atomic_add(targets, value, real & (value != float("-inf")), sem="relaxed")


@kernel()
def _apply_penalties(
    logits: tl.tensor,
    starts: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    penalties: tl.tensor,
    vocab: tl.tensor,
) -> None:
    row = program_index(0)
    repetition = tl.load(penalties + 3 * row)
    presence = tl.load(penalties + 3 * row + 1)
    frequency = tl.load(penalties + 3 * row + 2)
    stop = tl.load(starts + row + 1)
    for start in range(tl.load(starts + row), stop, TILE):
        entries = start + tl.arange(0, TILE)
        real = entries < stop
        targets = logits + row * vocab + tl.load(tokens + entries, real, 0)
        count = tl.load(counts + entries, real, 0)
        logit = tl.load(targets, real, 0.0)
        logit = tl.where(logit > 0, tl.div_rn(logit, repetition), logit * repetition)
        logit = tl.where(count > 0, logit - (presence + frequency * count), logit)
        tl.store(targets, logit, real)


@kernel()
def _apply_masks(logits: tl.tensor, rows: tl.tensor, masks: tl.tensor, vocab: tl.tensor) -> None:
    entry = program_index(0)
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    words = tl.load(masks + entry * tl.cdiv(vocab, 32) + tokens // 32, tokens < vocab, 0)
    banned = (tokens < vocab) & ((words >> tokens % 32) & 1 == 0)
    row = tl.load(rows + entry).to(tl.int64)
    tl.store(logits + row * vocab + tokens, float("-inf"), banned)
