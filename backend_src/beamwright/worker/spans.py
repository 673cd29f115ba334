"""A step's inputs from arrays on the host, for tokens that are not in the row table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from beamwright.engine_config import BLOCK_SIZE
from beamwright.kernels.interface import AttentionBatch, StateBatch
from beamwright.kernels.transfers import upload
from beamwright.models.step_inputs import StepInputs


class Span(NamedTuple):
    """A sequence's new tokens."""

    token_ids: np.ndarray
    start: int
    blocks: np.ndarray
    """`[tables, width]`."""
    state_slot: int = 0
    writes: bool = True


def step_of(spans: Sequence[Span], device: torch.device) -> StepInputs:
    """A step over these spans that asks for every token's logits."""
    counts, starts = np.array([(len(span.token_ids), span.start) for span in spans]).T
    state_slots, writes = np.array([span[3:] for span in spans]).T
    edges, owners = np.append(0, counts.cumsum()), np.arange(len(spans)).repeat(counts)
    positions = np.arange(edges[-1]) + (starts - edges[:-1])[owners]
    tables = np.stack([span.blocks for span in spans], 1)
    slots = tables[:, owners, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    last_writes = np.full(edges[-1], -1)
    last_writes[edges[1:] - 1] = np.where(writes, state_slots, -1)
    query_starts, lengths = (upload(each, np.int32, device) for each in (edges, starts + counts))
    bounds = int(counts.max()), int((starts + counts).max())
    by_state = owners, np.where(starts, state_slots, -1), last_writes
    return StepInputs(
        token_ids=upload(np.concatenate([span.token_ids for span in spans]), np.int64, device),
        positions=upload(positions, np.int64, device),
        logit_rows=None,
        slots=upload(np.where(writes[owners], slots, -1), np.int64, device).unbind(),
        attention=[
            AttentionBatch(query_starts, lengths, table, *bounds)
            for table in upload(tables, np.int32, device)
        ],
        states=StateBatch(query_starts, *(upload(each, np.int64, device) for each in by_state)),
    )
