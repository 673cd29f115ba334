"""Turns the core's responses to one prompt into what is new for each choice."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from beamwright.http_api.errors import ApiError
from beamwright.http_api.generation.plan import RequestPlan
from beamwright.http_api.generation.scores import (
    ScoredToken,
    limit_alternatives,
    scored_prompt,
    scored_tokens,
)
from beamwright.http_api.generation.usage import Usage, count_reasoning
from beamwright_client import Result, Sequence

_FINISH_REASONS = {None: None, "end_id": "stop", "stop_words": "stop", "length": "length"}


@dataclass(frozen=True, kw_only=True)
class Delta:
    """A reply that is not streamed has one for each choice."""

    choice: int
    text: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    tokens: list[ScoredToken] = field(default_factory=list)
    """Only when log-probabilities are asked for."""
    finish_reason: str | None = None
    stop_reason: str | None = None
    item: dict[str, Any] = field(default_factory=dict)
    """Which of a guide's items it is, once it has ended."""
    echo: str = ""
    prompt: list[int] | None = None
    """This and `prompt_tokens` are set only in a choice's first delta."""
    prompt_tokens: list[ScoredToken] = field(default_factory=list)
    outputs: dict[str, Any] | None = None


class PromptReader:
    def __init__(self, plan: RequestPlan, prompt_index: int) -> None:
        self._plan = plan
        self._prompt_index = prompt_index
        self._prompt: list[int] | None = None
        self._prompt_tokens: list[ScoredToken] = []
        self._begun: set[int] = set()
        self._sent = _Extent()
        self._written: defaultdict[int, list[int]] = defaultdict(list)
        self.usage = Usage()

    def read(self, result: Result) -> Iterator[Delta]:
        if any(sequence.finish_reason == "cancelled" for sequence in result.sequences):
            raise ApiError.cut_short()
        if self._prompt is None:
            self._prompt = self._plan.prompts[self._prompt_index][-result.num_input_tokens :]
            if self._plan.fields.get("return_prompt_log_probs"):
                self._prompt_tokens = scored_prompt(self._prompt, result)
            self.usage.prompt = result.num_input_tokens
            if (cached := result.tensors.get("num_cached_tokens")) is not None:
                self.usage.cached = cached.item()
        if self._plan.is_beam_search:
            yield from self._beams(result) if result.finish_reason else [self._settled(result)]
            return
        for sequence in result.sequences:
            self._count(sequence)
        if len(result.sequences) > self._plan.choices_per_prompt:
            likeliest = sorted(result.sequences, key=_mean_log_prob, reverse=True)
            for rank, sequence in enumerate(likeliest[: self._plan.choices_per_prompt]):
                yield self._delta(rank, sequence, result)
        else:
            for sequence in result.sequences:
                yield self._delta(sequence.index, sequence, result)

    def _count(self, sequence: Sequence) -> None:
        if self._plan.scores_only:
            return
        self.usage.generated += len(sequence.token_ids)
        self._written[sequence.index] += sequence.token_ids
        if sequence.finish_reason:
            self.usage.reasoning += count_reasoning(self._written.pop(sequence.index), self._plan)

    def _beams(self, result: Result) -> Iterator[Delta]:
        for rank, beam in enumerate(result.sequences):
            self._count(beam)
            whole = self._delta(rank, beam, result)
            yield _cut(whole, self._sent, _Extent.of(beam)) if rank == 0 else whole

    def _settled(self, result: Result) -> Delta:
        """What every beam shares. Only the first choice is sure to exist, so only it streams."""
        best = result.sequences[0]
        shared = _Extent(*result.tensors["settled_lengths"][0].tolist())
        if shared.reasoning < len(best.reasoning):
            # An answer waits for its reasoning, which clients show first.
            shared = shared._replace(text=self._sent.text)
        start, self._sent = self._sent, shared
        return replace(_cut(self._delta(0, best, result), start, shared), outputs=None)

    def _delta(self, rank: int, sequence: Sequence, result: Result) -> Delta:
        plan = self._plan
        delta = Delta(
            choice=self._prompt_index * plan.choices_per_prompt + rank,
            finish_reason="length",
            outputs=_outputs(sequence, result) if plan.wants_outputs else None,
        )
        if rank not in self._begun:
            self._begun.add(rank)
            echo = plan.echoes[self._prompt_index] if plan.echoes else ""
            delta = replace(
                delta, echo=echo, prompt=self._prompt, prompt_tokens=self._prompt_tokens
            )
        if plan.scores_only:
            return delta
        count = plan.num_log_probs
        return replace(
            delta,
            text=sequence.text,
            reasoning=sequence.reasoning,
            token_ids=sequence.token_ids,
            tokens=[] if count is None else limit_alternatives(scored_tokens(sequence), count),
            stop_reason=sequence.stop_reason,
            item=_item(sequence, result),
            finish_reason=_FINISH_REASONS[sequence.finish_reason],
        )


class _Extent(NamedTuple):
    """How far into a beam, in the order of the core's `settled_lengths`."""

    tokens: int = 0
    reasoning: int = 0
    text: int = 0

    @classmethod
    def of(cls, beam: Sequence) -> "_Extent":
        return cls(len(beam.token_ids), len(beam.reasoning), len(beam.text))


def _cut(whole: Delta, start: _Extent, end: _Extent) -> Delta:
    return replace(
        whole,
        text=whole.text[start.text : end.text],
        reasoning=whole.reasoning[start.reasoning : end.reasoning],
        token_ids=whole.token_ids[start.tokens : end.tokens],
        tokens=whole.tokens[start.tokens : end.tokens],
    )


def _mean_log_prob(sequence: Sequence) -> float:
    log_probs = sequence.log_probs
    return sum(log_probs) / len(log_probs) if log_probs else -math.inf


def _item(sequence: Sequence, result: Result) -> dict[str, Any]:
    item = {"choice_index": sequence.choice_index, "catalog_version": result.catalog_version}
    return {k: v for k, v in item.items() if v is not None and sequence.finish_reason}


def _outputs(sequence: Sequence, result: Result) -> dict[str, Any]:
    """All that the core returned besides text, under the names that the Python client gives it."""
    named = {**result.tensors, **vars(result), **vars(sequence)}
    told_elsewhere = ("sequences", "tensors", "index", "text", "reasoning")
    return {k: v for k, v in named.items() if v is not None and k not in told_elsewhere}
