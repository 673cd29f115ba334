"""What a waiting group would find in the cache and take from it, if it started now."""

import numpy as np

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.block_tables import NONE
from beamwright.scheduling.group import Group, count_blocks, shared_length
from beamwright.scheduling.ledger import RowLedger
from beamwright.scheduling.plan import Join


class Placement:
    def __init__(self, ledger: RowLedger, group: Group) -> None:
        self._ledger, self._group, self._live = ledger, group, group.live_sequences()
        lengths = [group.prompt_length + len(each) for each in self._live[0]]
        # Logits are not cached, so every position that must give some is computed.
        most = group.scored_until if group.scored_until < group.prompt_length else lengths[0] - 1
        if group.num_rows > 1:
            most = min(most, shared_length(group.settings))
        self._lengths = lengths + lengths[:1] * (group.num_rows - len(lengths))
        hashes = group.block_hashes[: most // BLOCK_SIZE]
        blocks, counts = ledger.tables.find_prefixes(hashes)
        self.num_cached, self._saved, self._saves = int(counts[-1]), None, []
        if ledger.states:
            # States are saved where this prompt parts from earlier ones, and at its own end.
            self._saves = [self.num_cached * BLOCK_SIZE, len(hashes) * BLOCK_SIZE]
            saved = ((n, ledger.states.pool.find(hashes[n - 1])) for n in counts[:0:-1].tolist())
            # The saved state must outlast the handing out of the group's own slots.
            has_room = ledger.states.pool.num_free > group.num_rows * group.settings.ring_size
            usable = (each for each in saved if has_room and each[1] is not None)
            self.num_cached, self._saved = next(usable, (0, None))
        self._cached = blocks[:, : self.num_cached]
        if self.num_cached:
            is_read = ledger.tables.spec.within_reach(self.num_cached * BLOCK_SIZE, self.num_cached)
            self._cached = np.where(is_read, self._cached, NONE)

    def fits(self) -> bool:
        ledger, group, tables = self._ledger, self._group, self._ledger.tables
        settings, cached = group.settings, self._cached[self._cached != NONE].tolist()
        if ledger.states:
            spare = ledger.states.pool.num_free - group.num_rows * settings.ring_size
            if spare < 0:
                return False
        drafts = len(settings.given_drafts)
        shared, own = count_blocks(settings, [length + drafts for length in self._lengths])
        needed = tables.spec.blocks_needed(shared, own, drafts + settings.most_drafts)
        needed += group.source_blocks.count
        cached += group.source_blocks.cached(tables.pool)
        needed -= len(cached) - tables.pool.count_idle(cached)
        # A block for each row to grow into spares a preemption right away.
        headroom = len(ledger.owners) + group.num_rows if ledger.owners else 0
        return needed + headroom * len(tables.blocks) <= tables.pool.num_free

    def join(self, step: int) -> Join:
        """The first row starts from what is cached. The others get only their last blocks."""
        ledger, group, tables = self._ledger, self._group, self._ledger.tables
        settings, shared = group.settings, shared_length(group.settings)
        rows, group.num_live = ledger.take_rows(group, step), len(self._live[0])
        ledger.known[rows] = self._lengths
        limit = group.prompt_length + settings.max_new_tokens
        is_short = settings.short_rope_until and not group.has_long_rope
        ledger.limit[rows] = min(limit, settings.short_rope_until + 1) if is_short else limit
        starts = np.where(np.arange(len(rows)) < group.num_live, shared, self._lengths[0])
        starts[0] = self.num_cached * BLOCK_SIZE
        tables.start(rows, starts // BLOCK_SIZE)
        tables.share(rows[:1], self._cached)
        (source := group.source_blocks).take(tables.pool)
        if len(rows) > 1:
            tables.extend(rows, starts)
        if group.imported is not None:
            starts[0] = group.prompt_length - 1
            tables.fill(rows[0], int(starts[0]))
        ledger.computed[rows] = starts
        group.pauses = sorted(self._saves + [shared] * (group.num_live > 1))
        group.has_branched, slots = False, None
        if ledger.states:
            slots = ledger.states.take(rows, settings.ring_size, self._saved, int(starts[0]))
        encoded = source.held, source.must_encode
        return Join(rows, settings, slots, group.has_long_rope, *encoded, *self._live)
