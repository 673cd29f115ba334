"""A compiled guide, and the two parsers that can follow a text through it."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from beamwright.constraints.automata.automaton import DEAD, Automaton, State
from beamwright.constraints.automata.endings import Endings

if TYPE_CHECKING:
    from xgrammar import CompiledGrammar, GrammarMatcher


@dataclass(eq=False)
class Grammar:
    """A guide as xgrammar's EBNF and as an automaton. A form that cannot express it is None."""

    ebnf: str | None
    automaton: Automaton | None
    endings: Endings | None = None
    shortest_answer: float = math.inf
    """The tokens in the shortest answer. Only JSON guides have this and `endings`."""
    compiled: "CompiledGrammar | None" = None
    is_slow_in_xgrammar: bool = False

    @property
    def memory_size_bytes(self) -> int:
        size = self.compiled.memory_size_bytes + len(self.ebnf or "") if self.compiled else 0
        return size + (self.automaton.size_bytes if self.automaton else 0)


class XgrammarParser:
    def __init__(self, matcher: "GrammarMatcher") -> None:
        self._matcher = matcher

    @classmethod
    def start(cls, compiled: "CompiledGrammar") -> "XgrammarParser":
        from xgrammar import GrammarMatcher

        return cls(GrammarMatcher(compiled))

    def accept(self, text: bytes, token: int | None, tokens_left: int) -> bool:
        if token is None:
            return self._matcher.accept_string(text)
        return self._matcher.accept_token(token)

    def is_completed(self) -> bool:
        return self._matcher.is_completed()

    def is_steering(self, tokens_left: int) -> bool:
        return False

    def fill_mask(self, mask: np.ndarray) -> None:
        self._matcher.fill_next_token_bitmask(mask)

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def fork(self) -> "XgrammarParser":
        return XgrammarParser(self._matcher.fork())


_History = tuple[State, "_History"] | None


class AutomatonParser:
    """With `endings`, it allows only what can be finished within `tokens_left` more tokens."""

    def __init__(self, automaton: Automaton, endings: Endings | None) -> None:
        self._automaton = automaton
        self._endings = endings
        self._state = automaton.start
        self._history: _History = None

    def accept(self, text: bytes, token: int | None, tokens_left: int) -> bool:
        """`token` is None if the text is not a whole one. `tokens_left` is counted after it."""
        state = self._automaton.read(self._state, text)
        if state == DEAD:
            return False
        if self._endings and self._endings.tokens_needed(state) > tokens_left:
            return False
        self._state, self._history = state, (self._state, self._history)
        return True

    def is_completed(self) -> bool:
        return not self._automaton.distance(self._state)

    def is_steering(self, tokens_left: int) -> bool:
        """Whether the lack of tokens rules out one that the grammar allows."""
        endings = self._endings
        return endings is not None and not endings.all_fit(self._state, tokens_left)

    def fill_mask(self, mask: np.ndarray, tokens_left: int) -> None:
        if self._endings:
            mask[:] = self._endings.mask(self._state, tokens_left)
        else:
            mask[:] = self._automaton.mask(self._state)

    def rollback(self, count: int) -> None:
        while count and self._history:
            (self._state, self._history), count = self._history, count - 1

    def fork(self) -> "AutomatonParser":
        twin = AutomatonParser(self._automaton, self._endings)
        twin._state, twin._history = self._state, self._history
        return twin
