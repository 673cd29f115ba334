"""All that the scheduler knows of a model's cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.block_pool import blocks_for


class Reach(NamedTuple):
    """How far back a layer attends."""

    window: int = 0
    is_chunked: bool = False

    def first_block(self, positions: np.ndarray) -> np.ndarray:
        """The oldest that tokens from these positions on can read."""
        if not self.window:
            return np.zeros_like(positions)
        seen = positions % self.window if self.is_chunked else self.window - 1
        return np.maximum(positions - seen, 0) // BLOCK_SIZE


WHOLE_CONTEXT = Reach()


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    tables: tuple[Reach, ...] = (WHOLE_CONTEXT,)
    """A sequence has these block tables, each for some layers. All draw on the same blocks."""
    num_blocks: int
    num_slots: int = 0
    """A slot holds one sequence's state in all recurrent and convolution layers."""

    @property
    def has_windows(self) -> bool:
        return any(table.window for table in self.tables)

    def within_reach(self, position: int, width: int) -> np.ndarray:
        """`[tables, width]`: the columns that tokens from this position on can read."""
        firsts = [table.first_block(np.array([position])) for table in self.tables]
        return np.arange(width) >= np.stack(firsts)

    def blocks_needed(self, shared: int, own: Sequence[int], drafts: int = 0) -> int:
        """The least with which sequences reach lengths of `shared + own[i]` blocks."""
        total = 0
        for window, _ in self.tables:
            # A window may straddle a block, and the next block is taken before one is freed.
            most = blocks_for(window + drafts) + 2 if window else shared + max(own)
            apart = sum(min(shared + each, most) for each in own)
            total += min(apart, min(shared, most) + sum(min(each, most) for each in own))
        return total
