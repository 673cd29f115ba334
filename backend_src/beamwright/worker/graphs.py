"""Decode steps replayed as CUDA graphs, one for each bucket of batch sizes."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from beamwright.engine_config import ANCESTOR_SPAN, BLOCK_SIZE
from beamwright.kernels.interface import AttentionBatch, Beams, StateBatch
from beamwright.models.step_inputs import StepInputs
from beamwright.scheduling.block_pool import blocks_for
from beamwright.worker.capture import Work, record_graph
from beamwright.worker.sources import MOST_READERS

Forward = Callable[[StepInputs, Tensor | None], Tensor]
"""A step, and the address of each token's adapter if any has one."""

_BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))
"""Batch sizes that get a graph.

Past the last, launches are too small a part of a step to be worth a graph's memory.
"""


class DecodeGraphs:
    """The graphs, and the buffers that they all read and write. A step is padded to its bucket.

    A padding row has no adapter, sees one cache entry and writes none. Steps with adapters or
    wide beams have graphs of their own, so that the others pay nothing for them.
    """

    @torch.inference_mode()
    def __init__(
        self,
        forward: Forward,
        device: torch.device,
        *,
        max_batch_size: int,
        max_seq_len: int,
        vocab_size: int,
        num_tables: int = 1,
        has_long_rope: bool = False,
        longest_source: int = 0,
    ) -> None:
        self.buckets = sorted({min(bucket, max_batch_size) for bucket in _BUCKETS})
        self.device, self.max_seq_len, self.vocab_size = device, max_seq_len, vocab_size
        self._forward = forward
        rows, width = self.buckets[-1], math.ceil(max_seq_len / BLOCK_SIZE)
        self._token_ids = torch.zeros(rows, dtype=torch.int64, device=device)
        self._positions = torch.zeros_like(self._token_ids)
        self._adapters = torch.zeros_like(self._token_ids)
        self._targets = self._token_ids.new_full((num_tables + 2, rows), -1)
        """Each table's cache slots, then the state slots that are read and written."""
        self._owners = torch.arange(rows, device=device)
        self._has_long_rope = self._token_ids.bool() if has_long_rope else None
        self._query_starts = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._context_lengths = torch.ones(rows, dtype=torch.int32, device=device)
        self._block_tables = torch.zeros(num_tables, rows, width, dtype=torch.int32, device=device)
        self._readers = torch.ones_like(self._context_lengths)
        self._shared_lengths = torch.zeros_like(self._context_lengths)
        self._ancestors = self._block_tables.new_full((num_tables, rows, ANCESTOR_SPAN), -1)
        self.longest_source = longest_source
        self._source_starts = torch.zeros_like(self._query_starts)
        """A source's readers are one sequence. Those that are left over have no token."""
        self._source_lengths = torch.ones_like(self._context_lengths)
        self._source_blocks = self._block_tables.new_zeros(rows, blocks_for(longest_source))
        self._logits = torch.empty(rows, vocab_size, dtype=torch.float32, device=device)
        self._num_filled = 0
        self._replays: dict[tuple[int, bool, bool], Work] = {}
        with torch.cuda.device(device):
            self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    @torch.inference_mode()
    def capture(self, bucket: int, has_adapters: bool, has_beams: bool = False) -> None:
        # A capture begins with a trial run, which must move no state on.
        self._pad_from(0)
        self._source_starts.zero_()
        self._clear_beams()
        with torch.cuda.device(self.device):
            work = partial(self.run_eagerly, *(key := (bucket, has_adapters, has_beams)))
            self._replays[key] = record_graph(self._stream, self._pool, work)

    @torch.inference_mode()
    def run_eagerly(self, rows: int, has_adapters: bool = False, has_beams: bool = False) -> None:
        """What the graph of that many rows records."""
        starts, lengths = self._query_starts[: rows + 1], self._context_lengths[:rows]
        *slots, reads, writes = self._targets[:, :rows]
        step = StepInputs(
            token_ids=self._token_ids[:rows],
            positions=self._positions[:rows],
            logit_rows=None,
            slots=slots,
            attention=[
                AttentionBatch(starts, lengths, table[:rows], 1, self.max_seq_len)
                for table in self._block_tables
            ],
            states=StateBatch(starts, self._owners[:rows], reads, writes),
            has_long_rope=None if self._has_long_rope is None else self._has_long_rope[:rows],
        )
        if has_beams:
            readers, shared_lengths = self._readers[:rows], self._shared_lengths[:rows]
            for batch, ancestors in zip(step.attention, self._ancestors, strict=True):
                batch.beams = Beams(readers, shared_lengths, ancestors[:rows])
        if self.longest_source:
            step.cross_attention = AttentionBatch(
                self._source_starts[: rows + 1],
                self._source_lengths[:rows],
                self._source_blocks[:rows],
                MOST_READERS,
                self.longest_source,
                is_causal=False,
            )
        adapters = self._adapters[:rows] if has_adapters else None
        self._logits[:rows].copy_(self._forward(step, adapters))

    def covers(self, step: StepInputs) -> bool:
        """Whether each sequence brings one token, which is not a row of a prompt table."""
        rows, attention = step.token_ids.shape[0], step.attention[0]
        is_decode = attention.max_query_length == 1 and rows == attention.context_lengths.shape[0]
        return is_decode and rows <= self.buckets[-1] and not step.given_embeddings

    @torch.inference_mode()
    def replay(self, step: StepInputs, adapters: Tensor | None = None) -> Tensor:
        """The logits of a covered step. The next replay overwrites them."""
        rows = step.token_ids.shape[0]
        bucket = self.buckets[bisect_left(self.buckets, rows)]
        key = bucket, adapters is not None, step.attention[0].beams is not None
        if key not in self._replays:
            self.capture(*key)
        self._fill(rows, step, adapters)
        self._replays[key]()
        return self._logits[:rows] if step.logit_rows is None else self._logits[step.logit_rows]

    def _pad_from(self, rows: int) -> None:
        if rows < self._num_filled:
            # A padding row may keep an earlier step's token, position and blocks.
            self._targets[:, rows : self._num_filled].fill_(-1)
            self._context_lengths[rows : self._num_filled].fill_(1)
            self._adapters[rows : self._num_filled].zero_()
        self._num_filled = rows

    def _clear_beams(self) -> None:
        self._readers.fill_(1)
        self._shared_lengths.zero_()
        self._ancestors.fill_(-1)

    def _fill(self, rows: int, step: StepInputs, adapters: Tensor | None) -> None:
        self._pad_from(rows)
        self._token_ids[:rows].copy_(step.token_ids)
        self._positions[:rows].copy_(step.positions)
        self._context_lengths[:rows].copy_(step.attention[0].context_lengths)
        states = (step.states.reads, step.states.writes) if step.states else ()
        for buffer, targets in zip(self._targets, (*step.slots, *states), strict=False):
            buffer[:rows].copy_(targets)
        width = math.ceil(min(step.attention[0].max_context_length, self.max_seq_len) / BLOCK_SIZE)
        for buffer, batch in zip(self._block_tables, step.attention, strict=True):
            buffer[:rows, :width].copy_(batch.block_tables[:, :width])
        if beams := [batch.beams for batch in step.attention if batch.beams]:
            self._clear_beams()
            self._readers[:rows].copy_(beams[0].readers)
            self._shared_lengths[:rows].copy_(beams[0].shared_lengths)
            self._ancestors[:, :rows].copy_(torch.stack([each.ancestors for each in beams]))
        if self.longest_source and (cross := step.cross_attention):
            count, width = len(cross.block_tables), blocks_for(cross.max_context_length)
            self._source_starts.fill_(rows)[:count].copy_(cross.query_starts[:count])
            self._source_lengths[:count].copy_(cross.context_lengths)
            self._source_blocks[:count, :width].copy_(cross.block_tables[:, :width])
        if self._has_long_rope is not None:
            self._has_long_rope[:rows] = False if step.has_long_rope is None else step.has_long_rope
        if adapters is not None:
            self._adapters[:rows].copy_(adapters)
