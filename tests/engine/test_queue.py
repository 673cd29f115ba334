"""Requests, cancels, control items and shutdown; and faults that must stay with one request."""

import gc
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from beamwright.decoding.processors import NoRepeat
from beamwright.errors import (
    EngineStoppedError,
    GenerationError,
    OverloadedError,
    RequestTimeoutError,
)
from beamwright.text.transcript import Transcript
from tests.support.engines import PATIENCE, Submission, assert_nothing_held, idle_stats, paused
from tests.support.tiny_models import save_tiny_model
from tests.support.tokenizers import VOCAB_SIZE

PROMPT = [5, 9, 41, 7, 120, 33]
LONG = {"max_tokens": 500, "end_id": -1}
SHORT = {"max_tokens": 12, "end_id": -1}


@pytest.fixture
def stepping(start_tiny):
    """An engine that takes a step only when the test allows one."""
    engine, permits = start_tiny(max_batch_size=4).engine, threading.Semaphore(0)

    def install(batch):
        forward = batch.runner.forward
        batch.runner.forward = lambda plan: permits.acquire(timeout=PATIENCE) and forward(plan)

    engine.control(install).result()
    yield engine, permits.release
    permits.release(10_000)


def test_a_control_item_runs_alone_and_in_order(tiny):
    engine = tiny.engine
    with paused(engine):
        earlier = Submission(engine, PROMPT, **SHORT)
        seen = engine.control(lambda _: (earlier.items.qsize(), later.items.qsize()))
        later = Submission(engine, PROMPT, max_tokens=1)
    assert seen.result(PATIENCE) == (1, 0)
    assert (
        later.result().metrics.first_scheduled_time_ns > earlier.result().metrics.last_token_time_ns
    )


def test_a_failed_control_item_leaves_the_engine_serving(tiny):
    with pytest.raises(ValueError, match="no_such_weight"):
        tiny.update_weights({"no_such_weight": None})
    assert len(tiny.generate(PROMPT, **SHORT).token_ids) == 12


@pytest.mark.parametrize("kind", [{}, {"beam_width": 3}, {"top_p": 1, "num_return_sequences": 3}])
def test_cancels_do_not_wait_in_line(stepping, kind):
    engine, allow_steps = stepping
    running = Submission(engine, PROMPT, stream=True, **LONG, **kind)
    control = engine.control(lambda _: None)
    behind = Submission(engine, PROMPT, **LONG, **kind)
    engine.cancel(behind.ticket)
    # Several sequences share a step for their prompt before they draw.
    allow_steps(2 + ("num_return_sequences" in kind))
    ended = behind.result().sequences
    assert [(s.token_ids, s.finish_reason) for s in ended] == [([], "cancelled")] * len(ended)
    assert len(ended) == kind.get("num_return_sequences", 1)
    assert not control.done()
    running.next_piece(), running.next_piece()
    engine.cancel(running.ticket)
    allow_steps(1)
    ended = running.result().sequences
    assert len(ended) == (3 if kind else 1)
    assert all(s.finish_reason == "cancelled" and len(s.token_ids) in (2, 3) for s in ended)
    assert_nothing_held(engine)


def test_a_full_queue_refuses_until_there_is_room(start_tiny):
    engine = start_tiny(max_queue_size=2).engine
    with paused(engine):
        accepted = [Submission(engine, PROMPT, **SHORT) for _ in range(2)]
        with pytest.raises(OverloadedError, match="max_queue_size is 2"):
            Submission(engine, PROMPT, **SHORT)
    assert accepted[0].result().token_ids == Submission(engine, PROMPT, **SHORT).result().token_ids


def test_a_timeout_fails_only_its_request(tiny):
    with paused(tiny.engine):
        late = Submission(tiny.engine, PROMPT, {"timeout_seconds": 0.001}, beam_width=8, **LONG)
        other = Submission(tiny.engine, PROMPT, {"timeout_seconds": PATIENCE}, **SHORT)
    with pytest.raises(RequestTimeoutError):
        late.result()
    assert len(other.result().token_ids) == 12
    assert_nothing_held(tiny.engine)


