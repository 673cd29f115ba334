"""A rank that dies or hangs, and a step that does."""

import os
import signal
import threading

import psutil
import pytest
from safetensors.torch import load_file, save_file

from beamwright import LLM
from beamwright.errors import ConfigError, EngineStoppedError
from beamwright.worker.ranks import heartbeat
from tests.support.engines import Submission
from tests.support.ranks import sharded_llm
from tests.support.server import wait_until
from tests.support.tiny_models import save_tiny_model

ENDLESS = {"max_tokens": 60_000, "end_id": -1, "stream": True}
ROOMY = {"kv_cache_tokens": 2 * 65536}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=65536)


def followers_of(llm):
    processes = llm.engine.control(lambda batch: dict(batch.worker._team._processes)).result()
    return [psutil.Process(each.pid) for each in processes.values()]


def assert_ended(llm, followers):
    wait_until(lambda: not llm.engine.is_alive and not any(each.is_running() for each in followers))
    with pytest.raises(EngineStoppedError):
        llm.generate([5, 6], max_tokens=1)


@pytest.mark.parametrize(
    ("size", "number", "cause"),
    [(4, signal.SIGKILL, "Rank 3 was ended by SIGKILL"), (2, signal.SIGSTOP, "hung for 2 s")],
)
def test_a_rank_that_dies_or_hangs_fails_open_requests(folder, size, number, cause):
    with sharded_llm(folder, size, step_timeout_seconds=2 if size == 2 else 60, **ROOMY) as llm:
        followers, running = followers_of(llm), Submission(llm.engine, [5, 6], **ENDLESS)
        running.next_piece()
        followers[-1].send_signal(number)
        with pytest.raises(EngineStoppedError, match=cause):
            running.result()
        assert_ended(llm, followers)


def test_a_rank_that_freezes_is_noticed_with_no_request(folder, monkeypatch):
    monkeypatch.setattr(heartbeat, "_LEAST_PATIENCE_SECONDS", 3)
    with sharded_llm(folder, 2, step_timeout_seconds=1) as llm:
        (followers := followers_of(llm))[0].suspend()
        assert_ended(llm, followers)


def test_ranks_listen_on_loopback_outlast_signals_and_end_with_the_engine(folder):
    earlier = psutil.Process().net_connections()
    with sharded_llm(folder, 2) as llm:
        (follower,) = followers_of(llm)
        connections = {*follower.net_connections(), *psutil.Process().net_connections()} - {
            *earlier
        }
        listening = {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
        follower.terminate()
        assert len(llm.generate([5, 6], max_tokens=4, end_id=-1).sequences[0].token_ids) == 4
    assert not follower.is_running()


def test_a_followers_fault_in_loading_is_the_message(tmp_path):
    weights = load_file(
        file := os.path.join(save_tiny_model(tmp_path, "mixtral"), "model.safetensors")
    )
    name = next(key for key in weights if "experts.3." in key)
    save_file(weights | {name: weights[name][1:]}, file, {"format": "pt"})
    with pytest.raises(ConfigError, match=r"^Rank 1: Cannot load model .* another shape"):
        sharded_llm(str(tmp_path), 2).__enter__()


def test_a_step_that_hangs_stops_an_engine_of_one_rank(folder):
    released = threading.Event()
    processors = {"hangs": lambda _, scores: released.wait() and scores}
    settings = {"step_timeout_seconds": 1, "logits_processors": processors, "kv_cache_tokens": 64}
    try:
        with LLM(folder, **settings) as llm:
            hanging = Submission(llm.engine, [5], max_tokens=2, logits_processors=["hangs"])
            behind = Submission(llm.engine, [5], max_tokens=50, end_id=-1)
            for each in (hanging, behind):
                with pytest.raises(EngineStoppedError, match="step_timeout_seconds"):
                    each.result()
            assert_ended(llm, [])
    finally:
        released.set()
    llm.engine._thread.join()
    assert hanging.items.empty()
