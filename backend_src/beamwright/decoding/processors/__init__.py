"""The controls that edit scores: logits, or log-probabilities for beams."""

from beamwright.decoding.batch import Places
from beamwright.decoding.processors.bad_words import BadWords
from beamwright.decoding.processors.base import Processor
from beamwright.decoding.processors.bias import Bias
from beamwright.decoding.processors.grammar import Grammar
from beamwright.decoding.processors.min_tokens import MinTokens
from beamwright.decoding.processors.no_repeat import NoRepeat
from beamwright.decoding.processors.penalties import Penalties
from beamwright.decoding.processors.position_rules import PositionRules
from beamwright.decoding.processors.timestamps import Timestamps
from beamwright.decoding.processors.user import UserProcessors

PROCESSORS: tuple[type[Processor], ...]
PROCESSORS = (
    *(Bias, Penalties, UserProcessors, BadWords, NoRepeat, MinTokens),
    *(PositionRules, Timestamps, Grammar),
)
"""In the order in which they act."""


def processors_for(places: Places) -> list[Processor]:
    """The processors that at least one place uses."""
    found = []
    by_kind = zip(*(each.controls for each in places.settings), strict=True)
    for kind, prepared in zip(PROCESSORS, by_kind, strict=True):
        if users := [place for place, each in enumerate(prepared) if each is not None]:
            found.append(kind(places, users, [prepared[place] for place in users]))
    return found
