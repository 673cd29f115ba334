"""The row table: each running sequence's tokens and blocks, from which steps are gathered."""

import numpy as np
import torch
from torch import Tensor

from beamwright.engine_config import ANCESTOR_SPAN, BLOCK_SIZE
from beamwright.kernels.reference.noise import mix_seed
from beamwright.kernels.transfers import upload
from beamwright.limits import MAX_DRAFT_TOKENS
from beamwright.models.caches.paged import untouched_zeros
from beamwright.scheduling.block_pool import blocks_for
from beamwright.scheduling.cache_spec import CacheSpec
from beamwright.scheduling.plan import Children, Join, RowSettings


class RowTable:
    def __init__(self, spec: CacheSpec, size: int, max_seq_len: int, device: torch.device) -> None:
        self.device, self.has_states = device, spec.num_slots > 0
        width = max_seq_len + MAX_DRAFT_TOKENS + 1
        self.tokens = untouched_zeros((size, width), torch.int64, device)
        """A row's drafts follow its last token."""
        self.lengths = torch.zeros(size, dtype=torch.int64, device=device)
        shape = len(spec.tables), size, blocks_for(max_seq_len)
        self.blocks = untouched_zeros(shape, torch.int32, device)
        self.table_bases = np.arange(len(spec.tables))[:, None] * self.blocks.stride(0)
        self._table_bases = self.upload(self.table_bases)
        self.rings = torch.zeros(size, MAX_DRAFT_TOKENS + 1, dtype=torch.int64, device=device)
        """Each row's state slots, as `scheduling.state_slots` describes them."""
        self.granted_slots: dict[int, list[int]] = {}
        self.beam_scores = torch.zeros(size, dtype=torch.float64, device=device)
        self.nodes = torch.zeros(size, dtype=torch.int64, device=device)
        """Where each beam stands in its trie."""
        self.ancestors = torch.zeros(size, ANCESTOR_SPAN, dtype=torch.int64, device=device)
        """The row that wrote each of a beam's positions from `_ancestry_starts` on."""
        self._ancestry_starts = torch.zeros_like(self.lengths)
        self.settings: dict[int, RowSettings] = {}
        self.source_blocks: dict[int, np.ndarray] = {}
        self.rows_by_first: dict[int, np.ndarray] = {}
        """All of a request's rows, by its first."""
        self.seeds, self.adapter_ids, self.most_drafts = np.zeros((3, size), np.int64)
        self.ring_sizes, self.leaders = np.zeros((2, size), np.int64)
        self.ropes = np.zeros(size, np.int64)
        """0 without LongRoPE, 1 for its short positions and 2 for its long ones."""

    def upload(self, values: object, dtype: type[np.generic] = np.int64) -> Tensor:
        return upload(values, dtype, self.device)

    def join(self, join: Join) -> None:
        settings, rows, start = join.settings, self.upload(join.rows), len(join.settings.prompt)
        lengths = np.resize(list(map(len, join.generated)), len(rows))
        rest = np.zeros((len(rows), lengths.max() + len(settings.given_drafts)), np.int64)
        rest[:, : len(settings.given_drafts)] = settings.given_drafts
        for row, generated in zip(rest, join.generated, strict=False):
            row[: len(generated)] = generated
        self.tokens[rows, :start] = self.upload(settings.prompt)
        self.tokens[rows, start : start + rest.shape[1]] = self.upload(rest)
        self.lengths[rows] = self.upload(start + lengths)
        if join.state_slots is not None:
            self.rings[rows, : settings.ring_size] = self.upload(join.state_slots)
            self.ring_sizes[join.rows] = settings.ring_size
            self.granted_slots.update(
                zip(join.rows.tolist(), join.state_slots.tolist(), strict=True)
            )
        self.ropes[join.rows] = bool(settings.short_rope_until) + join.has_long_rope
        self.beam_scores[rows[: len(join.beam_scores)]] = self.upload(join.beam_scores, np.float64)
        if settings.choices and settings.trie_on_device:
            nodes = list(map(settings.choices.trie.walk, join.generated))
            self.nodes[rows] = self.upload(np.resize(nodes, len(rows)))
        if settings.traces_ancestors:
            self.ancestors[rows] = rows[:, None]
            self._ancestry_starts.index_fill_(0, rows, start - start % BLOCK_SIZE)
        self.rows_by_first[int(join.rows[0])], self.leaders[join.rows] = join.rows, join.rows[0]
        self.settings.update(dict.fromkeys(join.rows.tolist(), settings))
        if settings.source:
            self.source_blocks.update(dict.fromkeys(join.rows.tolist(), join.source_blocks))
        self.adapter_ids[join.rows] = settings.adapter_id
        self.most_drafts[join.rows] = settings.most_drafts
        for row, index in zip(join.rows, join.indices, strict=False):
            self.seeds[row] = mix_seed(settings.seed + index)

    def grant(self, grants: np.ndarray) -> None:
        granted = self.upload(grants)
        self.blocks[:, granted[0], granted[1]] = granted[2:].int()

    def put_drafts(self, rows: Tensor, drafts: Tensor) -> None:
        self.tokens[self.draft_entries(rows, drafts.shape[1])] = drafts

    def draft_entries(self, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return rows[:, None], self.lengths[rows, None] + torch.arange(count, device=self.device)

    def fork(
        self, rows: Tensor, children: Children, span: slice, traces_ancestors: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """Puts each search's new beams in its rows. Returns the blocks and the states to copy.

        Beams differ only within `span`. They share full blocks. A parent's partial block and its
        state pass to its first child, and each other child copies them into those of a beam that
        has none. Beams that trace their ancestors leave all blocks where they are.
        """
        places = torch.arange(rows.numel(), device=self.device)
        parents = (children.parents + places.view_as(rows)[:, :1]).flatten()
        rows, scores = rows.flatten(), children.scores.flatten()
        lengths, sources, is_live = self.lengths.take(rows), rows.take(parents), scores > -torch.inf
        self.tokens[:, span].index_copy_(0, rows, self.tokens[:, span].index_select(0, sources))
        self.tokens.put_(rows * self.tokens.shape[1] + lengths, children.tokens)
        self.lengths.put_(rows, lengths + 1)
        self.beam_scores.put_(rows, scores)
        if children.nodes is not None:
            self.nodes.put_(rows, children.nodes)
        blocks = states = None
        if self.has_states or not traces_ancestors:
            donors = _donors(parents, places)
        if traces_ancestors:
            offsets = torch.arange(ANCESTOR_SPAN, device=self.device)
            is_past = offsets < (lengths - self._ancestry_starts.take(rows))[:, None]
            self.ancestors[rows] = self.ancestors[sources].where(is_past, rows[:, None])
        else:
            columns = rows * self.blocks.shape[2] + (lengths - 1) // BLOCK_SIZE
            tails = self.blocks.take(entries := self._table_bases + columns)
            own = tails.index_select(1, torch.where(lengths % BLOCK_SIZE == 0, parents, donors))
            tables = self.blocks[:, :, : blocks_for(span.stop)]
            tables.index_copy_(1, rows, tables.index_select(1, sources))
            self.blocks.put_(entries, own)
            blocks = _copies(tails.index_select(1, parents), own, is_live)
        if self.has_states:
            slots = self.rings[rows, 0]
            self.rings[rows, 0] = own = slots.take(donors)
            states = _copies(slots.take(parents), own, is_live)
        return blocks, states


def _donors(parents: Tensor, places: Tensor) -> Tensor:
    """For each child: its parent if it is the first, or else a beam that has no child."""
    count = len(places)
    first_children = torch.full_like(places, count).scatter_reduce_(0, parents, places, "amin")
    inherits, is_childless = first_children.take(parents) == places, first_children == count
    spares = places.new_zeros(count + 1)
    spares.scatter_(0, is_childless.cumsum(0) * is_childless, places)
    return torch.where(inherits, parents, spares.take((~inherits).cumsum(0)))


def _copies(sources: Tensor, targets: Tensor, is_live: Tensor) -> Tensor:
    return torch.stack([sources.where(is_live, targets), targets], -1).view(-1, 2).long()
