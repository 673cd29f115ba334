"""The host's half of beam search. It keeps and ends beams as transformers' `generate` does."""

from collections.abc import Iterable

from beamwright.decoding.beam_candidates import Candidate
from beamwright.decoding.hypothesis import Hypothesis
from beamwright.decoding.rules import DecodingRules

_STOP_WHEN_FULL, _STOP_WHEN_CERTAIN = 1, 2


class BeamSearch:
    def __init__(self, rules: DecodingRules) -> None:
        self.finished: list[Hypothesis] = []
        """Best first, and no more than the widest step's width."""
        self._rules = rules
        self._sampling = rules.sampling
        self._num_steps = 0

    @property
    def num_candidates(self) -> int:
        """Enough to fill the next step even if every beam offers every end token."""
        return max(2, 1 + len(self._rules.end_ids)) * self._width

    @property
    def _width(self) -> int:
        widths = self._sampling.beam_width_array or (self._sampling.beam_width,)
        return widths[min(self._num_steps, len(widths) - 1)]

    def score(self, beam: Hypothesis) -> float:
        return beam.cum_log_prob / max(beam.num_steps, 1) ** self._sampling.length_penalty

    def advance(self, candidates: Iterable[Candidate]) -> list[Hypothesis]:
        """Returns the beams that go on, best first; none once the search is over."""
        width = self._width
        self._num_steps += 1
        is_last_step = self._num_steps == self._rules.max_new_tokens
        live: list[Hypothesis] = []
        taken: set[tuple[Hypothesis, int]] = set()
        for rank, (parent, token, cum_log_prob, record) in enumerate(candidates):
            may_finish = rank < width
            if len(live) == width or (is_last_step and not may_finish):
                break
            # Every end token that is turned into the reasoning trigger gives the same beam.
            continuation = parent, parent.token_for(token)
            if continuation in taken or (parent.is_end(token) and not may_finish):
                continue
            taken.add(continuation)
            child = parent.fork()
            child.append(token, record)
            child.cum_log_prob = cum_log_prob
            if child.finish_reason is None:
                live.append(child)
            elif may_finish:
                self.finished.append(child)
        self._keep_best_finished()
        if not live and not self.finished:
            raise self._rules.no_legal_token_error()
        return live if live and self._can_improve(live) else []

    def best(self, live: list[Hypothesis]) -> list[Hypothesis]:
        """What the request returns as things stand."""
        ranked = sorted([*self.finished, *live], key=self.score, reverse=True)
        return ranked[: self._sampling.num_sequences]

    def _keep_best_finished(self) -> None:
        self.finished.sort(key=self.score, reverse=True)
        if self._sampling.guided_decoding_guide_type:
            # A grammar lets one answer be spelt in many ways, which would crowd out the others.
            best_by_text: dict[tuple[str, str], Hypothesis] = {}
            for beam in self.finished:
                best_by_text.setdefault(beam.transcript.whole(), beam)
            self.finished = list(best_by_text.values())
        del self.finished[self._sampling.widest_beam :]

    def _can_improve(self, live: list[Hypothesis]) -> bool:
        sampling = self._sampling
        if len(self.finished) < sampling.widest_beam:
            return True
        if sampling.early_stopping == _STOP_WHEN_FULL:
            return False
        may_grow = sampling.early_stopping == _STOP_WHEN_CERTAIN and sampling.length_penalty > 0
        length = self._rules.max_new_tokens if may_grow else self._num_steps
        best_possible = max(beam.cum_log_prob for beam in live) / length**sampling.length_penalty
        return bool(best_possible > self.score(self.finished[-1]))
