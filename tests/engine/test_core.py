"""What the core promises of a step: plain plans, no visits, one result late, and paced streams."""

import gc
import pickle
import sys
from dataclasses import fields, is_dataclass
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from beamwright.engine import batch as batch_module
from tests.support.engines import Submission, idle_stats, paused, run_together

PROMPT = [5, 9, 41, 7, 120, 33]
ENDLESS = {"max_tokens": 30, "end_id": -1}
CONTROLS = {"repetition_penalty": 1.2, "no_repeat_ngram_size": 3, "bad_words_list": [[5, 6]]}


def watch(engine, patches, name, observe):
    def install(batch):
        method = getattr(batch.worker, name)
        patches.setattr(batch.worker, name, lambda given: observe(batch, given) or method(given))

    engine.control(install).result()


def kinds_in(value):
    if is_dataclass(value):
        value = [getattr(value, each.name) for each in fields(value)]
    if isinstance(value, list | tuple | frozenset):
        return {kind for each in value for kind in kinds_in(each)}
    return {value.dtype.type if isinstance(value, np.ndarray) else type(value)}


def test_a_plan_holds_only_arrays_and_plain_values(tiny, monkeypatch):
    plans = []
    watch(tiny.engine, monkeypatch, "forward", lambda _, plan: plans.append(pickle.dumps(plan)))
    kinds = [{"beam_width": 3, "stop_words": ["zz"]}, {"top_k": 4, "num_return_sequences": 2}]
    kinds += [{"guided_decoding_guide_type": "json", "num_draft_tokens": 2}]
    run_together(tiny.engine, [(PROMPT, ENDLESS | CONTROLS | kind) for kind in kinds])
    found = kinds_in(list(map(pickle.loads, plans)))
    assert found <= {np.int32, np.int64, np.float32, np.float64, int, float, bool, str, type(None)}
    assert [bool(pickle.loads(plan).joins) for plan in plans[:3]] == [True, False, False]


@pytest.mark.parametrize(
    "load",
    [
        lambda size: [(PROMPT, ENDLESS)] * size,
        lambda size: (
            [(PROMPT, ENDLESS | CONTROLS | {"top_p": 0.9, "return_log_probs": True})] * size
        ),
        lambda size: [(PROMPT, ENDLESS | CONTROLS | {"beam_width": size})],
    ],
)
def test_a_steady_step_makes_as_many_calls_for_many_sequences_as_for_two(tiny, monkeypatch, load):
    calls, marks = [0], []

    def count(*_):
        calls[0] += 1

    watch(tiny.engine, monkeypatch, "forward", lambda *_: marks.append(calls[0]))
    tiny.engine.control(lambda _: sys.setprofile(count))
    steady = []
    for size in (2, 60):
        marks.clear()
        run_together(tiny.engine, load(size))
        steady.append(np.median(np.diff(marks)))
    tiny.engine.control(lambda _: sys.setprofile(None)).result()
    assert steady[1] <= 1.05 * steady[0]


@pytest.mark.parametrize(
    ("kind", "runs_ahead"),
    [
        ({"num_draft_tokens": 3}, True),
        ({"beam_width": 3}, True),
        ({"stop_words": ["zz"], "guided_decoding_guide_type": "json"}, True),
        ({"beam_width": 3, "stop_words": ["zz"]}, False),
    ],
)
def test_a_step_starts_before_the_last_one_is_read(tiny, monkeypatch, kind, runs_ahead):
    monkeypatch.setattr(batch_module.Download, "done", lambda _: False)
    unread = {"forward": [], "sample": []}
    for name, seen in unread.items():
        watch(tiny.engine, monkeypatch, name, lambda b, _, s=seen: s.append(bool(b._in_flight)))
    tiny.generate(PROMPT, max_tokens=4, min_tokens=4, **kind)
    assert unread == {"forward": [False, *[runs_ahead] * 3], "sample": [False] * 4}


def test_a_sequence_that_has_ended_wastes_one_step_and_gains_nothing(tiny, results_arrive):
    free = tiny.generate(PROMPT, **ENDLESS).token_ids
    before = idle_stats(tiny.engine)
    assert tiny.generate(PROMPT, max_tokens=30, end_id=free[2]).token_ids == free[:2]
    after = idle_stats(tiny.engine)
    assert after.steps - before.steps == 3 + results_arrive
    assert after.generated_tokens - before.generated_tokens == 2


def test_a_chats_next_turn_reuses_the_blocks_of_the_answer(tiny):
    answer = tiny.generate([201, 202], max_tokens=40, end_id=-1).token_ids
    assert tiny.generate([201, 202, *answer, 7], max_tokens=1).metrics.kv_cache_reused_blocks == 2


@pytest.mark.parametrize(
    ("count", "interval_ms", "steps_gathered"), [(20, 100, 9), (20, 35, 3), (20, 0, 1), (1, 100, 3)]
)
def test_tokens_are_gathered_for_the_interval_at_most_and_a_first_one_never(
    start_tiny, monkeypatch, count, interval_ms, steps_gathered
):
    engine, clock = start_tiny(stream_interval_ms=interval_ms).engine, [0.0]
    pretend = SimpleNamespace(monotonic=lambda: clock[0], monotonic_ns=lambda: 1)
    monkeypatch.setattr(batch_module, "time", pretend)
    watch(engine, monkeypatch, "sample", lambda *_: clock.__setitem__(0, clock[0] + 0.0101))
    with paused(engine):
        streams = [Submission(engine, PROMPT, stream=True, **ENDLESS) for _ in range(count)]
    for stream in streams:
        assert len(stream.result().token_ids) == 30
        sizes = [len(piece.token_ids) for piece in stream.pieces]
        assert (sizes[0], max(sizes)) == (1, steps_gathered)


def test_a_stream_of_wide_beams_is_spaced_out(tiny):
    stream = Submission(
        tiny.engine,
        PROMPT,
        stream=True,
        max_tokens=110,
        end_id=-1,
        beam_width=60,
        num_top_log_probs=2,
    )
    stream.result()
    gaps = [b.metrics.num_steps - a.metrics.num_steps for a, b in pairwise(stream.pieces)]
    assert gaps[0] == 1 and max(gaps) > 4


def test_a_collection_walks_only_what_was_made_since_the_start(engines_freeze, start_tiny):
    llm = start_tiny()
    llm.generate(PROMPT, **ENDLESS)
    assert len(gc.get_objects()) < gc.get_freeze_count() / 100
