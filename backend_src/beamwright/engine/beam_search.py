"""The host's half of beam search. It keeps and ends beams as transformers' `generate` does."""

from dataclasses import replace
from itertools import repeat

import numpy as np

from beamwright.engine.active_request import ActiveRequest
from beamwright.engine.hypothesis import Alternatives, Hypothesis, fault_error
from beamwright.kernels.interface import BROKEN_LOGITS, NO_LEGAL_TOKEN
from beamwright.outputs import FinishReason, SequenceOutput, SettledLengths
from beamwright.scheduling.group import LiveSequences
from beamwright.scheduling.plan import Candidates, Children, StepResult
from beamwright.text.transcript import Transcript

_STOP_WHEN_FULL, _STOP_WHEN_CERTAIN = 1, 2


def _ranked(beams: list[Hypothesis]) -> list[Hypothesis]:
    return sorted(beams, key=lambda beam: -beam.score)


class SearchRequest(ActiveRequest):
    def begin(self, transcript: Transcript) -> None:
        self.host_forks, self._blank = self.reads_text, transcript
        self._paths, self.sums = np.zeros((1, 0, 2), np.int32), np.zeros(1)
        """For each live beam and step: its token, and its rank among that step's candidates."""
        self._transcripts = [transcript] * self.reads_text
        self._records: list[tuple[Candidates, list[Alternatives]]] = []
        self._finished: list[Hypothesis] = []

    def live_sequences(self) -> LiveSequences:
        return self._paths[:, :, 0], (), self.sums

    def texts(self) -> list[tuple]:
        return [(transcript, ()) for transcript in self._transcripts]

    def cut_short(self, reason: FinishReason) -> None:
        self._finished = self._distinct(self._finished + self._live(reason))

    def advance(self, candidates: Candidates, result: StepResult, place: int) -> bool:
        """Takes a step whose first beam stood at `place`. Returns whether the search goes on."""
        sampling, (parents, picks, sums, ends) = self.settings.sampling, candidates[:4]
        if sums[0] == np.inf:
            raise fault_error(self.settings, BROKEN_LOGITS)
        if self.wants_alternatives or sampling.return_log_probs:
            places = range(place, place + len(self.sums) * self.wants_alternatives)
            self._records.append((candidates, Alternatives.at(places, result, sampling)))
        width = sampling.beam_width_at(self.progress)
        self.progress = self.metrics.num_steps = self.progress + 1
        tokens, texts = np.where(ends, -1, picks), dict[int, Transcript]()
        if self.reads_text:
            live, reasons = self._read_texts(candidates, width, tokens, texts)
        else:
            live = candidates.goes_on.nonzero()[0][:width]
            reasons = dict.fromkeys(candidates.finishes[:width].nonzero()[0].tolist(), "end_id")
        if self.progress == self.settings.max_new_tokens:
            cut: dict[int, FinishReason] = dict.fromkeys(live[live < width].tolist(), "length")
            live, reasons = live[:0], cut | reasons
        ranks = np.append(live, sorted(reasons)) if reasons else live
        paths = np.empty((len(ranks), self.progress, 2), np.int32)
        paths[:, :-1] = self._paths.take(parents[ranks], 0)
        paths[:, -1, 0], paths[:, -1, 1] = tokens[ranks], ranks
        if reasons:
            ended = zip(paths[len(live) :], sorted(reasons), strict=True)
            beams = [self._beam(way, sums[at], texts.get(at), reasons[at]) for way, at in ended]
            self._finished = self._distinct(self._finished + beams)[: self.num_rows]
        self._paths, self.sums, self.num_live = paths[: len(live)], sums[live], len(live)
        if self.reads_text:
            self._transcripts = [texts[rank] for rank in live.tolist()]
            self.fork = Children(parents[live], tokens[live], self.sums)
        if not len(live) and not self._finished:
            raise fault_error(self.settings, NO_LEGAL_TOKEN)
        return len(live) > 0 and self._can_improve()

    def _read_texts(
        self, candidates: Candidates, width: int, tokens: np.ndarray, texts: dict[int, Transcript]
    ) -> tuple[np.ndarray, dict[int, FinishReason]]:
        """The ranks that go on and those that end. Fills in each one's token and transcript."""
        live: list[int] = []
        reasons, taken = dict[int, FinishReason](), set()
        has_choices = self.settings.sampling.has_choices
        for rank in range(np.count_nonzero(candidates.sums > -np.inf)):
            parent = self._transcripts[candidates.parents[rank]]
            picked = int(candidates.tokens[rank])
            # All end tokens give the same beam when they start the trigger, or end an item.
            continuation = parent, parent.matcher.redirect(picked) if parent.matcher else picked
            if has_choices and parent.matcher and parent.matcher.ends(picked):
                continuation = parent, -1
            if len(live) == width or continuation in taken:
                continue
            taken.add(continuation)
            text = texts[rank] = parent.fork()
            tokens[rank], reason = text.write(picked, self.settings.end_ids)
            if reason is None:
                live.append(rank)
                if text.matcher and text.matcher.is_whole_without_end and text.num_too_early <= 0:
                    reason = "end_id"
            if reason and (len(taken) <= width if has_choices else rank < width):
                reasons[rank] = reason
        return np.array(live, np.int64), reasons

    def _beam(
        self, path: np.ndarray, total: float, text: Transcript | None, reason: FinishReason | None
    ) -> Hypothesis:
        """Takes one beam out of the arrays."""
        tokens, ranks = path[path[:, 0] >= 0].T.tolist()
        score = total / max(len(path), 1) ** self.settings.sampling.length_penalty
        # A copy, since an item that starts another ends while its beam goes on.
        own = text if text and not reason else (text or self._blank).fork()
        beam = Hypothesis(own, 0, tokens, float(total), float(score))
        if text is None:
            beam.transcript.extend(tokens)
            if reason == "end_id" and (choices := self.settings.choices):
                beam.choice_index = choices.index_at(choices.trie.walk(tokens))
        for (candidates, by_parent), rank in zip(self._records, ranks, strict=False):
            if candidates.log_probs is not None:
                beam.log_probs.append(float(candidates.log_probs[rank]))
            if by_parent:
                beam.alternatives.append(by_parent[candidates.parents[rank]])
        if reason:
            beam.finish(reason)
        return beam

    def _live(self, reason: FinishReason | None) -> list[Hypothesis]:
        beams = zip(self._paths, self.sums, self._transcripts or repeat(None), strict=False)
        return [self._beam(*each, reason) for each in beams]

    def _distinct(self, beams: list[Hypothesis]) -> list[Hypothesis]:
        """The best beam for each answer, best first.

        Several token sequences may spell one answer of a guide, and would crowd out the others.
        """
        sampling, best = self.settings.sampling, dict[object, Hypothesis]()
        if not sampling.guided_decoding_guide_type:
            return _ranked(beams)
        for beam in _ranked(beams):
            if not sampling.has_choices:
                best.setdefault(beam.transcript.whole(), beam)
            elif beam.choice_index < 0:
                best.setdefault(tuple(beam.tokens), beam)
            else:
                best.setdefault(beam.choice_index, beam)
        return list(best.values())

    def _can_improve(self) -> bool:
        sampling = self.settings.sampling
        if len(self._finished) < self.num_rows or sampling.early_stopping == _STOP_WHEN_FULL:
            return len(self._finished) < self.num_rows
        may_grow = sampling.early_stopping == _STOP_WHEN_CERTAIN and sampling.length_penalty > 0
        length = self.settings.max_new_tokens if may_grow else self.progress
        return bool(self.sums.max() / length**sampling.length_penalty > self._finished[-1].score)

    def _outputs(self, finished: bool) -> tuple[list[SequenceOutput], SettledLengths | None]:
        beams = self._finished if finished else _ranked(self._finished + self._live(None))
        best = enumerate(beams[: self.settings.sampling.num_sequences])
        outputs = [beam.output(self.settings, self.prompt_text, rank) for rank, beam in best]
        if finished:
            return outputs, None
        # Every later beam is one of these, or grows out of one.
        settled = SettledLengths.shared_by([(b.tokens, *b.transcript.whole()) for b in beams])
        return [replace(each, finish_reason=None) for each in outputs], settled
