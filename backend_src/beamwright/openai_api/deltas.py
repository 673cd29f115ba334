"""Turns the core's responses to one prompt into what is new for each choice."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from beamwright.openai_api.errors import ApiError
from beamwright.openai_api.jobs import Job
from beamwright.openai_api.log_probs import ScoredToken, scored_prompt, scored_tokens
from beamwright_client import Result, Sequence

_FINISH_REASONS = {None: None, "end_id": "stop", "stop_words": "stop", "length": "length"}


@dataclass(frozen=True, kw_only=True)
class Delta:
    """A reply that is not streamed has one for each choice."""

    choice: int
    text: str = ""
    reasoning: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)
    """Only when log-probabilities are asked for."""
    finish_reason: str | None = None
    echo: str = ""
    echo_tokens: list[ScoredToken] = field(default_factory=list)
    outputs: dict[str, Any] | None = None


class PromptReader:
    """Give it each response with `read`, then call `close`."""

    def __init__(self, job: Job, prompt_index: int) -> None:
        self._job = job
        self._prompt_index = prompt_index
        self._echo_tokens: list[ScoredToken] | None = None
        self._begun: set[int] = set()
        self._beams: Result | None = None
        self._sent = _Extent()
        self.num_tokens = 0

    def read(self, result: Result) -> Iterator[Delta]:
        if any(sequence.finish_reason == "cancelled" for sequence in result.sequences):
            raise ApiError(503, "The server is shutting down, and cut this request short.")
        if self._echo_tokens is None:
            prompt = self._job.prompts[self._prompt_index]
            scored = self._job.echoes and self._job.wants_log_probs
            self._echo_tokens = scored_prompt(prompt, result) if scored else []
        if self._job.is_beam_search:
            self._beams = result
            if self._job.stream:
                yield self._settled(result)
            return
        self.num_tokens += sum(len(sequence.token_ids) for sequence in result.sequences)
        if len(result.sequences) > self._job.choices_per_prompt:
            likeliest = sorted(result.sequences, key=_mean_log_prob, reverse=True)
            for rank, sequence in enumerate(likeliest[: self._job.choices_per_prompt]):
                yield self._delta(rank, sequence, result)
        else:
            for sequence in result.sequences:
                yield self._delta(sequence.index, sequence, result)

    def close(self) -> Iterator[Delta]:
        if self._beams is None:
            return
        for rank, beam in enumerate(self._beams.sequences[: self._job.choices_per_prompt]):
            self.num_tokens += len(beam.token_ids)
            whole = self._delta(rank, beam, self._beams)
            yield _cut(whole, self._sent, _Extent.of(beam)) if rank == 0 else whole

    def _settled(self, result: Result) -> Delta:
        """What all beams share. Only the first choice is sure to exist, so only it streams."""
        beams = result.sequences
        # An answer waits for its reasoning, which clients show first.
        same_reasoning = all(beam.reasoning == beams[0].reasoning for beam in beams)
        shared = _Extent(
            text=_shared_length([beam.text for beam in beams]) if same_reasoning else 0,
            reasoning=_shared_length([beam.reasoning for beam in beams]),
            tokens=_shared_length([beam.token_ids for beam in beams]),
        )
        start, self._sent = self._sent, _Extent(*map(max, self._sent, shared))
        delta = _cut(self._delta(0, beams[0], result), start, self._sent)
        return replace(delta, finish_reason=None, outputs=None)

    def _delta(self, rank: int, sequence: Sequence, result: Result) -> Delta:
        job = self._job
        delta = Delta(
            choice=self._prompt_index * job.choices_per_prompt + rank,
            finish_reason="length",
            outputs=_outputs(sequence, result) if job.wants_outputs else None,
        )
        if job.echoes and rank not in self._begun:
            self._begun.add(rank)
            echo = job.echoes[self._prompt_index]
            delta = replace(delta, echo=echo, echo_tokens=self._echo_tokens or [])
        if job.scores_only:
            return delta
        return replace(
            delta,
            text=sequence.text,
            reasoning=sequence.reasoning,
            tokens=scored_tokens(sequence) if job.wants_log_probs else [],
            finish_reason=_FINISH_REASONS[sequence.finish_reason],
        )


class _Extent(NamedTuple):
    text: int = 0
    reasoning: int = 0
    tokens: int = 0

    @classmethod
    def of(cls, beam: Sequence) -> "_Extent":
        return cls(len(beam.text), len(beam.reasoning), len(beam.token_ids))


def _shared_length(rows: list[Any]) -> int:
    """What the first and the last in sorted order share, all of them share."""
    first, last = min(rows), max(rows)
    return next((i for i, item in enumerate(first) if item != last[i]), len(first))


def _cut(whole: Delta, start: _Extent, end: _Extent) -> Delta:
    return replace(
        whole,
        text=whole.text[start.text : end.text],
        reasoning=whole.reasoning[start.reasoning : end.reasoning],
        tokens=whole.tokens[start.tokens : end.tokens],
    )


def _mean_log_prob(sequence: Sequence) -> float:
    log_probs = sequence.log_probs
    return sum(log_probs) / len(log_probs) if log_probs else -math.inf


def _outputs(sequence: Sequence, result: Result) -> dict[str, Any]:
    """All that the core returned besides text, under the names that the Python client gives it."""
    named = {**result.tensors, **vars(result), **vars(sequence)}
    told_elsewhere = ("sequences", "tensors", "index", "text", "reasoning")
    return {k: v for k, v in named.items() if v is not None and k not in told_elsewhere}
