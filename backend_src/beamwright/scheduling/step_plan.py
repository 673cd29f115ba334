"""One forward pass, described as flat arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """The new tokens of several sequences, packed into one row.

    Sequence `s` owns tokens `query_starts[s]` up to `query_starts[s + 1]`. They are the last of
    its `context_lengths[s]` tokens; the earlier ones are in the cache already.
    """

    token_ids: np.ndarray
    """int64 `[tokens]`. An id at or above the vocabulary size is a row of a prompt table."""
    positions: np.ndarray
    """int64 `[tokens]`."""
    slots: np.ndarray
    """int64 `[tokens]`: where each key and value goes, as block * BLOCK_SIZE + offset."""
    query_starts: np.ndarray
    """int32 `[sequences + 1]`."""
    context_lengths: np.ndarray
    """int32 `[sequences]`."""
    block_tables: np.ndarray
    """int32 `[sequences, blocks of the longest]`, padded with 0."""
    logit_rows: np.ndarray
    """int64, ascending and perhaps empty: the tokens whose logits are wanted."""
    block_copies: np.ndarray
    """int64 `[copies, 2]`: source and destination blocks, copied before anything is written.

    No block is both a source and a destination.
    """
    variants: list[Any]
    """Per sequence, the model's `Variant` (adapter, prompt table), or `None` for neither."""
