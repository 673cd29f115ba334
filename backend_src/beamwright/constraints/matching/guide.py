"""A request's compiled guide, and which parser serves it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from beamwright.constraints.choices.trie import Choices
from beamwright.constraints.grammars import limits
from beamwright.constraints.grammars.grammar import AutomatonParser, Grammar, XgrammarParser
from beamwright.constraints.grammars.watchdog import Watchdog
from beamwright.constraints.token_sets import TokenSets
from beamwright.text.tokenizer import Tokenizer
from beamwright.text.trigger import Opener, Trigger

Parser = XgrammarParser | AutomatonParser


@dataclass(kw_only=True, eq=False)
class Guide:
    """What the sequences of one request share.

    xgrammar makes the masks until it is slow at one, and then the automaton does. If that is
    slow too, xgrammar gets a longer try, and after that the request fails.
    """

    tokens: TokenSets
    tokenizer: Tokenizer
    barred_ids: frozenset[int]
    """Special tokens that `tokens` spells, but that this request's grammar may not write."""
    grammar: Grammar | None
    choices: Choices | None
    matcher_type: Callable[["Guide"], Any]
    opener: Opener | None
    trigger: Trigger | None
    watchdog: Watchdog
    max_new_tokens: int
    must_complete: bool
    max_reasoning_tokens: int
    cuts_reasoning: bool
    """`max_reasoning_tokens` was lowered, to leave room for an answer."""
    end_ids: frozenset[int]
    ends_early: bool
    """False for a request without end ids: then `end_ids` only close an exhausted grammar."""
    is_slow_as_automaton: bool = False
    is_too_slow: bool = False
    seconds_spent: float = 0.0
    """Processor time that the automaton has spent on this step's masks."""

    @property
    def leaves_answer_free(self) -> bool:
        return self.grammar is None and self.choices is None

    @cached_property
    def end_mask(self) -> np.ndarray:
        return self.tokens.mask_of(self.end_ids)

    @cached_property
    def unbarred_mask(self) -> np.ndarray:
        return ~self.tokens.mask_of(self.barred_ids)

    @cached_property
    def has_two_parsers(self) -> bool:
        grammar = self.grammar
        return bool(grammar and grammar.compiled and grammar.automaton and not self.must_complete)

    @property
    def uses_xgrammar(self) -> bool:
        grammar = self.grammar
        if grammar is None or grammar.compiled is None or self.must_complete:
            return False
        return self.is_slow_as_automaton or not grammar.is_slow_in_xgrammar

    @property
    def mask_seconds(self) -> float:
        """The time that the parser in use may spend on a step's masks."""
        if not self.has_two_parsers:
            return limits.MAX_MASK_SECONDS
        is_first_try = self.uses_xgrammar and not self.is_slow_as_automaton
        return limits.HANDOVER_SECONDS if is_first_try else limits.MAX_MASK_SECONDS / 2

    def give_up_parser(self) -> None:
        if not (self.grammar and self.has_two_parsers) or self.is_slow_as_automaton:
            self.is_too_slow = True
        elif self.uses_xgrammar:
            self.grammar.is_slow_in_xgrammar = True
        else:
            self.is_slow_as_automaton = True

    def new_parser(self, grammar: Grammar) -> Parser:
        if grammar.compiled and self.uses_xgrammar:
            return XgrammarParser.start(grammar.compiled)
        assert grammar.automaton is not None
        return AutomatonParser(grammar.automaton, grammar.endings if self.must_complete else None)

    def new_matcher(self) -> Any:
        return self.matcher_type(self)
