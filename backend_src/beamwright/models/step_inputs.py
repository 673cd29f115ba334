"""One forward pass as device tensors: all that a network reads, so that it needs no host sync."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from beamwright.kernels.interface import AttentionBatch, StateBatch
from beamwright.scheduling.plan import Source

Given = Sequence[tuple[Tensor, Tensor]]


@dataclass(slots=True)
class StepInputs:
    """The new tokens of several sequences, packed into one row as `attention` describes."""

    token_ids: Tensor
    """int64 `[tokens]`. An id may lie past the vocabulary only if its embedding is given."""
    positions: Tensor
    """int64 `[tokens]`."""
    logit_rows: Tensor | None
    """int64, perhaps empty: the tokens whose logits are wanted. None is every token, in order."""
    slots: Sequence[Tensor]
    """By block table, int64 `[tokens]`: each key's block * BLOCK_SIZE + offset, or -1."""
    attention: Sequence[AttentionBatch]
    """One for each block table."""
    states: StateBatch | None = None
    has_long_rope: Tensor | None = None
    """bool `[tokens]`, for a LongRoPE model."""
    given_embeddings: Given = ()
    """From prompt tables: int64 indices of tokens, and the embeddings that replace theirs."""
    adapter_ids: Tensor | None = None
    """int32 `[tokens]`: each token's `Adapter.id`, or 0. None if no token has an adapter."""
    cross_attention: AttentionBatch | None = None
    """Only with an encoder.

    Neighbouring rows with one source form one sequence, so that the source is read once.
    """
    sources: Sequence[Source] = ()
    """Only with an encoder: the source of each sequence."""
    scored_tokens: np.ndarray | None = None
    """If given, the other tokens' logits may hold anything."""

    def ids_within(self, vocab_size: int) -> Tensor:
        return (
            self.token_ids * (self.token_ids < vocab_size)
            if self.given_embeddings
            else self.token_ids
        )


def put_given(embeddings: Tensor, given: Given) -> Tensor:
    for tokens, rows in given:
        embeddings[..., tokens, :] = rows.to(embeddings.dtype)
    return embeddings
