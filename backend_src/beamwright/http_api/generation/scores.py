"""Tokens with their log-probabilities, from the core's results."""

import math
from collections.abc import Iterable
from itertools import repeat
from typing import Any, NamedTuple

from beamwright_client import Result, Sequence

LEAST_LOG_PROB = -9999.0
"""What OpenAI sends in place of minus infinity, which JSON lacks."""


class ScoredToken(NamedTuple):
    id: int
    log_prob: float | None
    """None for a prompt's first token, which nothing predicts."""
    alternatives: list[tuple[int, float]]


def scored_tokens(sequence: Sequence) -> list[ScoredToken]:
    return _scored(
        sequence.token_ids, sequence.log_probs, sequence.top_log_prob_ids, sequence.top_log_probs
    )


def scored_prompt(prompt: list[int], result: Result) -> list[ScoredToken]:
    rest = _scored(
        prompt[1:],
        result.prompt_log_probs,
        result.prompt_top_log_prob_ids,
        result.prompt_top_log_probs,
    )
    return [ScoredToken(prompt[0], None, []), *rest]


def _scored(ids: Iterable[int], log_probs: Any, top_ids: Any, top_values: Any) -> list[ScoredToken]:
    if log_probs is None:
        return []
    tops = repeat(((), ())) if top_ids is None else zip(top_ids, top_values, strict=True)
    return [
        ScoredToken(
            int(token),
            _finite(log_prob),
            [(int(other), _finite(value)) for other, value in zip(*top, strict=True)],
        )
        for token, log_prob, top in zip(ids, log_probs, tops, strict=False)
    ]


def _finite(log_prob: float) -> float:
    return float(log_prob) if math.isfinite(log_prob) else LEAST_LOG_PROB


def limit_alternatives(tokens: list[ScoredToken], count: int) -> list[ScoredToken]:
    """The core has one number of alternatives, for the prompt and the output."""
    return [token._replace(alternatives=token.alternatives[:count]) for token in tokens]
