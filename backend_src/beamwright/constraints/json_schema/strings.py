"""The strings that meet a case: its patterns, its lengths and what it rules out."""

import math
from collections.abc import Iterator
from functools import cache

from beamwright.constraints.automata.dfa import Dfa, TooManyStatesError, explore
from beamwright.constraints.automata.expressions import NOTHING, Expressions, Node
from beamwright.constraints.automata.spelling import Speller
from beamwright.constraints.automata.symbols import EVERY_SYMBOL, Symbols, partition
from beamwright.constraints.json_schema.case import Case
from beamwright.constraints.json_schema.patterns import Pattern

_State = tuple[tuple[Node, ...], str]
"""What is left of each expression, and "^" before the first character."""


class Strings:
    """Writes into `build`, and reasons about characters in expressions of its own."""

    def __init__(self, build: Expressions) -> None:
        self._build = build
        self._speller = Speller(build)
        self._characters = Expressions()
        self._anything = self._characters.repeat(self._characters.symbols(EVERY_SYMBOL))
        self._moves = cache(self._characters.moves)
        self._pattern = cache(self._read_pattern)
        self._contents = cache(self._write_contents)

    def quoted(self, case: Case) -> Node:
        """NOTHING if there is no such string."""
        ruled_out = (case.unlike_patterns, case.other_than)
        try:
            contents = self._contents(case.patterns, *ruled_out, case.fewest, case.most)
        except TooManyStatesError as error:
            raise ValueError(f"pattern is too complex beside the other keywords: {error}") from None
        if self._build.lengths[contents] == math.inf:
            return NOTHING
        quote = self._build.literal(b'"')
        return self._build.sequence(quote, contents, quote)

    def raw(self, case: Case, end_mark: str) -> Node:
        """The case's strings without quotes or escapes. They may not contain `end_mark`."""
        unlike = (*case.unlike_patterns, "".join(f"\\u{ord(each):04x}" for each in end_mark))
        return self._contents(case.patterns, unlike, case.other_than, case.fewest, case.most, True)

    def admits(self, case: Case, text: str) -> bool:
        return (
            case.fewest <= len(text) <= case.most
            and text not in case.other_than
            and all(self._matches(self._pattern(one, False), text) for one in case.patterns)
            and not any(
                self._matches(self._pattern(one, True), text) for one in case.unlike_patterns
            )
        )

    def _read_pattern(self, text: str, is_wide: bool) -> Node:
        return Pattern(text, self._characters, self._characters.symbols, is_wide).whole_strings

    def _matches(self, state: Node, text: str) -> bool:
        anchors = "^"
        for code in map(ord, text):
            moves = self._moves(state, anchors)
            state, anchors = next((to for by, to in moves if by >> code & 1), NOTHING), ""
        return self._characters.may_be_empty(state, anchors + "$")

    def _write_contents(
        self,
        like: tuple[str, ...],
        unlike: tuple[str, ...],
        other_than: tuple[str, ...],
        fewest: int,
        most: float,
        is_raw: bool = False,
    ) -> Node:
        build, spell = self._build, self._speller.utf8 if is_raw else self._speller.in_json
        if not (like or unlike or other_than):
            return build.repeat(spell(EVERY_SYMBOL), fewest, most)
        if len(like) == 1 and not (unlike or other_than or fewest or most < math.inf):
            # A pattern alone needs no DFA, which for some would be huge.
            pattern = Pattern(like[0], build, spell)
            if not pattern.has_inner_anchors:
                return pattern.whole_strings
        characters = self._characters
        unwanted = [self._pattern(text, True) for text in unlike]
        unwanted.append(characters.literals(tuple(map(ord, text)) for text in other_than))
        wanted = [self._pattern(text, False) for text in like]
        return build.dfa(self._difference(wanted, characters.choice(unwanted)), spell, fewest, most)

    def _difference(self, wanted: list[Node], unwanted: Node) -> Dfa:
        def moves(state: _State) -> Iterator[tuple[Symbols, _State]]:
            nodes, anchors = state
            steps = [
                (symbols, [(index, self._settled(target))])
                for index, node in enumerate(nodes)
                for symbols, target in self._moves(node, anchors)
            ]
            for symbols, targets in partition([(EVERY_SYMBOL, []), *steps]):
                after = tuple(dict(targets).get(index, NOTHING) for index in range(len(nodes)))
                if after[0] != self._anything and NOTHING not in after[1:]:
                    yield symbols, (after, "")

        def is_final(state: _State) -> bool:
            ends = [self._characters.may_be_empty(node, state[1] + "$") for node in state[0]]
            return not ends[0] and all(ends[1:])

        return explore(((unwanted, *wanted), "^"), moves, is_final)

    def _settled(self, state: Node) -> Node:
        """Once a search has found a match, other matches under way make no difference."""
        return self._anything if self._anything in self._characters.options(state) else state
