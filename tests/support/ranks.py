"""Followers that start at once: they are forked from a process that has imported them."""

import multiprocessing
from contextlib import contextmanager
from unittest.mock import patch

import torch

from beamwright import LLM
from beamwright.worker.hardware import share_threads
from beamwright.worker.ranks.follower import follow
from beamwright.worker.ranks.rendezvous import Rendezvous

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "beamwright.kernels.cpu"])


def _follow(*place):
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
