"""What the scheduler chose for one step, and its translation into a `StepPlan`."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.sequence import SequenceGroup, SequenceT, blocks_for
from beamwright.scheduling.step_plan import StepPlan


@dataclass(slots=True)
class Span(Generic[SequenceT]):
    """Positions `start` up to `stop` of a sequence and its drafts; logits from `logits_from`."""

    sequence: SequenceT
    start: int
    stop: int
    logits_from: int
    first_row: int = 0
    """Where those logits start in the step's; set by `build_plan`."""

    def row_of(self, position: int) -> int:
        return self.first_row + position - self.logits_from


@dataclass(slots=True)
class GroupWork(Generic[SequenceT]):
    group: SequenceGroup[SequenceT]
    spans: list[Span[SequenceT]]
    reaches_end: bool
    """Every sequence gets the logits of its last token, so the group can pick its next ones."""
    block_copies: list[tuple[int, int]] = field(default_factory=list)

    @property
    def num_tokens(self) -> int:
        return sum(span.stop - span.start for span in self.spans)


def build_plan(works: Sequence[GroupWork]) -> StepPlan:
    spans = [span for work in works for span in work.spans]
    token_ids, logit_rows, query_starts = array("i"), array("q"), [0]
    block_tables = np.zeros((len(spans), blocks_for(max(span.stop for span in spans))), np.int32)
    for table, span in zip(block_tables, spans, strict=True):
        sequence = span.sequence
        token_ids += sequence.tokens[span.start : span.stop]
        token_ids.extend(sequence.drafts[: max(span.stop - len(sequence.tokens), 0)])
        span.first_row = len(logit_rows)
        logit_rows.extend(range(len(token_ids) - (span.stop - span.logits_from), len(token_ids)))
        query_starts.append(len(token_ids))
        used = blocks_for(span.stop)
        table[:used] = sequence.blocks[:used]

    starts = np.array(query_starts, np.int32)
    context_lengths = np.array([span.stop for span in spans], np.int32)
    owners = np.repeat(np.arange(len(spans)), starts[1:] - starts[:-1])
    positions = np.arange(len(token_ids)) + (context_lengths - starts[1:])[owners]
    blocks = block_tables[owners, positions // BLOCK_SIZE].astype(np.int64)
    copies = [copy for work in works for copy in work.block_copies]
    return StepPlan(
        token_ids=np.array(token_ids, np.int64),
        positions=positions,
        slots=blocks * BLOCK_SIZE + positions % BLOCK_SIZE,
        query_starts=starts,
        context_lengths=context_lengths,
        block_tables=block_tables,
        logit_rows=np.array(logit_rows, np.int64),
        block_copies=np.array(copies, np.int64).reshape(-1, 2),
        variants=[work.group.variant for work in works for _ in work.spans],
    )
