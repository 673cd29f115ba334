"""Which blocks each row holds: granted as it grows, and freed once they are behind its window."""

from collections.abc import Sequence

import numpy as np

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.block_pool import BlockPool, blocks_for
from beamwright.scheduling.cache_spec import CacheSpec

NONE = -1


class BlockTables:
    """A column is a block in each of a row's tables, for the same 16 tokens."""

    def __init__(self, spec: CacheSpec, size: int, max_seq_len: int) -> None:
        self.spec, self.pool = spec, BlockPool(spec.num_blocks)
        self.blocks = np.zeros((len(spec.tables), size, blocks_for(max_seq_len)), np.int32)
        """Each row's blocks as they were granted. On the worker, beams then exchange theirs."""
        self.capacity, self.num_new_columns = np.zeros((2, size), np.int64)
        self.grants: list[np.ndarray] = []
        self._windows = [(at, table) for at, table in enumerate(spec.tables) if table.window]

    @property
    def free_columns(self) -> int:
        return self.pool.num_free // len(self.blocks)

    def shortfall(self, rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return np.maximum(blocks_for(lengths) - self.capacity[rows] // BLOCK_SIZE, 0)

    def start(self, rows: np.ndarray, columns: np.ndarray) -> None:
        """The rows hold nothing yet, and get blocks of their own from these columns on."""
        self.blocks[:, rows, : columns.max(initial=0)] = NONE
        self.capacity[rows] = columns * BLOCK_SIZE

    def extend(self, rows: np.ndarray, lengths: np.ndarray) -> None:
        """The caller has checked `free_columns`."""
        counts = self.shortfall(rows, lengths)
        which, offsets = np.nonzero(np.arange(counts.max(initial=0)) < counts[:, None])
        if len(which):
            new = self.pool.allocate(len(self.blocks) * len(which)).reshape(len(self.blocks), -1)
            self._grant(rows[which], self.capacity[rows[which]] // BLOCK_SIZE + offsets, new)
            self.capacity[rows] += counts * BLOCK_SIZE
            self.num_new_columns[rows] += counts

    def share(self, rows: np.ndarray, blocks: np.ndarray) -> None:
        """Makes `[tables, n]` blocks the first columns of each row."""
        if width := blocks.shape[1]:
            self.pool.retain(blocks[blocks != NONE], len(rows))
            columns = np.tile(np.arange(width), len(rows))
            self._grant(rows.repeat(width), columns, np.tile(blocks, len(rows)))

    def fill(self, row: int, length: int) -> None:
        """Gives a new row the blocks that it would hold once it had computed that many tokens."""
        is_held = self.spec.within_reach(length, blocks_for(length))
        blocks = np.full(is_held.shape, NONE, np.int32)
        blocks[is_held] = self.pool.allocate(int(is_held.sum()))
        columns = np.arange(blocks.shape[1])
        self._grant(np.full_like(columns, row), columns, blocks)
        self.capacity[row] = len(columns) * BLOCK_SIZE
        self.num_new_columns[row] += len(columns)

    def context_of(self, row: int, length: int) -> np.ndarray:
        """The blocks that the token after that many reads."""
        width = blocks_for(length)
        return self.blocks[:, row, :width][self.spec.within_reach(length, width)]

    def slide(self, rows: np.ndarray, positions: np.ndarray) -> None:
        """Frees what no token from these positions on can read."""
        for table, reach in self._windows:
            firsts = reach.first_block(positions)
            self._free(table, rows, np.arange(firsts.max(initial=0)) < firsts[:, None])

    def keep_only(self, rows: np.ndarray, read: np.ndarray) -> None:
        """`read` holds the first columns of the live beams' tables."""
        for table, own in enumerate(read):
            self._free(table, rows, ~np.isin(self.blocks[table, rows, : own.shape[1]], own))

    def release(self, rows: np.ndarray) -> None:
        counts = self.capacity[rows] // BLOCK_SIZE
        for table in range(len(self.blocks)):
            self._free(table, rows, np.arange(counts.max()) < counts[:, None])

    def remember(self, row: int, hashes: Sequence[bytes], first: int = 0) -> None:
        """Names the row's full blocks from that column on, for later requests."""
        for table, blocks in enumerate(self.blocks[:, row, first : len(hashes)].tolist()):
            for prefix, block in zip(hashes[first:], blocks, strict=False):
                if block != NONE:
                    self.pool.remember((table, prefix), block)

    def find_prefixes(self, hashes: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The known blocks of a prompt, and each number of them from which a row could go on."""
        found: list[list[int]] = []
        for table, reach in enumerate(self.spec.tables):
            found.append([])
            for prefix in hashes:
                if (block := self.pool.find((table, prefix))) is None and not reach.window:
                    break
                found[-1].append(NONE if block is None else block)
            hashes = hashes[: len(found[-1])]
        blocks = np.array([each[: len(hashes)] for each in found], np.int32)
        counts = np.arange(len(hashes) + 1)
        for table, reach in self._windows:
            missing = np.append(0, (blocks[table] == NONE).cumsum())
            counts = counts[missing[counts] == missing[reach.first_block(counts * BLOCK_SIZE)]]
        return blocks, counts

    def _grant(self, rows: np.ndarray, columns: np.ndarray, blocks: np.ndarray) -> None:
        self.blocks[:, rows, columns] = blocks
        self.grants.append(np.vstack([rows, columns, np.maximum(blocks, 0)]))

    def _free(self, table: int, rows: np.ndarray, is_done: np.ndarray) -> None:
        held = self.blocks[table, rows, : is_done.shape[1]]
        self.pool.release(held[is_done & (held != NONE)])
        self.blocks[table, rows, : is_done.shape[1]] = np.where(is_done, NONE, held)
