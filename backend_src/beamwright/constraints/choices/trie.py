"""Items' tokens as a trie in flat arrays, and what one request may pick from it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

ROOT = 0
IS_ITEM, HAS_CHILDREN = 1, 2
"""A node's flags. One with neither leads nowhere."""
_WIDEST_BOUNDED = 4096


class Items(NamedTuple):
    """Both int32: every item's tokens side by side, and how many each has."""

    tokens: np.ndarray
    lengths: np.ndarray

    def digest(self) -> str:
        digest = hashlib.sha256(len(self.lengths).to_bytes(8))
        digest.update(self.lengths.data)
        digest.update(self.tokens.data)
        return digest.hexdigest()[:16]


class Trie:
    """Nodes are numbered level by level, so a node's children are neighbours, sorted by token."""

    def __init__(self, items: Items) -> None:
        self.item_nodes = np.zeros(len(items.lengths), np.int32)
        levels, fanouts = _build_levels(items, self.item_nodes)
        self.tokens = np.concatenate(levels)
        """The token that leads to each node."""
        self.first_child = np.concatenate([np.ones(1, np.int32), *fanouts]).cumsum(dtype=np.int32)
        self._most_children = list(map(_largest_sums, fanouts))
        self.depth = len(levels) - 1
        del levels, fanouts
        self.node_items = np.full(len(self.tokens), -1, np.int32)
        """The item that ends at each node, or -1. Among duplicates it is the first."""
        indices = np.arange(len(self.item_nodes), dtype=np.int32)
        self.node_items[self.item_nodes[::-1]] = indices[::-1]
        self.flags = (self.node_items >= 0).astype(np.uint8)
        self.flags[self.first_child[1:] > self.first_child[:-1]] |= HAS_CHILDREN
        is_used = np.zeros(self.tokens.max() + 1, np.bool_)
        is_used[self.tokens[1:]] = True
        self.vocabulary = is_used.nonzero()[0]

    def __len__(self) -> int:
        return len(self.item_nodes)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in vars(self).values() if isinstance(each, np.ndarray))

    def repeats(self) -> np.ndarray:
        """The items that equal an earlier one."""
        firsts = self.node_items[self.item_nodes]
        return (firsts != np.arange(len(self), dtype=np.int32)).nonzero()[0]

    def most_children(self, depth: int, count: int) -> int:
        """An upper bound for that many nodes of a level together."""
        sums = self._most_children[min(depth, self.depth)]
        return int(sums[min(count, len(sums)) - 1])

    def child(self, node: int, token: int) -> int | None:
        first, stop = self.first_child[node : node + 2].tolist()
        # A Python int would have all the children converted to 64 bits.
        found = first + int(self.tokens[first:stop].searchsorted(np.int32(token)))
        return found if found < stop and self.tokens[found] == token else None

    def walk(self, tokens: Sequence[int]) -> int:
        """The tokens must start an item."""
        node: int | None = ROOT
        for token in tokens:
            node = self.child(node or ROOT, token)
        assert node is not None
        return node


def _build_levels(items: Items, item_nodes: np.ndarray) -> tuple[list[np.ndarray], ...]:
    """Each level's tokens, and its nodes' numbers of children. One sort a level finds both."""
    levels, fanouts, first_node = [np.zeros(1, np.int32)], list[np.ndarray](), ROOT
    starts = items.lengths.cumsum(dtype=np.int32) - items.lengths
    longer = items.lengths.nonzero()[0].astype(np.int32)
    while len(longer):
        depth, next_node = len(fanouts), first_node + len(levels[-1])
        edges = (item_nodes[longer] - first_node).astype(np.int64)
        edges <<= 32
        edges |= items.tokens[starts[longer] + depth]
        order = edges.argsort()
        longer, edges = longer[order], edges[order]
        del order
        is_new = np.append(True, edges[1:] != edges[:-1])
        item_nodes[longer] = is_new.cumsum(dtype=np.int32) + (next_node - 1)
        edges = edges[is_new]
        levels.append(edges.astype(np.int32))
        edges >>= 32
        fanouts.append(np.bincount(edges, minlength=len(levels[-2])).astype(np.int32))
        first_node, longer = next_node, longer[items.lengths[longer] > depth + 1]
    return levels, [*fanouts, np.zeros_like(levels[-1])]


def _largest_sums(fanouts: np.ndarray) -> np.ndarray:
    """The sums of the 1, 2, 3 and so on largest fan-outs, followed by the sum of all."""
    counts = np.bincount(fanouts).clip(max=_WIDEST_BOUNDED)
    largest = np.arange(len(counts)).repeat(counts)[::-1][:_WIDEST_BOUNDED]
    return np.append(largest.cumsum(), fanouts.sum())


@dataclass(frozen=True, eq=False)
class Choices:
    """A trie less a request's excluded items, and less every branch that leads only to those."""

    trie: Trie
    version: str | None = None
    """The catalogue's version. None for a `choice` guide."""
    changed_nodes: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    """Sorted. These have `changed_flags` in place of the trie's."""
    changed_flags: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))

    def without(self, indices: np.ndarray) -> "Choices":
        trie = self.trie
        nodes = np.unique(trie.item_nodes[indices])
        flags = dict(zip(nodes.tolist(), (trie.flags[nodes] & HAS_CHILDREN).tolist(), strict=True))
        lost: dict[int, int] = {}
        dead = nodes[trie.flags[nodes] == IS_ITEM]
        while len(dead := dead[dead != ROOT]):
            parents, counts = np.unique(
                trie.first_child.searchsorted(dead, "right") - 1, return_counts=True
            )
            fanouts = trie.first_child[parents + 1] - trie.first_child[parents]
            died = []
            for parent, count, fanout in np.stack([parents, counts, fanouts], 1).tolist():
                lost[parent] = lost.get(parent, 0) + count
                if lost[parent] == fanout:
                    flags[parent] = flags.get(parent, int(trie.flags[parent])) & IS_ITEM
                    died += [] if flags[parent] else [parent]
            dead = np.array(died, np.int32)
        changed, new_flags = np.array(sorted(flags.items())).T
        return Choices(trie, self.version, changed.astype(np.int32), new_flags.astype(np.uint8))

    def flags_between(self, first: int, stop: int) -> np.ndarray:
        flags = self.trie.flags[first:stop]
        if len(self.changed_nodes):
            own = slice(*self.changed_nodes.searchsorted(np.array([first, stop], np.int32)))
            flags = flags.copy()
            flags[self.changed_nodes[own] - first] = self.changed_flags[own]
        return flags

    def flags_of(self, node: int) -> int:
        return int(self.flags_between(node, node + 1)[0])

    def next_tokens(self, node: int) -> np.ndarray:
        first, stop = self.trie.first_child[node : node + 2].tolist()
        return self.trie.tokens[first:stop][self.flags_between(first, stop) > 0]

    def index_at(self, node: int) -> int:
        """The item that ends there, or -1."""
        return int(self.trie.node_items[node]) if self.flags_of(node) & IS_ITEM else -1
