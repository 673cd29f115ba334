"""The inputs of an encoder, and the decoder's way to what it wrote."""

from collections.abc import Sequence

import numpy as np
import torch

from beamwright.kernels.interface import AttentionBatch
from beamwright.kernels.transfers import upload
from beamwright.models.step_inputs import StepInputs
from beamwright.scheduling.plan import Source
from beamwright.worker.spans import Span, step_of

MOST_READERS = 16
"""Rows that read a source as one sequence. A CUDA graph's tile for decoding holds as many."""


def encoder_step(
    sources: Sequence[Source], blocks: Sequence[np.ndarray], device: torch.device
) -> StepInputs:
    spans = [
        Span(source.inputs if source.inputs.ndim == 1 else np.zeros(source.length), 0, table[None])
        for source, table in zip(sources, _padded(blocks), strict=True)
    ]
    step = step_of(spans, device)
    step.attention[0].is_causal, step.sources = False, sources
    return step


def cross_attention_batch(
    sources: Sequence[Source],
    blocks: Sequence[np.ndarray],
    starts: np.ndarray,
    device: torch.device,
) -> AttentionBatch:
    """Each entry of a step has a source, its blocks and a first token. One more start ends it."""
    firsts = [0]
    for entry, source in enumerate(sources):
        if source is not sources[firsts[-1]] or entry - firsts[-1] == MOST_READERS:
            firsts.append(entry)
    edges, lengths = starts[[*firsts, len(sources)]], [sources[each].length for each in firsts]
    arrays = edges, lengths, _padded([blocks[each] for each in firsts])
    query_starts, context_lengths, tables = (upload(each, np.int32, device) for each in arrays)
    bounds = int(np.diff(edges).max()), max(lengths)
    return AttentionBatch(query_starts, context_lengths, tables, *bounds, is_causal=False)


def _padded(blocks: Sequence[np.ndarray]) -> np.ndarray:
    tables = np.zeros((len(blocks), max(map(len, blocks))), np.int32)
    for table, own in zip(tables, blocks, strict=True):
        table[: len(own)] = own
    return tables
