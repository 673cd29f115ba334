"""Finite automata that are built whole, for intersections and complements."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from beamwright.constraints.automata.symbols import Symbols

S = TypeVar("S", bound=Hashable)

MAX_STATES = 50_000
MAX_COUNTED_STATES = 1_000_000
_NO_WAY = (math.inf, math.inf)


class TooManyStatesError(ValueError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"it takes an automaton of more than {limit} states")


class Dfa(NamedTuple):
    """State 0 is the start."""

    edges: list[list[tuple[Symbols, int]]]
    finals: frozenset[int]


def explore(
    start: S, moves: Callable[[S], Iterable[tuple[Symbols, S]]], is_final: Callable[[S], bool]
) -> Dfa:
    states, numbers, edges = [start], {start: 0}, []
    for state in states:
        symbols_to: defaultdict[int, Symbols] = defaultdict(int)
        for symbols, target in moves(state):
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            symbols_to[numbers[target]] |= symbols
        edges.append([(symbols, target) for target, symbols in symbols_to.items()])
        if len(states) > MAX_STATES:
            raise TooManyStatesError(MAX_STATES)
    return Dfa(edges, frozenset(numbers[state] for state in states if is_final(state)))


class CountedDfa:
    """A DFA whose edges are expressions, and that knows which counts of symbols lead to an end."""

    def __init__(
        self, dfa: Dfa, spell: Callable[[Symbols], int], lengths: Sequence[float], fewest: int
    ) -> None:
        if len(dfa.edges) * fewest > MAX_COUNTED_STATES:
            raise TooManyStatesError(MAX_COUNTED_STATES)
        spelt = [[(spell(symbols), target) for symbols, target in row] for row in dfa.edges]
        self.edges = [[edge for edge in row if lengths[edge[0]] < math.inf] for row in spelt]
        self.finals = dfa.finals
        # [n][state]: the symbols, and their spelt length, of the shortest way out with at least n.
        self._ways = [self._shortest_ways(lengths)]
        for _ in range(fewest):
            after = self._ways[-1]
            steps = (
                [(after[to][0] + 1, after[to][1] + lengths[spelling]) for spelling, to in row]
                for row in self.edges
            )
            self._ways.append([min(ways, default=_NO_WAY) for ways in steps])

    def __len__(self) -> int:
        return len(self.edges)

    def shortest(self, state: int, fewest: int, most: float) -> float:
        count, length = self._ways[fewest][state]
        return length if count <= most else math.inf

    def _shortest_ways(self, lengths: Sequence[float]) -> list[tuple[float, float]]:
        sources = defaultdict(list)
        for state, row in enumerate(self.edges):
            for spelling, target in row:
                sources[target].append((state, lengths[spelling]))
        ways = [_NO_WAY] * len(self.edges)
        queue = [(0, 0.0, state) for state in sorted(self.finals)]
        while queue:
            count, length, state = heapq.heappop(queue)
            if ways[state] is _NO_WAY:
                ways[state] = (count, length)
                for source, step in sources[state]:
                    heapq.heappush(queue, (count + 1, length + step, source))
        return ways
