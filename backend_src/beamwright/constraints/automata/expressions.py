"""Grammar expressions and their derivatives: what is left of an expression after one symbol.

Equal expressions share one number, so a derivative can serve as the state of an automaton.
"""

import heapq
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from beamwright.constraints.automata.dfa import CountedDfa, Dfa
from beamwright.constraints.automata.symbols import Symbols, partition

Node = int
Text = bytes | tuple[int, ...]
NOTHING, EMPTY = 0, 1
"""`NOTHING` matches no text, and `EMPTY` only the empty text."""

_EMPTY, _SYMBOLS, _LITERAL, _PAIR, _CHOICE, _REPEAT, _RULE, _DFA, _ANCHOR = range(9)
_DEEPEST_MERGE = 32
_DEEPEST_TRIE = 128
_FEW_LITERALS = 16
_STEPS_BETWEEN_CLOCK_READS = 256


class TooComplexError(Exception):
    """The deadline has passed. What was computed until then stays valid."""


class Expressions:
    def __init__(self) -> None:
        self._nodes: list[tuple[Any, ...]] = [(_CHOICE, ()), (_EMPTY,)]
        self._numbers = {node: number for number, node in enumerate(self._nodes)}
        self._bodies: dict[Node, Node] = {}
        self._dfas: list[CountedDfa] = []
        self._unions: dict[frozenset[Node], Node] = {}
        self.lengths: list[float] = [math.inf, 0]
        """The length of each expression's shortest text. With rules, valid only after `measure`."""
        self.deadline = math.inf
        """The value of `time.thread_time()` at which work stops."""

    def __len__(self) -> int:
        return len(self._nodes) + len(self._unions)

    def symbols(self, symbols: Symbols) -> Node:
        return self._number((_SYMBOLS, symbols)) if symbols else NOTHING

    def literal(self, text: Text, start: int = 0) -> Node:
        return self._number((_LITERAL, text, start)) if start < len(text) else EMPTY

    def literals(self, texts: Iterable[Text], depth: int = 0) -> Node:
        """A choice of texts as a trie, so that no state has to look at them all."""
        by_symbol = defaultdict(list)
        for text in texts:
            by_symbol[text[depth : depth + 1]].append(text)
        return self.choice(
            self.sequence(self.literal(first), self.literals(same, depth + 1))
            if first and len(same) > _FEW_LITERALS and depth < _DEEPEST_TRIE
            else self.choice(self.literal(text, depth) for text in same)
            for first, same in by_symbol.items()
        )

    def anchor(self, name: str) -> Node:
        """Matches the empty text, and only where the caller of `moves` says that it holds."""
        return self._number((_ANCHOR, name))

    def sequence(self, *parts: Node) -> Node:
        whole = EMPTY
        for part in reversed(parts):
            whole = self._pair(part, whole)
        return whole

    def choice(self, options: Iterable[Node]) -> Node:
        distinct = tuple(sorted(set(options) - {NOTHING}))
        return distinct[0] if len(distinct) == 1 else self._number((_CHOICE, distinct))

    def repeat(self, body: Node, fewest: int = 0, most: float = math.inf) -> Node:
        if fewest > most:
            return NOTHING
        return self._number((_REPEAT, body, fewest, most)) if most else EMPTY

    def rule(self) -> Node:
        """An expression that may be used before it is defined, and so within itself."""
        return self._number((_RULE, len(self._nodes)))

    def define(self, rule: Node, body: Node) -> None:
        self._bodies[rule] = body

    def dfa(
        self, dfa: Dfa, spell: Callable[[Symbols], Node], fewest: int = 0, most: float = math.inf
    ) -> Node:
        """The DFA's texts of so many symbols, with each symbol written as `spell` says."""
        self._dfas.append(CountedDfa(dfa, spell, self.lengths, fewest))
        return self._number((_DFA, (len(self._dfas) - 1, 0), fewest, most))

    def measure(self) -> None:
        """Finds `lengths`, shortest first, once every rule is defined."""
        users = defaultdict(list)
        for number, node in enumerate(self._nodes):
            for part in self._parts(number, node):
                users[part].append(number)
        queue = sorted((length, n) for n, length in enumerate(self.lengths) if length < math.inf)
        while queue:
            length, part = heapq.heappop(queue)
            for user in users[part] if length == self.lengths[part] else ():
                node = self._nodes[user]
                shortest = length if node[0] in (_CHOICE, _RULE) else self._length(node)
                if shortest < self.lengths[user]:
                    self.lengths[user] = shortest
                    heapq.heappush(queue, (shortest, user))

    @property
    def has_endless_rule(self) -> bool:
        return any(self.lengths[rule] == math.inf for rule in self._bodies)

    def moves(self, state: Node, anchors: str = "") -> list[tuple[Symbols, Node]]:
        """Disjoint sets of the symbols that may come first, each with its derivative."""
        tails = defaultdict(list)
        for symbols, tail in self._first_steps(state, anchors):
            tails[symbols].append(tail)
        return [(symbols, self._union(rests)) for symbols, rests in partition(tails.items())]

    def may_be_empty(self, state: Node, anchors: str) -> bool:
        return (0, EMPTY) in self._first_steps(state, anchors)

    def options(self, state: Node) -> tuple[Node, ...]:
        node = self._nodes[state]
        return node[1] if node[0] == _CHOICE else (state,)

    def within_reach(self, state: Node, reach: int) -> Node:
        """A state that the next `reach` symbols cannot tell from this one, with lower counts."""
        heads = []
        while state != EMPTY:
            head, state = self._split(state)
            node = self._nodes[head]
            if node[0] in (_REPEAT, _DFA) and not node[2] and reach < node[3] < math.inf:
                way_out = len(self._dfas[node[1][0]]) if node[0] == _DFA else 0
                head = self._number((*node[:3], min(node[3], reach + way_out)))
            heads.append(head)
        return self.sequence(*heads)

    def check_deadline(self) -> None:
        if time.thread_time() > self.deadline:
            raise TooComplexError

    def _first_steps(self, state: Node, anchors: str) -> Iterator[tuple[Symbols, Node]]:
        """Each set of symbols that may come first, with the expression that then follows.

        An empty set means that the text may end.
        """
        nodes, lengths, pair = self._nodes, self.lengths, self._pair
        todo, seen = [(state, EMPTY)], set[tuple[Node, Node]]()
        while todo:
            head, tail = step = todo.pop()
            if step in seen or lengths[head] == math.inf:
                continue
            if not len(seen) % _STEPS_BETWEEN_CLOCK_READS:
                self.check_deadline()
            seen.add(step)
            node = nodes[head]
            kind = node[0]
            if kind == _SYMBOLS:
                yield node[1], tail
            elif kind == _LITERAL:
                yield 1 << node[1][node[2]], pair(self.literal(node[1], node[2] + 1), tail)
            elif kind == _PAIR:
                todo.append((node[1], pair(node[2], tail)))
            elif kind == _CHOICE:
                todo += [(option, tail) for option in node[1]]
            elif kind == _RULE:
                todo.append((self._bodies[head], tail))
            elif kind in (_REPEAT, _DFA):
                todo += [(first, pair(rest, tail)) for first, rest in self._unroll(*node)]
            elif kind == _ANCHOR:
                todo += [(EMPTY, tail)] if node[1] in anchors else []
            elif tail == EMPTY:
                yield 0, EMPTY
            else:
                todo.append((tail, EMPTY))

    def _unroll(self, kind: int, body: Any, fewest: int, most: float) -> list[tuple[Node, Node]]:
        counts = max(fewest - 1, 0), most - 1
        if kind == _REPEAT:
            may_stop, steps = not fewest, [(body, self.repeat(body, *counts))]
        else:
            index, state = body
            dfa = self._dfas[index]
            may_stop = not fewest and state in dfa.finals
            steps = [
                (spelling, self._number((_DFA, (index, target), *counts)))
                for spelling, target in dfa.edges[state]
            ]
            steps = [step for step in steps if self.lengths[step[1]] < math.inf]
        return [*steps, (EMPTY, EMPTY)] if may_stop else steps

    def _union(self, states: Iterable[Node], depth: int = 0) -> Node:
        """A choice that holds a common start once. That keeps an ambiguous grammar's states few."""
        key = frozenset(states)
        if len(key) == 1 or depth == _DEEPEST_MERGE:
            return self.choice(key)
        if key not in self._unions:
            self.check_deadline()
            tails = defaultdict(list)
            for state in key:
                for head, tail in map(self._split, self.options(state)):
                    tails[head].append(tail)
            pairs = [(head, self._union(rests, depth + 1)) for head, rests in tails.items()]
            self._unions[key] = self.choice(self._join_counts(pairs))
        return self._unions[key]

    def _join_counts(self, pairs: list[tuple[Node, Node]]) -> Iterator[Node]:
        """Makes x{0,4}y of x{0,3}y and x{2,4}y."""
        counts = defaultdict(list)
        for head, tail in pairs:
            node = self._nodes[head]
            if node[0] == _REPEAT:
                counts[node[1], tail].append(node[2:])
            else:
                yield self._pair(head, tail)
        for (body, tail), ranges in counts.items():
            (fewest, most), *others = sorted(ranges)
            for low, high in others:
                if low > most + 1:
                    yield self._pair(self.repeat(body, fewest, most), tail)
                    fewest = low
                most = max(most, high)
            yield self._pair(self.repeat(body, fewest, most), tail)

    def _split(self, state: Node) -> tuple[Node, Node]:
        node = self._nodes[state]
        return node[1:] if node[0] == _PAIR else (state, EMPTY)

    def _pair(self, head: Node, tail: Node) -> Node:
        if head == EMPTY or tail == NOTHING:
            return tail
        if tail == EMPTY or head == NOTHING:
            return head
        return self._number((_PAIR, head, tail))

    def _number(self, node: tuple[Any, ...]) -> Node:
        number = self._numbers.get(node)
        if number is None:
            number = self._numbers[node] = len(self._nodes)
            self._nodes.append(node)
            self.lengths.append(self._length(node))
        return number

    def _length(self, node: tuple[Any, ...]) -> float:
        kind, lengths = node[0], self.lengths
        if kind == _PAIR:
            return lengths[node[1]] + lengths[node[2]]
        if kind == _LITERAL:
            return len(node[1]) - node[2]
        if kind == _CHOICE:
            return min(lengths[option] for option in node[1])
        if kind == _REPEAT:
            return node[2] and node[2] * lengths[node[1]]
        if kind == _DFA:
            (index, state), fewest, most = node[1:]
            return self._dfas[index].shortest(state, fewest, most)
        return {_SYMBOLS: 1, _ANCHOR: 0, _RULE: math.inf}[kind]

    def _parts(self, number: Node, node: tuple[Any, ...]) -> tuple[Node, ...]:
        if node[0] == _RULE:
            return (self._bodies.get(number, NOTHING),)
        return node[1] if node[0] == _CHOICE else node[1 : {_PAIR: 3, _REPEAT: 2}.get(node[0], 1)]
