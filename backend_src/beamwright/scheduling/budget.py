"""Shares one step's tokens among groups.

One rule covers prompts, chunks, cache hits, decoding and drafts: a sequence asks for the tokens
it knows minus the tokens it has computed.
"""

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.sequence import SequenceGroup, TokenSequence
from beamwright.scheduling.work import GroupWork, Span

PROMPT_LOGITS_PER_STEP = 256
"""Each is a row of the vocabulary's size, so a whole step of them would take gigabytes."""


class TokenBudget:
    def __init__(self, num_tokens: int, num_running_sequences: int) -> None:
        self.tokens = num_tokens
        # Drafts are optional, so they never take a running sequence's own token.
        self._drafts = num_tokens - num_running_sequences
        self._prompt_logits = PROMPT_LOGITS_PER_STEP

    def offer(self, group: SequenceGroup, with_drafts: bool) -> GroupWork:
        """The most of the group's work that fits; perhaps no spans. Spends nothing."""
        leader = group.sequences[0]
        shared_length = group.num_shared_blocks * BLOCK_SIZE
        if leader.num_computed < shared_length:
            return self._chunks(group, [(leader, shared_length)], self.tokens)

        room = self.tokens
        if group.prompt_logits_from is not None:
            room = min(room, group.prompt_logits_from - leader.num_computed + self._prompt_logits)
        stops = [group.required_length(sequence) for sequence in group.sequences]
        needed = sum(stops) - sum(sequence.num_computed for sequence in group.sequences)
        if needed > room:
            # The last tokens wait for each other: beams are ranked together.
            goals = [(sequence, len(sequence.tokens) - 1) for sequence in group.sequences]
            return self._chunks(group, goals, room)

        spare = max(min(room - needed, self._drafts), 0) if with_drafts else 0
        spans = []
        for sequence, required in zip(group.sequences, stops, strict=True):
            stop = min(len(sequence.tokens) + len(sequence.drafts), required + spare)
            spare -= stop - required
            spans.append(_span(group, sequence, stop, len(sequence.tokens) - 1))
        return GroupWork(group, spans, reaches_end=True)

    def spend(self, work: GroupWork) -> None:
        for span in work.spans:
            self.tokens -= span.stop - span.start
            self._drafts -= max(span.stop - len(span.sequence.tokens), 0)
            if work.group.prompt_logits_from is not None:
                self._prompt_logits -= span.stop - span.logits_from

    @staticmethod
    def _chunks(
        group: SequenceGroup, goals: list[tuple[TokenSequence, int]], room: int
    ) -> GroupWork:
        spans = []
        for sequence, goal in goals:
            stop = min(goal, sequence.num_computed + room)
            if stop > sequence.num_computed:
                spans.append(_span(group, sequence, stop, stop))
                room -= stop - sequence.num_computed
        return GroupWork(group, spans, reaches_end=False)


def _span(group: SequenceGroup, sequence: TokenSequence, stop: int, logits_from: int) -> Span:
    if group.prompt_logits_from is not None:
        logits_from = min(logits_from, group.prompt_logits_from)
    return Span(sequence, sequence.num_computed, stop, logits_from)
