"""Turns a request's hypotheses into its outputs, whole or piece by piece."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from beamwright.decoding.beam_search import BeamSearch
from beamwright.decoding.hypothesis import Hypothesis
from beamwright.engine.admission import AdmittedRequest
from beamwright.outputs import SequenceOutput, SettledLengths


class Reporter:
    def __init__(self, request: AdmittedRequest) -> None:
        self._request = request
        self._sampling = request.rules.sampling
        self._num_reported: dict[int, int] = {}
        self._ended: set[int] = set()

    def news(self, hypotheses: Sequence[Hypothesis]) -> list[SequenceOutput]:
        """What each independent sequence has gained since it was last reported."""
        outputs = []
        for hypothesis in hypotheses:
            index, reason = hypothesis.index, hypothesis.finish_reason
            start = self._num_reported.get(index, 0)
            if index in self._ended or (reason is None and start == hypothesis.num_generated):
                continue
            self._num_reported[index] = hypothesis.num_generated
            if reason is not None:
                self._ended.add(index)
            outputs.append(self._output(hypothesis, index, start, hypothesis.transcript.take()))
        return outputs

    def beams(
        self, search: BeamSearch, live: list[Hypothesis], finished: bool
    ) -> list[SequenceOutput]:
        return [
            self._output(beam, rank, 0, beam.transcript.whole(), search.score(beam), finished)
            for rank, beam in enumerate(search.best(live))
        ]

    def settled(self, beams: Sequence[Hypothesis]) -> SettledLengths:
        """Every later beam is one of these or grows out of one."""
        reasonings, texts = zip(*(beam.transcript.whole() for beam in beams), strict=True)
        generated = [beam.tokens[len(self._request.prompt) :] for beam in beams]
        return SettledLengths(*map(_shared_length, (generated, reasonings, texts)))

    def _output(
        self,
        hypothesis: Hypothesis,
        index: int,
        start: int,
        texts: tuple[str, str],
        beam_score: float | None = None,
        shows_reason: bool = True,
    ) -> SequenceOutput:
        sampling, prompt_text = self._sampling, self._request.prompt_text
        first_token = len(self._request.prompt) + start if prompt_text is None else 0
        records = hypothesis.records[start:]
        scored, with_top = sampling.return_log_probs, sampling.num_top_log_probs
        return SequenceOutput(
            index=index,
            token_ids=hypothesis.tokens[first_token:].tolist(),
            num_generated=hypothesis.num_generated - start,
            text=(prompt_text or "") + texts[1],
            reasoning=texts[0],
            finish_reason=hypothesis.finish_reason if shows_reason else None,
            log_probs=[record.log_prob for record in records] if scored else None,
            cum_log_prob=hypothesis.cum_log_prob if scored else None,
            beam_score=beam_score if scored else None,
            top_log_prob_ids=[record.top_ids for record in records] if with_top else None,
            top_log_probs=[record.top_log_probs for record in records] if with_top else None,
            generation_logits=[record.logits for record in records if record.logits is not None]
            if sampling.return_generation_logits
            else None,
        )


def _shared_length(rows: Sequence[Any]) -> int:
    """The length of the rows' common start, which is that of the first and last in order."""
    first, last = min(rows), max(rows)
    return bisect_left(range(len(first)), True, key=lambda end: first[: end + 1] != last[: end + 1])
