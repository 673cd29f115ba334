"""Drafts by lookup: what followed the sequence's ending when that last occurred."""

from array import array
from collections.abc import Mapping
from itertools import cycle, islice, takewhile

from beamwright.decoding.hypothesis import Hypothesis
from beamwright.decoding.suffixes import longest_repeat

_SURE_MATCH = 6
"""A repeat this long earns as many drafts as the request allows."""


class NgramDrafter:
    def propose(self, wanted: Mapping[Hypothesis, int]) -> list[list[int]]:
        return [
            list(takewhile(each.rules.vocab_size.__gt__, look_up_drafts(each.tokens, most)))
            for each, most in wanted.items()
        ]


def look_up_drafts(tokens: array, most: int) -> list[int]:
    length, followers = longest_repeat(tokens, _SURE_MATCH)
    # Short repeats are mostly chance, and each wrong draft costs a row of the step.
    count = most if length == _SURE_MATCH else min(most, 2 * length - 3)
    if count <= 0:
        return []
    start = followers[-1]
    # Where the copy catches up with the end, the text is in a loop and goes round again.
    return list(islice(cycle(tokens[start : start + count]), count))
