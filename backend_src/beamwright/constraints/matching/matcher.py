"""Which tokens a guided sequence may take next: free reasoning, the trigger, then the grammar."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from beamwright.constraints.automata.automaton import MAX_BYTES
from beamwright.constraints.automata.expressions import TooComplexError
from beamwright.constraints.grammars import limits
from beamwright.constraints.grammars.grammar import Grammar, XgrammarParser
from beamwright.constraints.grammars.watchdog import Task
from beamwright.constraints.matching.guide import Guide, Parser
from beamwright.constraints.matching.state import MatcherState, Opening, Reasoning
from beamwright.constraints.token_sets import add_token
from beamwright.errors import GenerationError
from beamwright.text.trigger import Opener, Spelling, Trigger

T = TypeVar("T")


class GuideMatcher:
    def __init__(self, guide: Guide) -> None:
        self.guide = guide
        self._parser: Parser | None = None
        self._state = MatcherState(None, None, guide.max_new_tokens)
        if guide.opener:
            self._state = self._state._replace(opening=Opening())
        elif guide.trigger:
            self._state = self._state._replace(reasoning=Reasoning(guide.max_reasoning_tokens))

    @property
    def is_reasoning(self) -> bool:
        return self._state.reasoning is not None

    @property
    def choice_index(self) -> int:
        """The item that the answer spells, or -1."""
        return -1

    @property
    def is_whole_without_end(self) -> bool:
        """Whether the answer is an item already, in a request that has no end token."""
        return False

    @property
    def is_exhausted(self) -> bool:
        """Whether it is also the start of no other."""
        return False

    @property
    def is_steered(self) -> bool:
        """Whether `complete_guide` has ruled out a token, for the next one or for an earlier."""
        guide, state = self.guide, self._state
        if state.was_steered or not guide.must_complete:
            return state.was_steered
        if state.reasoning:
            written = guide.max_new_tokens - state.tokens_left
            return guide.cuts_reasoning and written >= guide.max_reasoning_tokens
        return bool(self._ask(lambda parser: parser.is_steering(state.tokens_left)))

    @property
    def held_reasoning(self) -> bytes:
        """The end of the reasoning that `accept` kept back, as it may be the trigger's start."""
        reasoning = self._state.reasoning
        # Once the trigger is forced, what is held is sure to be its start.
        held = reasoning.held if reasoning and reasoning.free_tokens else Spelling()
        return held.text_before(len(held.data))

    @property
    def held_answer(self) -> bytes:
        """The reply's start that `accept` kept back, as it may be the opener's."""
        opening = self._state.opening
        return opening.held if opening and opening.may_be_answer else b""

    @property
    def _must_open(self) -> bool:
        return self._state.opening is not None and not self._state.opening.may_be_answer

    def ends(self, token: int) -> bool:
        """Whether the token ends the sequence. In an unfinished grammar an end id is only text."""
        if token not in self.guide.end_ids or self.is_reasoning or self._must_open:
            return False
        if self.guide.leaves_answer_free:
            return True
        return self._is_completed() and (self.guide.ends_early or not self._fits(token))

    def redirect(self, token: int) -> int:
        """The token to write for a picked one: a try to end the reasoning starts the trigger."""
        reasoning, trigger = self._state.reasoning, self.guide.trigger
        if reasoning and trigger and self._tries_to_end(token):
            return trigger.next_token(reasoning.held)
        return token

    def accept(self, token: int) -> tuple[bytes, bytes]:
        """Takes the picked token, before `redirect`. Returns what it adds: (reasoning, answer)."""
        added = self._advance(token)
        if self.guide.is_too_slow:
            raise GenerationError(
                "guided_decoding_guide is too complex: finding the next legal tokens took more "
                f"than {limits.MAX_MASK_SECONDS:g} s or {MAX_BYTES // 2**20} MiB."
            )
        if added is None:
            raise GenerationError(f"The guide does not allow token {token} here.")
        return added

    def fork(self) -> "GuideMatcher":
        child = copy.copy(self)
        child._parser = self._parser and self._parser.fork()
        return child

    def rollback(self, count: int) -> None:
        state, parser_steps = self._state, 0
        for _ in range(count):
            if state.previous is None:
                raise ValueError(f"Fewer than {count} tokens were accepted.")
            parser_steps += bool(state.parsed)
            if state.reasoning and state.previous.opening:
                self._parser = None  # A new one reads the opener's start again.
            state = state.previous
        self._state = state
        if self._parser and parser_steps:
            self._parser.rollback(parser_steps)

    def legal_prefix(self, tokens: Sequence[int]) -> int:
        """How many of the tokens could be written in turn, without ending the sequence."""
        count = 0
        for token in tokens:
            if self.ends(token) or self.redirect(token) != token or not self._advance(token):
                break
            count += 1
        self.rollback(count)
        return count

    def _current_parser(self, grammar: Grammar) -> Parser:
        """The parser that the guide now uses. A new one first reads the answer so far."""
        guide = self.guide
        if self._parser and isinstance(self._parser, XgrammarParser) == guide.uses_xgrammar:
            return self._parser
        parser, states = guide.new_parser(grammar), [self._state]
        while states[-1].previous and not states[-1].reasoning:
            states.append(states[-1].previous)
        unread = [state for state in states if state.parsed]

        def read() -> None:
            while unread and parser.accept(unread[-1].parsed, None, unread[-1].tokens_left):
                unread.pop()

        if unread and guide.uses_xgrammar:
            if not guide.watchdog.run([Task(read, guide, guide.mask_seconds / 2)]):
                raise TooComplexError
        else:
            read()
        if unread:
            raise TooComplexError
        self._parser = parser
        return parser

    def _ask(self, question: Callable[[Parser], T]) -> T | None:
        """The parser's answer. None without a grammar, or with one that is too slow."""
        guide = self.guide
        while (grammar := guide.grammar) and not guide.is_too_slow:
            if isinstance(self._parser, XgrammarParser) and not grammar.is_slow_in_xgrammar:
                return question(self._parser)
            try:
                if guide.uses_xgrammar or not grammar.automaton:
                    return question(self._current_parser(grammar))
                with grammar.automaton.within(guide.mask_seconds - guide.seconds_spent):
                    return question(self._current_parser(grammar))
            except TooComplexError:
                guide.give_up_parser()
        return None

    def _is_completed(self) -> bool:
        return bool(self._ask(lambda parser: parser.is_completed()))

    def _start_mask(self, mask: np.ndarray, may_end: bool) -> Task | None:
        """Fills the mask, or returns the task in which xgrammar would."""
        guide, reasoning = self.guide, self._state.reasoning
        task = None
        if reasoning and guide.trigger:
            mask[:] = 0
            if reasoning.free_tokens:
                self._fill_free_mask(mask, may_end)
            add_token(mask, guide.trigger.next_token(reasoning.held))
        elif guide.leaves_answer_free:
            self._fill_free_mask(mask, may_end)
        elif self._must_open:
            mask[:] = 0
            self._allow_opener(mask)
        else:
            task = self._start_answer_mask(mask, may_end)
        if guide.is_too_slow:  # Any token will do, since `accept` fails.
            mask[:] = guide.tokens.everything & ~guide.end_mask
        return task

    def _fill_free_mask(self, mask: np.ndarray, may_end: bool) -> None:
        mask[:] = self.guide.tokens.everything
        if self.guide.ends_early and not may_end:
            mask &= ~self.guide.end_mask

    def _start_answer_mask(self, mask: np.ndarray, may_end: bool) -> Task | None:
        return self._ask(partial(self._start_grammar_mask, mask, may_end))

    def _start_grammar_mask(self, mask: np.ndarray, may_end: bool, parser: Parser) -> Task | None:
        guide = self.guide
        if isinstance(parser, XgrammarParser):
            fill = partial(self._fill_by_xgrammar, mask, may_end, parser)
            return Task(fill, guide, guide.mask_seconds)
        start = time.thread_time()
        parser.fill_mask(mask, self._state.tokens_left)
        self._finish_mask(mask, may_end, parser)
        guide.seconds_spent += time.thread_time() - start
        return None

    def _fill_by_xgrammar(self, mask: np.ndarray, may_end: bool, parser: XgrammarParser) -> None:
        parser.fill_mask(mask)
        self._finish_mask(mask, may_end, parser)

    def _finish_mask(self, mask: np.ndarray, may_end: bool, parser: Parser) -> None:
        guide = self.guide
        guide.tokens.keep_valid_utf8(mask, self._state.parsed[-1:])
        if guide.barred_ids:
            mask &= guide.unbarred_mask
        self._allow_ending(mask, may_end, parser.is_completed())

    def _allow_ending(self, mask: np.ndarray, may_end: bool, is_completed: bool) -> None:
        guide = self.guide
        if is_completed:
            if guide.ends_early:
                mask &= ~guide.end_mask
            if (guide.ends_early and may_end) or not mask.any():
                mask |= guide.end_mask
        self._allow_opener(mask)

    def _allow_opener(self, mask: np.ndarray) -> None:
        opener, opening = self.guide.opener, self._state.opening
        if opener and opening and (token := opener.next_token(opening.seen)) is not None:
            add_token(mask, token)

    def _tries_to_end(self, token: int) -> bool:
        return self.guide.ends_early and token in self.guide.end_ids

    def _fits(self, token: int) -> bool:
        fits = self._advance(token) is not None
        self.rollback(fits)
        return fits

    def _advance(self, token: int) -> tuple[bytes, bytes] | None:
        """Returns what the token adds to the reasoning and the answer.

        An illegal token returns None and changes nothing.
        """
        state, tokens = self._state, self.guide.tokens
        if not 0 <= token < len(tokens.pieces):
            return None
        if state.reasoning and self.guide.trigger:
            return self._advance_reasoning(state.reasoning, self.guide.trigger, token)
        if state.opening and self.guide.opener:
            return self._advance_opening(state.opening, self.guide.opener, token)
        return self._advance_answer(token)

    def _advance_answer(self, token: int) -> tuple[bytes, bytes] | None:
        state, guide = self._state, self.guide
        piece = guide.tokenizer.text_bytes(token)
        left, is_steered = state.tokens_left - 1, self.is_steered
        if guide.grammar and not (
            token not in guide.barred_ids
            and guide.tokens.may_follow(state.parsed[-1:], token)
            and self._ask(lambda parser: parser.accept(piece, token, left))
        ):
            return None
        self._state = MatcherState(state, None, left, is_steered, piece)
        return b"", piece

    def _advance_opening(
        self, opening: Opening, opener: Opener, token: int
    ) -> tuple[bytes, bytes] | None:
        state, guide = self._state, self.guide
        seen, left = opening.seen + guide.tokenizer.token_bytes(token), state.tokens_left - 1
        added = self._advance_answer(token) if opening.may_be_answer else None
        if added is None and token != opener.next_token(opening.seen):
            return None
        if (rest := opener.rest(seen)) is not None:
            free_tokens = max(guide.max_reasoning_tokens - (guide.max_new_tokens - left), 0)
            self._parser, self._state = None, MatcherState(state, Reasoning(free_tokens), left)
            return rest, b""
        if added is None:
            self._state = MatcherState(
                state, None, left, opening=Opening(seen, may_be_answer=False)
            )
        elif opener.may_follow(seen):
            self._state = self._state._replace(opening=Opening(seen, opening.held + added[1]))
        else:
            return b"", opening.held + added[1]
        return b"", b""

    def _advance_reasoning(
        self, reasoning: Reasoning, trigger: Trigger, picked: int
    ) -> tuple[bytes, bytes] | None:
        if not reasoning.free_tokens and picked != trigger.next_token(reasoning.held):
            return None
        thought, held, rest = trigger.advance(reasoning.held, self.redirect(picked))
        state, left, is_steered = self._state, self._state.tokens_left - 1, self.is_steered
        if rest is None:
            free_tokens = 0 if self._tries_to_end(picked) else max(reasoning.free_tokens - 1, 0)
            self._state = MatcherState(state, Reasoning(free_tokens, held), left, is_steered)
            return thought, b""
        # The model wrote this token unguided. If its rest cannot start the answer, it is dropped.
        start = rest if rest and self._may_start_with(rest, left) else b""
        self._state = MatcherState(state, None, left, is_steered, start)
        return thought, start

    def _may_start_with(self, text: bytes, tokens_left: int) -> bool:
        if self.guide.grammar is None:
            return True
        return bool(self._ask(lambda parser: parser.accept(text, None, tokens_left)))


def fill_masks(matchers: Sequence[GuideMatcher], may_end: Sequence[bool]) -> np.ndarray:
    """int32 [matchers, ceil(vocabulary / 32)], with a set bit for each legal token.

    A guide that no parser can serve in time fails on `accept`.
    """
    width = matchers[0].guide.tokens.width if matchers else 0
    masks = np.empty((len(matchers), width), np.int32)
    rows: Sequence[int] = range(len(matchers))
    while rows:
        started = ((row, matchers[row]._start_mask(masks[row], may_end[row])) for row in rows)
        tasks = {row: task for row, task in started if task}
        done = matchers[0].guide.watchdog.run(list(tasks.values())) if tasks else 0
        if rows := list(tasks)[done:]:
            # The slow task may go on writing to its parser and its mask.
            masks, slow = masks.copy(), matchers[rows[0]]
            slow._parser = None
            slow.guide.give_up_parser()
    for matcher in matchers:
        matcher.guide.seconds_spent = 0.0
    return masks
