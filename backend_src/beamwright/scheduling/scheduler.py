"""First come, first served. When blocks run out, the youngest group is preempted whole."""

import time
from array import array
from collections import Counter, OrderedDict
from typing import Generic

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.block_pool import BlockPool
from beamwright.scheduling.budget import TokenBudget
from beamwright.scheduling.sequence import SequenceGroup, SequenceT, blocks_for
from beamwright.scheduling.work import GroupWork


class Scheduler(Generic[SequenceT]):
    """Every group added must fit the pool and the batch alone; the oldest then always advances."""

    def __init__(self, pool: BlockPool, max_batch_size: int, max_num_tokens: int) -> None:
        self.pool = pool
        self.waiting: OrderedDict[SequenceGroup[SequenceT], None] = OrderedDict()
        self.running: list[SequenceGroup[SequenceT]] = []
        self.num_preemptions = 0
        self.num_reused_blocks = 0
        self._max_batch_size = max_batch_size
        self._max_num_tokens = max_num_tokens

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, group: SequenceGroup[SequenceT]) -> None:
        self.waiting[group] = None

    def remove(self, group: SequenceGroup[SequenceT]) -> None:
        if group in self.waiting:
            del self.waiting[group]
        else:
            self.running.remove(group)
            self._drop_cache(group)

    def replace_sequences(self, group: SequenceGroup[SequenceT], kept: list[SequenceT]) -> None:
        """Forks among `kept` come to hold their blocks; sequences left out give theirs up."""
        self.pool.retain(sequence.blocks for sequence in kept)
        self.pool.release(sequence.blocks for sequence in group.sequences)
        group.sequences = kept

    def preempt_youngest(self) -> None:
        group = self.running.pop()
        self._drop_cache(group)
        self.waiting[group] = None
        self.waiting.move_to_end(group, last=False)
        self.num_preemptions += 1

    def schedule(self) -> list[GroupWork[SequenceT]]:
        budget = TokenBudget(self._max_num_tokens, sum(len(g.sequences) for g in self.running))
        free_seats = self._max_batch_size - sum(group.seats for group in self.running)
        preemptions_before = self.num_preemptions
        works = []
        index = 0
        while budget.tokens > 0:
            if index == len(self.running):
                if self.num_preemptions > preemptions_before or not self._admit(free_seats):
                    break
                free_seats -= self.running[index].seats
            work = self._fit(index, budget)
            if work is None:
                break
            if work.spans:
                self._allocate(work)
                budget.spend(work)
                works.append(work)
            index += 1
        return works

    def record_computed(self, work: GroupWork[SequenceT]) -> None:
        """Called once the work's keys and values are in the cache, before tokens are added."""
        group = work.group
        for span in work.spans:
            sequence = span.sequence
            sequence.num_computed = min(span.stop, len(sequence.tokens))
            if group.cache_salt is not None:
                self.pool.cache_full_blocks(sequence, group.cache_salt)
        if group.prompt_logits_from is not None:
            reached = max(group.prompt_logits_from, work.spans[0].stop)
            group.prompt_logits_from = reached if reached < group.prompt_length else None
        group.num_imported = 0
        self._share_prompt(group)

    def _fit(self, index: int, budget: TokenBudget) -> GroupWork[SequenceT] | None:
        """Frees blocks for the group's work. `None` if the group itself had to give way."""
        group = self.running[index]
        work = budget.offer(group, with_drafts=True)
        if self._blocks_needed(work) > self.pool.num_free:
            work = budget.offer(group, with_drafts=False)
            while self._blocks_needed(work) > self.pool.num_free:
                self.preempt_youngest()
                if index == len(self.running):
                    return None
        return work

    def _blocks_needed(self, work: GroupWork[SequenceT]) -> int:
        needed = 0
        partial_blocks = []
        for span in work.spans:
            needed += max(blocks_for(span.stop) - len(span.sequence.blocks), 0)
            if span.start % BLOCK_SIZE:
                partial_blocks.append(span.sequence.blocks[span.start // BLOCK_SIZE])
        if len(partial_blocks) > 1:
            # Of the forks that write to one block, the last keeps it and the others copy it.
            needed += sum(count - 1 for count in Counter(partial_blocks).values())
        return needed

    def _allocate(self, work: GroupWork[SequenceT]) -> None:
        free_before = self.pool.num_free
        for span in work.spans:
            blocks, first = span.sequence.blocks, span.start // BLOCK_SIZE
            if first < len(blocks) and self.pool.is_shared(blocks[first]):
                source, blocks[first] = blocks[first], self.pool.allocate()
                work.block_copies.append((source, blocks[first]))
                self.pool.release([array("i", [source])])
            while len(blocks) < blocks_for(span.stop):
                blocks.append(self.pool.allocate())
        work.group.metrics.kv_cache_alloc_new_blocks += free_before - self.pool.num_free

    def _admit(self, free_seats: int) -> bool:
        """Starts the oldest waiting group, if everything it knows would fit the cache."""
        group = next(iter(self.waiting), None)
        if group is None or group.seats > free_seats:
            return False
        leader = group.sequences[0]
        cached, prefix_hash = self._find_prefix(group)
        shared = group.num_shared_blocks
        own = sum(blocks_for(group.required_length(s)) - shared for s in group.sequences)
        needed = shared + own - len(cached) + self.pool.count_idle(cached)
        # A block to grow into for each running sequence spares a preemption right away.
        headroom = sum(len(g.sequences) for g in self.running) + group.seats if self.running else 0
        if needed + headroom > self.pool.num_free:
            return False

        del self.waiting[group]
        self.running.append(group)
        self.pool.retain([cached])
        leader.blocks, leader.num_hashed_blocks = cached, len(cached)
        leader.num_computed, leader.prefix_hash = len(cached) * BLOCK_SIZE, prefix_hash
        if group.num_imported:
            leader.blocks.extend(
                self.pool.allocate() for _ in range(blocks_for(group.num_imported))
            )
            leader.num_computed = group.num_imported
        self._share_prompt(group)
        if not group.metrics.first_scheduled_time_ns:
            group.metrics.first_scheduled_time_ns = time.monotonic_ns()
            group.metrics.kv_cache_reused_blocks = len(cached)
            self.num_reused_blocks += len(cached)
        return True

    def _find_prefix(self, group: SequenceGroup[SequenceT]) -> tuple[array, bytes]:
        if group.cache_salt is None:
            return array("i"), b""
        tokens = group.sequences[0].tokens
        # Logits are not cached, so every position that must give some is computed.
        most = len(tokens) - 1 if group.prompt_logits_from is None else group.prompt_logits_from
        if len(group.sequences) > 1:
            most = group.prompt_length
        return self.pool.find_prefix(tokens, group.cache_salt, most)

    def _share_prompt(self, group: SequenceGroup[SequenceT]) -> None:
        """After a preemption, hands the recomputed prompt from the first sequence to the rest."""
        leader, shared = group.sequences[0], group.num_shared_blocks
        if group.sequences[-1].num_computed < leader.num_computed == shared * BLOCK_SIZE:
            for follower in group.sequences[1:]:
                follower.blocks, follower.num_computed = leader.blocks[:], leader.num_computed
                follower.num_hashed_blocks = leader.num_hashed_blocks
                follower.prefix_hash = leader.prefix_hash
            self.pool.retain(follower.blocks for follower in group.sequences[1:])

    def _drop_cache(self, group: SequenceGroup[SequenceT]) -> None:
        self.pool.release(sequence.blocks for sequence in group.sequences)
        for sequence in group.sequences:
            sequence.forget_cache()
