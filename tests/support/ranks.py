"""Followers that start at once: they are forked from a process that has imported them."""

import gc
import multiprocessing
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from beamwright import LLM
from beamwright.worker.hardware import share_threads
from beamwright.worker.ranks.follower import follow
from beamwright.worker.ranks.rendezvous import Rendezvous
from tests.support.engines import run_together, tokens_of

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "beamwright.kernels.cpu"])
get_checkpoint_conversion_mapping("llama")  # Compiles a table of patterns, once for all forks.


def _follow(*place):
    gc.freeze()
    follow(Rendezvous.join_local(*place))


class _Forked(_FORKS.Process):
    """With as much of `Popen` as a team uses."""

    def poll(self):
        return self.exitcode

    def communicate(self):
        self.join()


def _fork_follower(*place):
    process = _Forked(target=_follow, args=place, daemon=True)
    process.start()
    return process


@contextmanager
def sharded_llm(model, size, **settings):
    settings = {"dtype": "float32", "device": "cpu", "kv_cache_tokens": 1024, **settings}
    threads = torch.get_num_threads()
    try:
        with (
            patch("beamwright.worker.ranks.team.start_follower", _fork_follower),
            LLM(model, tensor_parallel_size=size, **settings) as llm,
        ):
            yield llm
    finally:
        share_threads.cache_clear()
        torch.set_num_threads(threads)


@contextmanager
def one_and_several(model, size, **settings):
    with sharded_llm(model, 1, **settings) as alone, sharded_llm(model, size, **settings) as shared:
        yield alone, shared


def model_of(llm):
    return llm.engine.control(lambda batch: batch.runner.model).result()


def assert_same_answers(llm, other):
    prompt, fields = list(range(5, 45)), {"max_tokens": 6, "end_id": -1}
    asked = {"return_generation_logits": True}, {"beam_width": 3}
    requests = [(prompt, fields | each) for each in asked]
    (greedy, beams), expected = (run_together(each.engine, requests) for each in (llm, other))
    logits = (np.stack(each.sequences[0].generation_logits) for each in (greedy, expected[0]))
    np.testing.assert_allclose(*logits, atol=2e-4)
    assert [tokens_of(greedy), tokens_of(beams)] == list(map(tokens_of, expected))
