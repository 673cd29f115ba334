"""Where a sequence stands in its guide. Each state names the one before, for rolling back."""

from typing import NamedTuple

from beamwright.constraints.choices.trie import ROOT
from beamwright.text.trigger import Spelling


class Reasoning(NamedTuple):
    free_tokens: int
    """How many more tokens the model may choose. At 0, the trigger is forced."""
    held: Spelling = Spelling()


class Opening(NamedTuple):
    """A reply's start, while it may still become the opener. The grammar reads it meanwhile."""

    seen: bytes = b""
    held: bytes = b""
    """The text kept back, in case it turns out to be the answer's start."""
    may_be_answer: bool = True


class MatcherState(NamedTuple):
    previous: "MatcherState | None"
    reasoning: Reasoning | None
    tokens_left: int
    was_steered: bool = False
    parsed: bytes = b""
    """What the latest token gave the parser."""
    opening: Opening | None = None
    node: int = ROOT
    """Where the answer stands in a trie of choices."""
