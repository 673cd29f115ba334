"""Which slots hold each row's recurrent state, and which hold states saved for later prompts.

A row's slots are a ring: its state after n tokens is in number n modulo their count. A row that
checks drafts has one more for each, so a rejected draft leaves nothing to undo.
"""

import numpy as np

from beamwright.scheduling.block_pool import BlockPool


class StateSlots:
    def __init__(self, num_slots: int) -> None:
        self.pool = BlockPool(num_slots)
        self._rings: dict[int, np.ndarray] = {}
        self._sources: dict[int, int] = {}
        """The source slot of each copy, by its target, for the plan that is being made."""
        self._in_use: list[int] = []
        """Saved states that this plan reads or writes, and so must not hand out."""

    def take(self, rows: np.ndarray, ring_size: int, saved: int | None, length: int) -> np.ndarray:
        """Gives each row a ring. The first goes on from the state saved after that many tokens."""
        if saved is not None:
            self.pool.retain(np.array([saved]))
            self._in_use.append(saved)
        rings = self.pool.allocate(len(rows) * ring_size).reshape(len(rows), ring_size)
        self._rings.update(zip(rows.tolist(), rings, strict=True))
        if saved is not None:
            self._sources[self.slot_of(rows[0], length)] = saved
        return rings

    def release(self, rows: np.ndarray) -> None:
        self.pool.release(np.concatenate([self._rings.pop(row) for row in rows.tolist()]))

    def slot_of(self, row: int, length: int) -> int:
        return int(self._rings[row][length % len(self._rings[row])])

    def branch(self, leader: int, followers: np.ndarray, length: int) -> None:
        for row in followers.tolist():
            self._copy(self.slot_of(leader, length), self.slot_of(row, length))

    def save(self, row: int, length: int, prefix: bytes) -> None:
        if self.pool.num_free and self.pool.find(prefix) is None:
            (slot,) = self.pool.allocate(1).tolist()
            self.pool.remember(prefix, slot)
            self._in_use.append(slot)
            self._copy(self.slot_of(row, length), slot)

    def finish_plan(self) -> list[tuple[int, int]]:
        """The copies that precede its step."""
        copies = [(source, target) for target, source in self._sources.items()]
        self.pool.release(np.array(self._in_use, np.int64))
        self._sources, self._in_use = {}, []
        return copies

    def _copy(self, source: int, target: int) -> None:
        # A plan's copies run at once, so none may wait for another.
        self._sources[target] = self._sources.get(source, source)
