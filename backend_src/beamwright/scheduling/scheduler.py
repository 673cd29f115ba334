"""Admits groups, plans steps, and preempts the least important group whole when blocks run out."""

import time
from collections import deque
from collections.abc import Iterator
from operator import attrgetter

import numpy as np

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.block_pool import extend_hashes
from beamwright.scheduling.cache_spec import CacheSpec
from beamwright.scheduling.group import Group
from beamwright.scheduling.ledger import RowLedger
from beamwright.scheduling.placement import Placement
from beamwright.scheduling.plan import Join
from beamwright.scheduling.step import Step, context_of
from beamwright.scheduling.waiting import WaitingLine


class Scheduler:
    """Every group must fit the pool and the batch alone, so that the first always advances."""

    def __init__(self, spec: CacheSpec, max_rows: int, max_tokens: int, max_seq_len: int) -> None:
        self.ledger = RowLedger(spec, max_rows, max_seq_len)
        self.pool = self.ledger.tables.pool
        self.waiting = WaitingLine()
        self.running: dict[Group, None] = {}
        self.num_steps = self.num_preemptions = self.num_reused_blocks = 0
        self._max_tokens = max_tokens
        self._visited: dict[Group, None] = {}
        """Searches, and groups at their prompts. The other running groups are only rows."""
        self._num_speculating = 0
        self._suspects: deque[Group] = deque()

    def remove(self, group: Group) -> None:
        self.waiting.may_move = True
        if group in self._suspects:
            self._suspects.remove(group)
        if group not in self.running:
            self.waiting.groups.remove(group)
            return
        del self.running[group]
        self._visited.pop(group, None)
        self._num_speculating -= bool(group.settings.most_drafts)
        if group.settings.sampling.num_sequences == 1 and not group.is_search:
            self._remember_output(group)
        self.ledger.give_up(group.rows)
        group.source_blocks.release(self.pool)
        group.rows, group.fork = group.rows[:0], None

    def end_sequence(self, group: Group, row: int) -> None:
        """Frees the row of one of several sequences, while the others go on."""
        self.ledger.give_up(np.array([row]))
        group.rows, self.waiting.may_move = group.rows[group.rows != row], True
        group.num_rows = group.num_live = len(group.rows)

    def free_dead_beams(self, group: Group, read: np.ndarray) -> None:
        self.ledger.tables.keep_only(group.rows, read)
        self.waiting.may_move = True

    def forget_prefixes(self) -> None:
        self.pool.forget_prefixes()
        if self.ledger.states:
            self.ledger.states.pool.forget_prefixes()

    def preempt(self) -> None:
        self._requeue(max(self.running, key=attrgetter("order")))
        self.num_preemptions += 1

    def try_alone(self, groups: list[Group]) -> None:
        """Runs each group alone after their step has failed.

        States are rebuilt, since that step may have advanced them.
        """
        for group in groups:
            if self.ledger.states or group.source_blocks.must_encode:
                self._requeue(group)
        self._suspects.extend(groups)

    def switch_ropes(self, short_until: int) -> None:
        """Starts again the groups that have outgrown LongRoPE's short range."""
        for row in (self.ledger.known == short_until + 1).nonzero()[0].tolist():
            group = self.ledger.owners.get(row)
            if group and not group.has_long_rope:
                self._requeue(group)

    def schedule(self) -> Step | None:
        """The next step, if there is work. `record_launch` follows, unless the step fails."""
        ledger, preemptions_before = self.ledger, self.num_preemptions
        only = self._suspects.popleft() if self._suspects else None
        is_ready = self._grow_rows(only)
        decoding = (is_ready & ledger.draws).nonzero()[0]
        step = Step(self.num_steps + 1, ledger, self._max_tokens - len(decoding), decoding)
        at_prompts = []
        for group in self._visited:
            if is_ready[leader := group.rows[0]]:
                step.add(group)
            elif only in (None, group) and not ledger.decodes_until[leader]:
                at_prompts.append(group)
        for group in at_prompts:
            if step.tokens_left:
                step.add(group)
        joins, imports = [], []
        for group in (
            self._starters(step, only) if self.num_preemptions == preemptions_before else ()
        ):
            joins.append(self._admit(group, step.number))
            if group.imported is not None:
                imports.append((context_of(ledger, group), group.imported))
            group.imported = None
            step.add(group)
            if group.source_blocks.must_encode:
                # An encoder cannot run in chunks, so the last one may overdraw the budget.
                step.tokens_left = max(step.tokens_left - group.num_input_tokens, 0)
        if not (len(decoding) or step.works):
            if at_prompts:
                self.preempt()
            return None
        if only and step.works and not step.works[0].reaches_end and ledger.states:
            self._suspects.appendleft(only)
        plan = step.lay_out(with_drafts=self._num_speculating > 0)
        plan.joins, plan.imports = joins, imports
        plan.leaves, plan.grants = ledger.leaves, ledger.tables.grants
        ledger.leaves, ledger.tables.grants, self.num_steps = [], [], step.number
        return step

    def record_launch(self, step: Step) -> None:
        """Counts the step as done, so that the next can be planned while it runs."""
        ledger, plan = self.ledger, step.plan
        drawing = plan.rows[: len(plan.num_draws)]
        ledger.known[drawing] += plan.num_draws
        if plan.next_drafts is not None:
            ledger.made_drafts[drawing] = plan.next_drafts
        for work in step.works:
            group = work.group
            if group not in self.running:
                continue
            if work.search:
                ledger.known[group.rows] += 1
                group.num_live = work.search.width
            if ledger.decodes_until[leader := group.rows[0]]:
                continue
            ledger.computed[work.rows] += work.counts
            if group.source_blocks.must_encode:
                group.source_blocks.remember(self.pool)
            if work.rows[0] == leader:
                full = group.block_hashes[: ledger.computed[leader] // BLOCK_SIZE]
                ledger.tables.remember(leader, full, work.starts[0] // BLOCK_SIZE)
            ledger.tables.slide(work.rows, ledger.computed[work.rows])
            if work.reaches_end:
                ledger.decodes_until[group.rows] = ledger.limit[leader]
                if not group.is_search:
                    del self._visited[group]

    def _requeue(self, group: Group) -> None:
        group.collect()
        self.remove(group)
        length = group.prompt_length + len(group.live_sequences()[0][0])
        if 0 < group.settings.short_rope_until < length and not group.has_long_rope:
            group.hash_prompt(length)
        self.waiting.add(group)

    def _remember_output(self, group: Group) -> None:
        """Lets its own resumption, or a chat's next turn, reuse a lone sequence's blocks."""
        (generated,), row = group.live_sequences()[0], group.rows[0]
        if group.cache_salt is not None and len(generated) > 1 and self.ledger.decodes_until[row]:
            tokens = np.append(group.settings.prompt, np.array(generated[:-1], np.int32))
            extend_hashes(group.block_hashes, tokens, group.cache_salt)
            self.ledger.tables.remember(row, group.block_hashes)

    def _grow_rows(self, only: Group | None) -> np.ndarray:
        """Which rows can decode. Each of them then has a block for its next token."""
        ledger, tables = self.ledger, self.ledger.tables
        while True:
            is_ready = ledger.known < ledger.decodes_until
            if only is not None:
                is_ready &= np.isin(np.arange(len(is_ready)), only.rows)
            short = (is_ready & (ledger.known > tables.capacity)).nonzero()[0]
            if not len(short):
                return is_ready
            # Drafts that are still being checked may yet be taken back.
            tables.slide(short, ledger.known[short] - 1 - ledger.most_drafts[short])
            if len(short) <= tables.free_columns:
                tables.extend(short, ledger.known[short])
                return is_ready
            self.preempt()

    def _steps_left(self, admitted_before: float) -> int:
        rows = [row for g in self.running if g.admitted_at < admitted_before for row in g.rows]
        return int((self.ledger.limit[rows] - self.ledger.known[rows]).max(initial=0))

    def _starters(self, step: Step, only: Group | None) -> Iterator[Group]:
        if only and only not in self.running and self._fits(only):
            self.waiting.groups.remove(only)
            yield only
        if not only and self.waiting.may_move and step.tokens_left and self.ledger.free:
            for group in self.waiting.starters(self._fits, self._steps_left):
                yield group
                if not (step.tokens_left and self.ledger.free):
                    return

    def _fits(self, group: Group) -> bool:
        return group.num_rows <= len(self.ledger.free) and Placement(self.ledger, group).fits()

    def _admit(self, group: Group, step: int) -> Join:
        placement, metrics = Placement(self.ledger, group), group.metrics
        if not metrics.first_scheduled_time_ns:
            metrics.first_scheduled_time_ns = time.monotonic_ns()
            metrics.kv_cache_reused_blocks = placement.num_cached
            self.num_reused_blocks += placement.num_cached
        self.running[group] = self._visited[group] = None
        self._num_speculating += bool(group.settings.most_drafts)
        return placement.join(step)
