"""Counts of tokens."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate

from beamwright.http_api.generation.plan import RequestPlan


@dataclass
class Usage:
    prompt: int = 0
    cached: int = 0
    """The prompt tokens that came from the prefix cache."""
    generated: int = 0
    reasoning: int = 0
    """The generated tokens that are reasoning, its markers included."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(vars(self).values(), vars(other).values(), strict=True)))


def count_reasoning(token_ids: list[int], plan: RequestPlan) -> int:
    """The tokens of one whole sequence that come before its answer."""
    text, token = map(plan.fields.get, ("guidance_start_text", "guidance_start_token_id"))
    if text is None and token is None:
        return 0
    pieces = list(map(plan.tokenizer.token_bytes, token_ids))
    written, opener = b"".join(pieces), plan.fields.get("reasoning_start_text") or ""
    if not written.lstrip().startswith(opener.lstrip().encode()):
        return 0
    if text is None:
        return token_ids.index(token) + 1 if token in token_ids else len(token_ids)
    if (start := written.find(text.encode())) < 0:
        return len(token_ids)
    return bisect_left(list(accumulate(map(len, pieces))), start + len(text.encode())) + 1