@pytest.mark.parametrize(("drain_seconds", "reason"), [(PATIENCE, "length"), (0, "cancelled")])
def test_shutdown_answers_what_is_open_and_refuses_what_follows(
    engines_freeze, start_tiny, drain_seconds, reason
):
    engine = start_tiny(max_batch_size=1).engine
    runner = engine.control(lambda batch: weakref.ref(batch.runner)).result()
    submissions = [Submission(engine, PROMPT, max_tokens=200, end_id=-1) for _ in range(3)]
    engine.shutdown(drain_seconds)
    assert submissions[-1].result().sequences[0].finish_reason == reason
    assert all(each.result().finished and each.items.empty() for each in submissions)
    assert not engine.is_alive
    with pytest.raises(EngineStoppedError):
        Submission(engine, PROMPT, **SHORT)
    with pytest.raises(EngineStoppedError):
        engine.update_weights({})
    gc.collect()
    assert runner() is None


def test_when_the_thread_dies_everything_open_gets_an_error(start_tiny):
    engine = start_tiny().engine
    with paused(engine):
        engine.control(lambda batch: setattr(batch.scheduler, "schedule", lambda: 1 / 0))
        first = Submission(engine, PROMPT, **SHORT)
        control = engine.control(lambda _: None)
        second = Submission(engine, PROMPT, **SHORT)
    for waiting in (
        first.result,
        control.result,
        second.result,
        lambda: Submission(engine, [1], **SHORT),
    ):
        with pytest.raises(EngineStoppedError, match="ZeroDivisionError"):
            waiting()
    assert not engine.is_alive


def assert_fails_alone(llm, message, prompt, **fields):
    kinds = [SHORT, {**SHORT, "beam_width": 2}, {**SHORT, "top_p": 1, "seed": 1}]
    with paused(llm.engine):
        culprit = Submission(llm.engine, prompt, **SHORT, **fields)
        others = [Submission(llm.engine, PROMPT, **kind) for kind in kinds]
    with pytest.raises(GenerationError, match=message):
        culprit.result()
    for other, kind in zip(others, kinds, strict=True):
        assert other.result().token_ids == llm.generate(PROMPT, **kind).token_ids
    assert culprit.items.empty()
    assert_nothing_held(llm.engine)


@pytest.mark.parametrize("kind", [{}, {"top_p": 0.9}, {"beam_width": 2}])
def test_nan_logits_fail_one_request(start_tiny, tmp_path, kind):
    unused, checkpoint = VOCAB_SIZE - 1, f"{save_tiny_model(tmp_path)}/model.safetensors"
    weights = safetensors.torch.load(Path(checkpoint).read_bytes())
    weights["model.embed_tokens.weight"][unused] = np.nan
    safetensors.torch.save_file(weights, checkpoint)
    assert_fails_alone(start_tiny(tmp_path), "NaN", [1, unused, 2], **kind)


@pytest.mark.parametrize("kind", [{}, {"beam_width": 2}, {"top_k": 5, "num_return_sequences": 2}])
def test_a_fault_in_a_step_is_logged_counted_and_fails_one_request(
    tiny, monkeypatch, caplog, kind, results_arrive
):
    def faulty(processor, scores, contexts):
        if contexts.most_lengths.min() == 4:
            raise KeyError("planted")

    monkeypatch.setattr(NoRepeat, "apply", faulty)
    before = idle_stats(tiny.engine).retried_batches
    assert_fails_alone(tiny, "planted", [77], no_repeat_ngram_size=9, **kind)
    assert idle_stats(tiny.engine).retried_batches == before + 1
    assert "A step of 4 requests failed" in caplog.text


@pytest.mark.parametrize("kind", [{}, {"beam_width": 2}])
def test_a_fault_in_text_work_fails_one_request(tiny, monkeypatch, kind, results_arrive):
    monkeypatch.setattr(Transcript, "_match_strings", lambda *_: {}["planted"])
    assert_fails_alone(tiny, "planted", [77], stop_words=["never"], **kind)


def test_a_fault_that_spoils_the_rows_stops_the_engine(start_tiny):
    engine = start_tiny().engine
    engine.control(lambda batch: setattr(batch.worker.table, "join", lambda _: 1 / 0))
    with pytest.raises(EngineStoppedError, match="ZeroDivisionError"):
        Submission(engine, PROMPT, **SHORT).result()


def test_a_failing_grammar_fails_one_request(tiny, monkeypatch):
    monkeypatch.setattr(
        "beamwright.constraints.matching.draft_masks.fill_masks", lambda *_: {}["planted"]
    )
    assert_fails_alone(tiny, "planted", PROMPT, guided_decoding_guide_type="json")
