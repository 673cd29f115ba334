"""How many tokens it takes to finish a text, for `complete_guide`.

Each state has one ending: a shortest in bytes, spelt in the fewest tokens. What follows its first
token is the ending of the next state, so an ending that fits now still fits a token later.
"""

import math
import string
from typing import NamedTuple

import numpy as np

from beamwright.constraints.automata.automaton import DEAD, Automaton, State, packed

MAX_ENDING_BYTES = 4096
_MOST_CACHED_MASKS = 128

# Runs of letters and digits take fewer tokens than runs of spaces or marks.
_FILLERS = (string.digits + string.ascii_letters + string.punctuation).encode()
_BYTES_BY_PREFERENCE = np.array(list(dict.fromkeys([*_FILLERS, *range(256)])))


class _Ending(NamedTuple):
    tokens: float
    start: bytes = b""
    """The ending's first bytes, as many as one token could cover."""
    after_one_byte: State = DEAD


class Endings:
    def __init__(self, automaton: Automaton) -> None:
        self._automaton = automaton
        self._endings: dict[State, _Ending] = {}
        self._longest: dict[State, float] = {}
        self._masks: dict[tuple[State, int], np.ndarray] = {}

    def tokens_needed(self, state: State) -> float:
        path, place = [], state
        while place not in self._endings:
            distance = self._automaton.distance(place)
            if 0 < distance <= MAX_ENDING_BYTES:
                byte, target = self._first_step(place)
                path.append((place, byte, target))
                place = target
            else:
                self._endings[place] = _Ending(math.inf if distance else 0)
        for place, byte, target in reversed(path):
            self._endings[place] = self._prepend(byte, target)
        return self._endings[state].tokens

    def all_fit(self, state: State, tokens_left: int) -> bool:
        """Whether every legal token leaves room for an ending."""
        state = self._automaton.representative(state)
        if state not in self._longest:
            successors = self._automaton.successors(state)
            self._longest[state] = self._needs(successors)[1:].max(initial=-1)
        return self._longest[state] < tokens_left

    def mask(self, state: State, tokens_left: int) -> np.ndarray:
        """The legal tokens that leave room for an ending."""
        if self.all_fit(state, tokens_left):
            return self._automaton.mask(state)
        key = (self._automaton.representative(state), tokens_left)
        if key not in self._masks:
            if len(self._masks) == _MOST_CACHED_MASKS:
                del self._masks[next(iter(self._masks))]
            successors = self._automaton.successors(key[0])
            fits = self._needs(successors) < tokens_left
            fits[DEAD] = False
            self._masks[key] = packed(fits.take(successors))
        return self._masks[key]

    def _needs(self, successors: np.ndarray) -> np.ndarray:
        """The tokens needed to finish from each state, or -1 for a state that is no successor."""
        counts = np.bincount(successors)
        needs = np.full(len(counts), -1.0)
        for state in np.flatnonzero(counts).tolist():
            needs[state] = self.tokens_needed(state)
        return needs

    def _first_step(self, state: State) -> tuple[int, State]:
        targets = self._automaton.row(state).take(_BYTES_BY_PREFERENCE).tolist()
        nearest = min(dict.fromkeys(targets), key=self._automaton.distance)
        return _BYTES_BY_PREFERENCE.item(targets.index(nearest)), nearest

    def _prepend(self, byte: int, target: State) -> _Ending:
        self._automaton.expressions.check_deadline()
        rest = self._endings[target]
        start, tokens = bytes([byte]) + rest.start[: len(self._automaton.trie.levels) - 1], math.inf
        for size in range(1, len(start) + 1):
            if start[:size] in self._automaton.trie.pieces:
                tokens = min(tokens, rest.tokens + 1)
            rest = self._endings.get(rest.after_one_byte, rest)
        return _Ending(tokens, start, target)
