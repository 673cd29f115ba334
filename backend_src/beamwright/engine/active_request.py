"""One accepted request, from its admission to its one final answer."""

import copy
import logging
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from beamwright.constraints.matching.draft_masks import GuidedSequence
from beamwright.constraints.matching.guide import Guide
from beamwright.errors import BeamwrightError
from beamwright.outputs import FinishReason, PromptOutput, RequestOutput, SettledLengths
from beamwright.request import Request
from beamwright.scheduling.group import Group
from beamwright.scheduling.ledger import RowLedger
from beamwright.text.transcript import Transcript

Deliver = Callable[[RequestOutput | BeamwrightError], None]

MAX_REPEATED_BYTES_PER_STEP = 16 * 1024
"""Streamed beams and log-probabilities repeat all that came before, and Triton keeps whatever a
client does not read. Spacing such responses out keeps a stream's bytes linear in its tokens."""

logger = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class ActiveRequest(Group):
    """Made on the caller's thread; from then on only the engine's thread touches it."""

    request: Request
    deliver: Deliver
    prompt_text: str | None
    """`None` when the output leaves the prompt out."""
    conditioning: object
    """Held so that its adapter's id stays valid."""
    export: Callable[[Sequence[np.ndarray]], bytes] | None
    ledger: RowLedger = field(init=False)
    guide: Future[Guide] | None = None
    is_open: bool = True
    progress: int = 0
    """Counts what a stream has to tell: tokens and endings, or a search's steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        asked = self.settings.sampling
        has_masks = asked.is_guided and not asked.searches_trie
        self.reads_text = bool(has_masks or asked.stop_words or asked.stop_words_list)
        self.wants_alternatives = bool(asked.num_top_log_probs or asked.return_generation_logits)
        self.prompt_parts: list[Mapping[str, np.ndarray]] = []
        self._quiet_until = 0

    @abstractmethod
    def begin(self, transcript: Transcript) -> None:
        """Makes the first sequences, once the guide is compiled."""

    @abstractmethod
    def texts(self) -> list[tuple[Transcript, Sequence[int]]]:
        """Each live sequence's transcript and drafts."""

    @abstractmethod
    def cut_short(self, reason: FinishReason) -> None: ...

    @abstractmethod
    def _outputs(self, finished: bool) -> tuple[list, SettledLengths | None]: ...

    def guided(self, places: Mapping[int, range]) -> Iterator[GuidedSequence]:
        """Its sequences that pick a token in a step, given the places of each row."""
        for row, (text, drafts) in zip(self.rows.tolist(), self.texts(), strict=False):
            if row in places and text.matcher:
                yield GuidedSequence(places[row], text.matcher, drafts, text.num_too_early)

    def report_progress(self) -> None:
        self.collect()
        if self.progress > self._quiet_until:
            self.report(finished=False)

    def report(self, finished: bool, context_phase_params: bytes | None = None) -> None:
        asked, (sequences, settled) = self.settings.sampling, self._outputs(finished)
        if len(self.rows):
            self.ledger.settle_metrics(self.rows)
        others = 2 * asked.num_top_log_probs
        others += self.settings.vocab_size * asked.return_generation_logits
        token_bytes = 4 * (asked.return_log_probs + self.is_search * (1 + others))
        repeated = token_bytes * self.metrics.num_steps * len(sequences)
        self._quiet_until = self.progress + max(repeated // MAX_REPEATED_BYTES_PER_STEP - 1, 0)
        parts, self.prompt_parts = self.prompt_parts, []
        output = RequestOutput(
            sequences=sequences,
            finished=finished,
            is_beam_search=asked.is_beam_search,
            num_input_tokens=self.num_input_tokens,
            metrics=copy.copy(self.metrics),
            prompt=PromptOutput.joined(parts) if self.scored_until == self.prompt_length else None,
            settled=settled,
            context_phase_params=context_phase_params,
            catalog_version=self.settings.choices.version if self.settings.choices else None,
        )
        self.send(output)

    def send(self, item: RequestOutput | BeamwrightError) -> None:
        if self.is_open:
            self.is_open = isinstance(item, RequestOutput) and not item.finished
            try:
                self.deliver(item)
            except Exception:
                logger.exception("A request's output callback failed.")
