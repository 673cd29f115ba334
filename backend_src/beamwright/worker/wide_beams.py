"""A wide search's way through the cache: its prompt is read once, and its forks may copy nothing.

A beam of a short search writes each token into its own row's block, where it stays. A fork then
only hands on a list of the rows that wrote a beam's tokens: its ancestors.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from beamwright.engine_config import ANCESTOR_SPAN, BLOCK_SIZE
from beamwright.kernels.interface import MOST_BEAM_READERS, Beams
from beamwright.scheduling.plan import Search
from beamwright.worker.rows import RowTable


class WideBeams:
    """The wide searches of a step. It is reused while steps have the same entries."""

    def __init__(self, table: RowTable, rows: np.ndarray, runs: Sequence[range]) -> None:
        self._table, readers, shared = table, np.ones_like(rows), np.zeros_like(rows)
        has_ancestors, table_rows = np.zeros(len(rows), np.bool_), rows.copy()
        for run in runs:
            settings, readers[run] = table.settings[rows[run[0]]], 0
            firsts = np.array(run[::MOST_BEAM_READERS])
            readers[firsts] = np.minimum(run.stop - firsts, MOST_BEAM_READERS)
            shared[run] = len(settings.prompt) // BLOCK_SIZE * BLOCK_SIZE
            if settings.traces_ancestors:
                has_ancestors[run], table_rows[run] = True, table.leaders[rows[run[0]]]
        self.table_rows, self._shared, self._rows = table.upload([table_rows, shared, rows])
        """Where forks copy nothing, only a search's first row lists the prompt's blocks."""
        self._readers = table.upload(readers, np.int32)
        self._has_ancestors = table.upload(has_ancestors[:, None], np.bool_)
        self._offsets = torch.arange(ANCESTOR_SPAN, device=table.device)

    def by_table(self, starts: Tensor) -> list[Beams]:
        blocks = self._table.blocks
        # A search's first step may still compute the last token of the prompt's full blocks.
        shared = torch.minimum(self._shared, starts - starts % BLOCK_SIZE)
        columns = ((shared[:, None] + self._offsets) // BLOCK_SIZE).clamp_(max=blocks.shape[2] - 1)
        ancestors = blocks[:, self._table.ancestors[self._rows], columns]
        lengths = shared.int()
        return [
            Beams(self._readers, lengths, each) for each in ancestors.where(self._has_ancestors, -1)
        ]


def wide_runs(
    table: RowTable, rows: np.ndarray, counts: np.ndarray, first: int, searches: Sequence[Search]
) -> Iterator[range]:
    """Neighbouring entries that are beams of one wide search, and bring one token each.

    The searches' entries start at `first`. After a preemption, a beam brings all its tokens.
    """
    for search in searches:
        if table.settings[rows[first]].is_wide:
            is_single = np.pad(counts[first : first + search.num_beams] == 1, 1)
            edges = first + np.diff(is_single).nonzero()[0]
            yield from map(range, edges[::2], edges[1::2])
        first += search.num_beams
