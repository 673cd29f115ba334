"""What the engine asks of a source of drafts."""

from collections.abc import Mapping
from typing import Protocol

from beamwright.decoding.hypothesis import Hypothesis


class Drafter(Protocol):
    def propose(self, wanted: Mapping[Hypothesis, int]) -> list[list[int]]:
        """For each hypothesis, up to that many guesses at its next tokens.

        Called before every step; whatever was kept for a hypothesis not named can be dropped.
        """


def attach_drafts(drafter: Drafter, wanted: Mapping[Hypothesis, int]) -> None:
    for hypothesis, drafts in zip(wanted, drafter.propose(wanted), strict=True):
        # A draft that the grammar forbids is sure to be rejected, so it is not worth computing.
        matcher = hypothesis.transcript.matcher
        hypothesis.drafts = drafts[: matcher.legal_prefix(drafts)] if matcher else drafts
