"""A vocabulary as a trie of arrays, so that an automaton can read all its tokens at once."""

from typing import NamedTuple

import numpy as np


class Level(NamedTuple):
    """The nodes at one depth."""

    parents: np.ndarray
    """Places in the level before."""
    labels: np.ndarray
    nodes: slice


class TokenTrie:
    def __init__(self, pieces: list[bytes]) -> None:
        self.pieces = frozenset(pieces)
        self.levels: list[Level] = []
        self.size = 1
        self.node_of_token = np.zeros(-(-len(pieces) // 32) * 32, np.intp)
        """Padded to a mask's width. Node 0 stands for every token that has no text."""
        data = np.frombuffer(b"".join(pieces), np.uint8)
        lengths = np.fromiter(map(len, pieces), np.intp)
        starts = np.cumsum(lengths) - lengths
        tokens = np.flatnonzero(lengths)
        places = np.zeros(len(tokens), np.intp)
        while len(tokens):
            depth = len(self.levels)
            keys = places * 256 + data[starts[tokens] + depth]
            edges, places = np.unique(keys, return_inverse=True)
            self.node_of_token[tokens] = self.size + places
            nodes = slice(self.size, self.size + len(edges))
            self.levels.append(Level(edges // 256, (edges % 256).astype(np.int32), nodes))
            self.size = nodes.stop
            goes_on = lengths[tokens] > depth + 1
            tokens, places = tokens[goes_on], places[goes_on]
