"""The masks that a step's guided sequences need, at their next token and after each draft."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beamwright.constraints.matching.matcher import GuideMatcher, fill_masks
from beamwright.scheduling.plan import Masks


class GuidedSequence(NamedTuple):
    places: range
    matcher: GuideMatcher
    drafts: Sequence[int]
    num_too_early: int


def masks_for(sequences: Sequence[GuidedSequence]) -> Masks | None:
    """Stops at a draft that the grammar forbids. Each matcher is left as it was."""
    replacements: list[int] = []
    places, bits, advanced, depth = [], [], [], 0
    try:
        while sequences:
            matchers = [each.matcher for each in sequences]
            bits.append(fill_masks(matchers, [depth >= each.num_too_early for each in sequences]))
            places += [each.places[depth] for each in sequences]
            replacements += map(_replacement, matchers)
            sequences = [each for each in sequences if _allows_draft(each, depth)]
            for each in sequences:
                each.matcher.accept(each.drafts[depth])
                advanced.append(each.matcher)
            depth += 1
    finally:
        for matcher in advanced:
            matcher.rollback(1)
    return Masks(np.array(places), np.concatenate(bits), np.array(replacements)) if bits else None


def _allows_draft(sequence: GuidedSequence, depth: int) -> bool:
    is_checked = depth + 1 < len(sequence.places)
    return is_checked and sequence.matcher.legal_prefix(sequence.drafts[depth : depth + 1]) > 0


def _replacement(matcher: GuideMatcher) -> int:
    """The token that is written in place of an end token, or -1."""
    end_id = next(iter(matcher.guide.end_ids), -1)
    return -1 if (written := matcher.redirect(end_id)) == end_id else written
