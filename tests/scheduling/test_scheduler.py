"""The scheduler and the row table, with a pretend model whose cache entry is a token's prefix."""

import os
import random
from copy import copy
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from beamwright import SamplingConfig
from beamwright.engine_config import BLOCK_SIZE
from beamwright.scheduling import waiting
from beamwright.scheduling.cache_spec import WHOLE_CONTEXT, CacheSpec, Reach
from beamwright.scheduling.group import Group, count_blocks
from beamwright.scheduling.plan import Children, RowSettings
from beamwright.scheduling.scheduler import Scheduler
from beamwright.worker.packing import Packing
from beamwright.worker.rows import RowTable
from beamwright.worker.wide_beams import wide_runs
from tests.support.marks import extended

MAX_SEQ_LEN = 256


@dataclass(eq=False, kw_only=True)
class Pretend(Group):
    generated: list = field(default_factory=list)

    def live_sequences(self):
        return self.generated, range(len(self.generated)), np.zeros(len(self.generated))


def pretend(prompt, new_tokens=40, salt=b"", **fields):
    settings = RowSettings(
        sampling=SamplingConfig(max_tokens=new_tokens, **fields),
        prompt=np.array(prompt, np.int32),
        vocab_size=3,
        max_new_tokens=new_tokens,
        seed=0,
        end_ids=frozenset(),
    )
    group = Pretend(settings=settings, cache_salt=salt)
    group.generated = [[] for _ in range(1 if group.is_search else group.num_rows)]
    return group


