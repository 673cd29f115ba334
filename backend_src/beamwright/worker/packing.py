"""Gathers a step's inputs from the row table, on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from beamwright.engine_config import BLOCK_SIZE
from beamwright.kernels.interface import AttentionBatch, StateBatch
from beamwright.models.step_inputs import StepInputs
from beamwright.scheduling.block_pool import blocks_for
from beamwright.worker.rows import RowTable
from beamwright.worker.sources import cross_attention_batch
from beamwright.worker.wide_beams import WideBeams


class Packing:
    """Some rows' new tokens side by side. It serves every step with the same rows and counts."""

    def __init__(
        self,
        table: RowTable,
        rows: np.ndarray,
        counts: np.ndarray,
        logit_rows: np.ndarray | None,
        wide_runs: Sequence[range] = (),
    ) -> None:
        self._wide = WideBeams(table, rows, wide_runs) if wide_runs else None
        self._table, self._most_tokens = table, int(counts.max())
        starts = np.concatenate([[0], counts.cumsum()])
        self.rows, self._counts = table.upload([rows, counts])
        self._query_starts = table.upload(starts, np.int32)
        self._logit_rows = None if logit_rows is None else table.upload(logit_rows)
        entries = np.arange(len(rows)).repeat(counts)
        owners, offsets = rows[entries], np.arange(starts[-1]) - starts[entries]
        by_token = table.upload([entries, offsets, owners * table.tokens.shape[1]])
        self._entries, self._offsets, self._token_bases = by_token
        self._block_bases = table.upload(table.table_bases + owners * table.blocks.shape[2])
        adapter_ids, ropes = table.adapter_ids[owners], table.ropes[owners]
        self._adapter_ids = table.upload(adapter_ids, np.int32) if adapter_ids.any() else None
        self._has_long_rope = table.upload(ropes > 1, np.bool_) if ropes.any() else None
        self._sources, self._cross_attention = [], None
        if table.source_blocks:
            self._sources = [each for row in rows if (each := table.settings[row].source)]
            blocks = [table.source_blocks[row] for row in rows]
            self._cross_attention = cross_attention_batch(
                self._sources, blocks, starts, table.device
            )
        if table.has_states:
            sizes = table.ring_sizes[rows]
            self._ring_sizes = table.upload(sizes)
            self._is_kept = table.upload(offsets >= (counts - sizes)[entries], np.bool_)

    def inputs(self, starts: Tensor, longest: int) -> StepInputs:
        """`starts` holds each row's first position, and `longest` bounds the contexts."""
        table, lengths = self._table, (starts + self._counts).int()
        positions = starts if self._most_tokens == 1 else starts.take(self._entries) + self._offsets
        blocks = table.blocks.take(self._block_bases + positions // BLOCK_SIZE)
        rows = self._wide.table_rows if self._wide else self.rows
        attention = [
            AttentionBatch(self._query_starts, lengths, each, self._most_tokens, longest)
            for each in table.blocks[:, :, : blocks_for(longest)].index_select(1, rows).unbind()
        ]
        if self._wide:
            for batch, beams in zip(attention, self._wide.by_table(starts), strict=True):
                batch.beams = beams
        return StepInputs(
            token_ids=table.tokens.take(self._token_bases + positions),
            positions=positions,
            logit_rows=self._logit_rows,
            slots=torch.add(positions % BLOCK_SIZE, blocks, alpha=BLOCK_SIZE).unbind(),
            attention=attention,
            states=self._states(starts, positions) if table.has_states else None,
            has_long_rope=self._has_long_rope,
            adapter_ids=self._adapter_ids,
            cross_attention=self._cross_attention,
            sources=self._sources,
        )

    def _states(self, starts: Tensor, positions: Tensor) -> StateBatch:
        rings, sizes, entries = self._table.rings, self._ring_sizes, self._entries
        reads = rings[self.rows, starts % sizes].masked_fill_(starts == 0, -1)
        writes = rings[self.rows.take(entries), (positions + 1) % sizes.take(entries)]
        return StateBatch(self._query_starts, entries, reads, writes.where(self._is_kept, -1))
