"""Steps that serve no request: for the checks at start-up, and for warming up."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from beamwright.models.step_inputs import StepInputs
from beamwright.models.support import EncoderLimits
from beamwright.scheduling.block_pool import blocks_for
from beamwright.scheduling.plan import Source
from beamwright.worker.sources import encoder_step
from beamwright.worker.spans import Span, step_of

TRIAL_SOURCE = Source(np.arange(5, 16), 11)


def trial_step(spans: Sequence[Span], device: torch.device) -> StepInputs:
    """A paged decoder's cross-attention reads its own blocks, and so needs no encoder to run."""
    step = step_of(spans, device)
    step.cross_attention = replace(step.attention[0], is_causal=False)
    step.sources = [TRIAL_SOURCE] * len(spans)
    return step


def blank_step(counts: Sequence[int], num_tables: int, device: torch.device) -> StepInputs:
    """Prompts of these lengths, which read block 0 and write nothing."""
    blocks = np.zeros((num_tables, blocks_for(max(counts))), np.int64)
    return trial_step([Span(np.zeros(count), 0, blocks, writes=False) for count in counts], device)


def blank_sources(
    encoder: EncoderLimits, lengths: Sequence[int], device: torch.device
) -> StepInputs:
    """A trial step for an encoder. It writes only block 0."""
    shapes = ((2 * length, encoder.num_mels) if encoder.num_mels else length for length in lengths)
    sources = list(map(Source, map(np.zeros, shapes), lengths))
    return encoder_step(sources, [np.zeros(blocks_for(each), int) for each in lengths], device)