class Simulation:
    def __init__(self, num_blocks, max_batch_size=8, max_num_tokens=40, seed=0, **kinds):
        self.spec = spec = CacheSpec(num_blocks=num_blocks, **kinds)
        self.scheduler = Scheduler(spec, max_batch_size, max_num_tokens, MAX_SEQ_LEN)
        self.states = [None] * spec.num_slots
        self.table = RowTable(spec, max_batch_size, MAX_SEQ_LEN, torch.device("cpu"))
        self.limits, self.rng = (max_batch_size, max_num_tokens), random.Random(seed)
        self.cache = [[None] * BLOCK_SIZE for _ in range(num_blocks)]
        self.num_computed_tokens = 0

    def add(self, *arguments, **fields):
        self.scheduler.waiting.add(group := pretend(*arguments, **fields))
        return group

    def step(self):
        """Returns the groups that gained a token. Those at their limit then leave."""
        if (step := self.scheduler.schedule()) is None:
            return []
        plan, owners = step.plan, self.scheduler.ledger.owners
        assert len(plan.rows) <= self.limits[0] and plan.counts.sum() <= self.limits[1]
        for join in plan.joins:
            self.table.join(join)
        for grants in plan.grants:
            self.table.grant(grants)
        self.copy(plan.block_copies, plan.state_copies)
        inputs = self.compute(plan)
        self.scheduler.record_launch(step)
        for row, (*_, scored_until) in ((plan.rows[s[0]], s) for s in plan.prompt_scores):
            owners[row].scored_until = scored_until
        for row in plan.rows[: len(plan.num_draws)]:
            own = owners[row].generated[owners[row].rows.tolist().index(row)]
            own.append(self.rng.randrange(3))
            self.table.tokens[row, self.table.lengths[row]] = own[-1]
            self.table.lengths[row] += 1
        for work in (work for work in step.works if work.search):
            tables = np.stack([batch.block_tables for batch in inputs.attention])
            self.fork(work, tables[:, np.isin(plan.rows, work.rows)])
        advanced = list(dict.fromkeys(owners[row] for row in plan.places_by_row()))
        for group in advanced:
            if len(group.generated[0]) == group.settings.max_new_tokens:
                self.scheduler.remove(group)
        return advanced

    def compute(self, plan):
        runs = wide_runs(self.table, plan.rows, plan.counts, len(plan.num_draws), plan.searches)
        packing = Packing(self.table, plan.rows, plan.counts, None, list(runs))
        inputs = packing.inputs(torch.tensor(plan.starts), int((plan.starts + plan.counts).max()))
        slots = torch.cat(inputs.slots).tolist()
        assert len(set(slots)) == len(slots)
        self.num_computed_tokens += len(inputs.positions)
        texts = []
        for row in plan.rows:
            group = self.scheduler.ledger.owners[row]
            generated = group.generated[group.rows.tolist().index(row)]
            texts.append((group.cache_salt, *group.settings.prompt.tolist(), *generated))
        by_token = [
            text for text, count in zip(texts, plan.counts, strict=True) for _ in range(count)
        ]
        prefixes = [text[: at + 2] for text, at in zip(by_token, inputs.positions, strict=True)]
        assert inputs.token_ids.tolist() == [prefix[-1] for prefix in prefixes]
        for table, own in enumerate(inputs.slots):
            for prefix, slot in zip(prefixes, own.tolist(), strict=True):
                self.cache[slot // BLOCK_SIZE][slot % BLOCK_SIZE] = table, prefix
        for table, (window, is_chunked) in enumerate(self.spec.tables):
            everywhere = torch.arange(len(texts))[:, None], torch.arange(inputs.positions.max() + 1)
            block_tables = inputs.attention[table].blocks_at(*everywhere).tolist()
            spans = zip(texts, block_tables, plan.starts, plan.starts + plan.counts, strict=True)
            for text, blocks, start, stop in spans:
                oldest = start - start % window if is_chunked else max(start - window + 1, 0)
                for position in range(oldest if window else 0, stop):
                    entry = self.cache[blocks[position]][position % BLOCK_SIZE]
                    assert entry == (table, text[: position + 2])
        if inputs.states:
            for text, start, slot in zip(texts, plan.starts, inputs.states.reads, strict=True):
                assert self.states[slot] == text[: start + 1] if start else slot == -1
            for prefix, slot in zip(prefixes, inputs.states.writes.tolist(), strict=True):
                if slot >= 0:
                    self.states[slot] = prefix
        return inputs

    def fork(self, work, tables):
        group, rng = work.group, self.rng
        traces, start = group.settings.traces_ancestors, work.starts[0]
        if not (start % BLOCK_SIZE or traces) and start >= group.prompt_length:
            self.scheduler.free_dead_beams(group, tables[..., : work.starts[0] // BLOCK_SIZE])
        parents = rng.choices(range(len(work.rows)), k=group.num_rows)
        tokens, group.num_live = (
            rng.choices(range(3), k=group.num_rows),
            rng.randint(2, group.num_rows),
        )
        scores = [0.0] * group.num_live + [-np.inf] * (group.num_rows - group.num_live)
        children = Children(
            torch.tensor([parents]), torch.tensor([tokens]), torch.tensor([scores]).double()
        )
        span = slice(group.prompt_length, group.prompt_length + len(group.generated[0]))
        copies = self.table.fork(torch.tensor(group.rows)[None], children, span, traces)
        self.copy(*([] if each is None else each.tolist() for each in copies))
        group.generated = [
            [*group.generated[parents[at]], tokens[at]] for at in range(group.num_live)
        ]

    def copy(self, *copies):
        for pool, given in zip((self.cache, self.states), copies, strict=False):
            pairs = [pair for pair in given if pair[0] != pair[1]]
            assert not {source for source, _ in pairs} & {target for _, target in pairs}
            for source, target in pairs:
                pool[target] = copy(pool[source])


KINDS = {
    "full": {},
    "window": {"tables": (Reach(20),)},
    "mixed": {"tables": (WHOLE_CONTEXT, Reach(7), Reach(24, is_chunked=True))},
    "state": {"num_slots": 6},
    "all": {"tables": (WHOLE_CONTEXT, Reach(33)), "num_slots": 12},
}


SEEDS = range(int(os.environ.get("SCHEDULER_SEEDS", "20")))


@pytest.mark.parametrize("seed", [*SEEDS[:8], *map(extended, SEEDS[8:])])
@pytest.mark.parametrize("kind", KINDS)
def test_every_token_reads_its_own_prefix_and_no_block_leaks(kind, seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr("beamwright.scheduling.plan.WIDE_BEAM_WIDTH", 2)
    rng = random.Random(seed)
    num_blocks = rng.randint(6, 24) * len(KINDS[kind].get("tables", "1"))
    simulation = Simulation(num_blocks, 8, rng.randint(8, 60), seed, **KINDS[kind])
    scheduler, stem, groups = simulation.scheduler, rng.choices(range(3), k=70), []
    while len(groups) < 8:
        length = rng.choice([rng.randint(1, 70), 16, 17, 32])
        prompt = stem[:length] + rng.choices(range(3), k=rng.choice([0, rng.randint(0, 9)]))
        fields = {
            rng.choice(["beam_width", "num_return_sequences"]): rng.choice([1, 1, 2, 5]),
            "return_prompt_log_probs": rng.random() < 0.3,
            "priority": rng.randrange(2),
        }
        group = pretend(prompt, rng.randint(1, 36), rng.choice([b"", b"", b"x", None]), **fields)
        lengths = [len(prompt) + group.settings.max_new_tokens - 1] * group.num_rows
        if simulation.spec.blocks_needed(*count_blocks(group.settings, lengths)) <= num_blocks:
            scheduler.waiting.add(group)
            groups.append(group)
    for _ in range(2000):
        if scheduler.running and rng.random() < 0.02:
            scheduler.preempt()
        if scheduler.running or scheduler.waiting.groups:
            simulation.step()
    assert all(len(group.generated[0]) == group.settings.max_new_tokens for group in groups)
    assert scheduler.pool.num_free == num_blocks and len(scheduler.ledger.free) == 8
    if states := scheduler.ledger.states:
        assert states.pool.num_free == simulation.spec.num_slots


def test_a_window_lets_a_sequence_outgrow_the_cache():
    simulation = Simulation(num_blocks=4, tables=(Reach(20),))
    group = simulation.add([1] * 100, new_tokens=150)
    for _ in range(160):
        simulation.step()
    assert len(group.generated[0]) == 150 and not simulation.scheduler.num_preemptions


def test_beams_share_the_prompt_and_copy_only_the_partial_block():
    simulation = Simulation(num_blocks=32)
    group = simulation.add(range(35), beam_width=4)
    simulation.step()
    num_beams = group.num_live
    simulation.step()
    assert simulation.num_computed_tokens == 35 + num_beams
    assert simulation.scheduler.pool.num_free == 32 - (2 + 4)


def test_a_search_frees_the_blocks_of_beams_that_died_out():
    simulation = Simulation(num_blocks=64)
    simulation.add([1], new_tokens=200, beam_width=4)
    for _ in range(170):
        simulation.step()
    assert 64 - simulation.scheduler.pool.num_free < 11 + 2 * 4


@pytest.mark.parametrize(("kind", "shared"), [("beam_width", 35), ("num_return_sequences", 34)])
def test_a_preempted_group_computes_its_prompt_once(kind, shared):
    simulation = Simulation(num_blocks=32)
    group = simulation.add(range(35), salt=None, **{kind: 4})
    while not simulation.step():
        pass
    before, num_live = simulation.num_computed_tokens, group.num_live
    simulation.scheduler.preempt()
    assert simulation.scheduler.pool.num_free == 32
    while not simulation.step():
        pass
    assert simulation.num_computed_tokens - before == shared + num_live * (36 - shared)


def test_a_long_prompt_does_not_hold_up_a_running_sequence():
    simulation = Simulation(num_blocks=32)
    running = simulation.add([1])
    simulation.add(range(200))
    assert [simulation.step() for _ in range(5)] == [[running]] * 5


def test_the_end_of_a_cached_prefix_is_evicted_first():
    simulation, reused = Simulation(num_blocks=4, max_num_tokens=64), []
    for prompt in (range(49), range(100, 117), range(49)):
        group = simulation.add(prompt, new_tokens=1)
        simulation.step()
        reused.append(group.metrics.kv_cache_reused_blocks)
    assert reused == [0, 0, 2]


def test_a_lower_priority_is_admitted_sooner_and_preempted_later():
    simulation = Simulation(num_blocks=32, max_batch_size=2)
    last, second, first = (simulation.add([1], priority=each) for each in (3, 0, -1))
    assert simulation.step() == [first, second]
    simulation.scheduler.remove(second)
    simulation.step()
    urgent = simulation.add([1], priority=-5)
    simulation.scheduler.remove(first)
    simulation.step()
    simulation.scheduler.preempt()
    assert (list(simulation.scheduler.running), simulation.scheduler.waiting.groups) == (
        [urgent],
        [last],
    )


def test_small_groups_pass_a_wide_one_but_never_keep_it_waiting_for_good(monkeypatch):
    clock = [1.0]
    monkeypatch.setattr(waiting.time, "monotonic", lambda: clock[0])
    simulation = Simulation(num_blocks=64)
    simulation.add([1], new_tokens=60)
    wide, passing = simulation.add([1], beam_width=8), simulation.add([1], new_tokens=30)
    assert passing in simulation.step()
    clock[0] += waiting.PASSING_SECONDS + 1
    long, brief = simulation.add([1], new_tokens=100), simulation.add([1], new_tokens=1)
    advanced = simulation.step()
    assert brief in advanced and long not in advanced
    for _ in range(58):
        simulation.add([1], new_tokens=5)
        assert wide not in simulation.step()
    assert simulation.step() == [wide]
