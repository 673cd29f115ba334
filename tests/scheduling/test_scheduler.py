"""The scheduler against a pretend model, whose cache entry for a token is its whole prefix."""

import random

import pytest

from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling.block_pool import BlockPool
from beamwright.scheduling.scheduler import Scheduler
from beamwright.scheduling.sequence import SequenceGroup, TokenSequence, most_blocks_needed
from beamwright.scheduling.work import build_plan


class Simulation:
    def __init__(self, num_blocks, max_batch_size=8, max_num_tokens=40):
        self.scheduler = Scheduler(BlockPool(num_blocks), max_batch_size, max_num_tokens)
        self.limits = max_batch_size, max_num_tokens
        self.cache = [[None] * BLOCK_SIZE for _ in range(num_blocks)]
        self.num_computed_tokens = 0

    def add(self, prompt, **options):
        group = SequenceGroup(
            sequences=[TokenSequence(prompt)], prompt_length=len(prompt), **options
        )
        self.scheduler.add(group)
        return group

    def step(self):
        works = self.scheduler.schedule()
        plan = build_plan(works)
        assert len(plan.context_lengths) <= self.limits[0]
        assert len(plan.token_ids) <= self.limits[1]
        assert len(set(plan.slots.tolist())) == len(plan.slots)
        assert not set(plan.block_copies[:, 0]) & set(plan.block_copies[:, 1])
        self.num_computed_tokens += len(plan.token_ids)
        for source, destination in plan.block_copies:
            self.cache[destination] = list(self.cache[source])
        spans = [(work.group.cache_salt, span) for work in works for span in work.spans]
        texts = [(salt, *span.sequence.tokens, *span.sequence.drafts) for salt, span in spans]
        for text, first, last in zip(texts, plan.query_starts, plan.query_starts[1:], strict=False):
            for at in range(first, last):
                assert plan.token_ids[at] == text[plan.positions[at] + 1]
                block, offset = divmod(plan.slots[at], BLOCK_SIZE)
                self.cache[block][offset] = text[: plan.positions[at] + 2]
        for text, table, length in zip(texts, plan.block_tables, plan.context_lengths, strict=True):
            for position in range(length):
                entry = self.cache[table[position // BLOCK_SIZE]][position % BLOCK_SIZE]
                assert entry == text[: position + 2]
        for work in works:
            self.scheduler.record_computed(work)
        return [work.group for work in works if work.reaches_end]

    def extend(self, group, parents, tokens):
        children = [parent.fork() for parent in parents]
        for child, token in zip(children, tokens, strict=True):
            child.tokens.append(token)
            child.drafts = []
        self.scheduler.replace_sequences(group, children)


@pytest.mark.parametrize("seed", range(40))
def test_every_token_reads_its_own_prefix_and_no_block_leaks(seed):
    rng = random.Random(seed)
    simulation = Simulation(num_blocks := rng.randint(6, 24), max_num_tokens=rng.randint(8, 60))
    stem = rng.choices(range(3), k=70)
    remaining = {}
    while len(remaining) < 8:
        prompt = stem[: rng.randint(1, 70)] + rng.choices(range(3), k=rng.randint(0, 9))
        new_tokens, seats = rng.randint(1, 36), rng.choice([1, 1, 2, 5])
        if most_blocks_needed(len(prompt), new_tokens, seats) <= num_blocks:
            salt, logits_from = rng.choice([b"", b"", b"x", None]), rng.choice([None, None, 0])
            group = simulation.add(
                prompt, seats=seats, cache_salt=salt, prompt_logits_from=logits_from
            )
            remaining[group] = new_tokens
    for _ in range(2000):
        if not simulation.scheduler.has_work:
            break
        for group in simulation.step():
            remaining[group] -= 1
            if not remaining[group]:
                simulation.scheduler.remove(group)
                continue
            parents = rng.choices(group.sequences, k=rng.randint(1, group.seats))
            simulation.extend(group, parents, rng.choices(range(3), k=len(parents)))
            if group.seats == 1:
                group.sequences[0].drafts = rng.choices(range(3), k=min(remaining[group] - 1, 3))
    assert not any(remaining.values())
    assert simulation.scheduler.pool.num_free == num_blocks


def test_beams_share_the_prompt_and_copy_only_the_partial_block():
    simulation = Simulation(num_blocks=32)
    group = simulation.add(range(35), seats=4)
    simulation.step()
    simulation.extend(group, group.sequences * 4, range(4))
    simulation.step()
    assert simulation.num_computed_tokens == 35 + 4
    assert simulation.scheduler.pool.num_free == 32 - (2 + 4)


def test_a_preempted_group_computes_its_prompt_once():
    simulation = Simulation(num_blocks=32)
    group = simulation.add(range(35), seats=4, cache_salt=None)
    simulation.step()
    simulation.extend(group, group.sequences * 4, range(4))
    simulation.scheduler.preempt_youngest()
    assert simulation.scheduler.pool.num_free == 32
    while not simulation.step():
        pass
    assert simulation.num_computed_tokens == 35 + 32 + 4 * 4


def test_a_long_prompt_does_not_hold_up_a_running_sequence():
    simulation = Simulation(num_blocks=32)
    running = simulation.add([1])
    simulation.add(range(200))
    for _ in range(5):
        assert simulation.step() == [running]
        simulation.extend(running, running.sequences, [1])


def test_the_end_of_a_cached_prefix_is_evicted_first():
    simulation = Simulation(num_blocks=4, max_num_tokens=64)
    reused = []
    for prompt in (range(49), range(100, 117), range(49)):
        group = simulation.add(prompt)
        simulation.step()
        simulation.scheduler.remove(group)
        reused.append(group.metrics.kv_cache_reused_blocks)
    assert reused == [0, 0, 2]
