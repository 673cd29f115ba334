"""`DecodingKernels` in plain torch."""

from itertools import pairwise

import torch
from torch import Tensor

from beamwright.kernels.interface import BROKEN_LOGITS, NO_LEGAL_TOKEN
from beamwright.kernels.reference.noise import gumbel_noise


def add_bias(logits: Tensor, rows: Tensor, tokens: Tensor, values: Tensor) -> None:
    where = rows.long(), tokens.long()
    logits[where] = torch.where(values == -torch.inf, values, logits[where] + values)


def apply_penalties(logits: Tensor, tokens: Tensor, spans: Tensor, penalties: Tensor) -> None:
    for row, (source, counted, length), (repetition, presence, frequency) in zip(
        logits, spans.tolist(), penalties, strict=True
    ):
        is_seen, counts = (
            tokens[source, start:length].bincount(minlength=len(row))[: len(row)]
            for start in (0, counted)
        )
        row[:] = torch.where(
            is_seen > 0, torch.where(row > 0, row / repetition, row * repetition), row
        )
        row[:] = torch.where(counts > 0, row - (presence + frequency * counts), row)


def apply_masks(logits: Tensor, rows: Tensor, masks: Tensor) -> None:
    tokens = torch.arange(logits.shape[1], device=logits.device)
    allowed = (masks[:, tokens // 32] >> tokens % 32 & 1).bool()
    logits[rows.long()] = logits[rows.long()].masked_fill(~allowed, -torch.inf)


def find_cutoffs(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    vocab_size = logits.shape[1]
    ordered = logits.sort(descending=True).values
    last_rank = torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size).long() - 1
    kept = ordered >= ordered.gather(1, last_rank[:, None])
    weights = ((ordered.double() - ordered[:, :1]) / temperature[:, None]).exp() * kept
    mass_before = weights.cumsum(1) - weights
    kept &= (mass_before < top_p[:, None] * weights.sum(1, keepdim=True)) | (top_p[:, None] >= 1)
    kept &= weights >= min_p[:, None]
    return ordered.masked_fill(~kept, torch.inf).amin(1)


def draw(logits: Tensor, temperature: Tensor, cutoffs: Tensor, keys: Tensor) -> Tensor:
    largest, tokens = logits.max(1)
    sampled = temperature > 0
    rows = logits[sampled]
    scores = (rows.double() - largest[sampled, None]) / temperature[sampled, None]
    scores += gumbel_noise(keys[sampled], logits.shape[1])
    tokens[sampled] = scores.masked_fill(rows < cutoffs[sampled, None], -torch.inf).argmax(1)
    tokens[largest == -torch.inf] = NO_LEGAL_TOKEN
    tokens[~(largest < torch.inf)] = BROKEN_LOGITS
    return tokens


def log_softmax(logits: Tensor, output: Tensor | None = None) -> Tensor:
    return logits.log_softmax(1) if output is None else output.copy_(logits.log_softmax(1))


def top_candidates(
    scores: Tensor, row_offsets: Tensor, group_starts: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    sums = scores + row_offsets[:, None]
    sums = sums.masked_fill(sums.isnan(), -torch.inf)
    best = scores.new_full((len(group_starts) - 1, count), -torch.inf)
    indices = torch.full_like(best, -1, dtype=torch.int64)
    for group, (start, stop) in enumerate(pairwise(group_starts.tolist())):
        values, order = sums[start:stop].flatten().sort(descending=True, stable=True)
        found = int((values[:count] > -torch.inf).sum())
        best[group, :found], indices[group, :found] = values[:found], order[:found]
    return best, indices
