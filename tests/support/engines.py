"""Driving an `Engine` from a test."""

import threading
from contextlib import contextmanager
from queue import SimpleQueue

import pytest

from beamwright import SamplingConfig
from beamwright.outputs import merge_outputs
from beamwright.request import Request

PATIENCE = 200


class Submission:
    def __init__(self, engine, prompt, request_options=None, **fields):
        if isinstance(prompt, str):
            prompt = engine.tokenizer.encode(prompt)
        self.items = SimpleQueue()
        self.pieces = []
        request = Request(
            prompt_token_ids=prompt, sampling=SamplingConfig(**fields), **(request_options or {})
        )
        self.ticket = engine.submit(request, self.items.put)

    def next_piece(self):
        item = self.items.get(timeout=PATIENCE)
        if isinstance(item, Exception):
            raise item
        self.pieces.append(item)
        return item

    def result(self):
        while not (self.pieces and self.pieces[-1].finished):
            self.next_piece()
        return merge_outputs(self.pieces)


@contextmanager
def paused(engine):
    """What is submitted inside reaches the scheduler all at once."""
    entered, released = threading.Event(), threading.Event()
    engine.control(lambda _: (entered.set(), released.wait(PATIENCE)))
    assert entered.wait(PATIENCE)
    try:
        yield
    finally:
        released.set()


def run_together(engine, requests):
    with paused(engine):
        submissions = [Submission(engine, prompt, **fields) for prompt, fields in requests]
    return [submission.result() for submission in submissions]


def idle_stats(engine):
    return engine.control(lambda batch: batch.stats(0)).result(PATIENCE)


def assert_nothing_held(engine):
    stats = idle_stats(engine)
    assert (stats.free_blocks, stats.active_requests) == (stats.total_blocks, 0)


def tokens_of(output):
    return [sequence.token_ids for sequence in output.sequences]


def assert_matches_oracle(output, expected, context=None):
    assert tokens_of(output) == [tokens for tokens, _ in expected], context
    if output.is_beam_search:
        scores = [sequence.beam_score for sequence in output.sequences]
        assert scores == pytest.approx([score for _, score in expected], rel=2e-4), context


def preempt_at_random(batch, rng):
    scheduler, schedule = batch.scheduler, batch.scheduler.schedule

    def preempting():
        if scheduler.running and rng.random() < 0.15:
            scheduler.preempt()
        return schedule()

    scheduler.schedule = preempting
