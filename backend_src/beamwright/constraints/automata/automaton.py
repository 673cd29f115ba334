"""A grammar as a table of states by bytes, whose rows are filled when they are first needed."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from beamwright.constraints.automata.expressions import NOTHING, Expressions, Node, TooComplexError
from beamwright.constraints.automata.token_trie import TokenTrie

State = int
DEAD = 0
MAX_BYTES = 512 * 2**20

_UNKNOWN = -1
_MOST_CACHED_MASKS = 1024
_BYTES_OF_EXPRESSION = 250


class Automaton:
    """Raises `TooComplexError` when it passes the time limit of `within`, or `MAX_BYTES`."""

    trie: TokenTrie
    """The vocabulary, which each process sets. It is left out of a pickle."""

    def __init__(self, expressions: Expressions, root: Node) -> None:
        expressions.measure()
        self.expressions = expressions
        self._nodes = [NOTHING]
        self._states = {NOTHING: DEAD}
        self._table = np.full((1, 256), DEAD, np.int32)
        self._representatives: dict[State, State] = {}
        self._masks: dict[State, np.ndarray] = {}
        self._mask_bytes = 0
        self.start = self._state_of(root)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "trie"}

    @property
    def size_bytes(self) -> int:
        masks = len(self._masks) * self._mask_bytes
        return self._table.nbytes + masks + len(self.expressions) * _BYTES_OF_EXPRESSION

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Limits the block's processor time.

        Garbage collection is paused, since one full pass could use up that time.
        """
        collects = gc.isenabled()
        gc.disable()
        self.expressions.deadline = time.thread_time() + seconds
        try:
            yield
        finally:
            if collects:
                gc.enable()

    def distance(self, state: State) -> float:
        """The bytes of a shortest ending."""
        return self.expressions.lengths[self._nodes[state]]

    def row(self, state: State) -> np.ndarray:
        if self._table[state, 0] == _UNKNOWN:
            if self.size_bytes > MAX_BYTES:
                raise TooComplexError
            row = np.full(256, DEAD, np.int32)
            for symbols, node in self.expressions.moves(self._nodes[state]):
                bits = np.frombuffer(symbols.to_bytes(32, "little"), np.uint8)
                row[np.unpackbits(bits, bitorder="little").view(np.bool_)] = self._state_of(node)
            self._table[state] = row
        return self._table[state]

    def read(self, state: State, text: bytes) -> State:
        for byte in text:
            target = self._table.item(state, byte)
            state = self.row(state).item(byte) if target == _UNKNOWN else target
        return state

    def mask(self, state: State) -> np.ndarray:
        state = self.representative(state)
        if state not in self._masks:
            if len(self._masks) == _MOST_CACHED_MASKS:
                del self._masks[next(iter(self._masks))]
            self._masks[state] = packed(self.successors(state) != DEAD)
            self._mask_bytes = self._masks[state].nbytes
        return self._masks[state]

    def representative(self, state: State) -> State:
        """One state that stands for all those which differ only in counts that no token
        could reach.
        """
        if state not in self._representatives:
            node = self.expressions.within_reach(self._nodes[state], len(self.trie.levels))
            self._representatives[state] = self._state_of(node)
        return self._representatives[state]

    def successors(self, state: State) -> np.ndarray:
        """The state after each token."""
        self.expressions.check_deadline()
        reached = np.full(self.trie.size, DEAD, np.int32)
        states = np.array([state], np.int32)
        for parents, labels, nodes in self.trie.levels:
            sources = states.take(parents)
            cells = sources * 256 + labels
            states = self._table.take(cells)
            if states.min() == _UNKNOWN:
                for source in np.flatnonzero(np.bincount(sources[states == _UNKNOWN])).tolist():
                    self.row(source)
                states = self._table.take(cells)
            if not states.any():
                break
            reached[nodes] = states
        return reached.take(self.trie.node_of_token)

    def _state_of(self, node: Node) -> State:
        if self.expressions.lengths[node] == math.inf:
            return DEAD
        if node not in self._states:
            if len(self._nodes) == len(self._table):
                self._table = np.concatenate([self._table, np.full_like(self._table, _UNKNOWN)])
            self._states[node] = len(self._nodes)
            self._nodes.append(node)
        return self._states[node]


def packed(is_legal: np.ndarray) -> np.ndarray:
    return np.packbits(is_legal, bitorder="little").view(np.int32)
