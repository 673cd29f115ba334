"""Ranks and hung steps on the real server."""

import pytest

from beamwright.cli import main
from beamwright.launch.workspace import is_alive
from beamwright_client import Client, UnavailableError
from tests.launch.serving import (
    CONTEXT,
    ENDLESS,
    coming_back,
    open_stream,
    processes_with,
    stubs_of,
)
from tests.support.server import running_server, wait_until
from tests.support.tiny_models import save_tiny_model

BEAMS = {"max_tokens": 8, "beam_width": 3}


@pytest.fixture(scope="module")
def model_flags(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)
    return [f"--model={folder}", f"--kv-cache-tokens={2 * CONTEXT}", "--device=cpu"]


def followers_of(server):
    return processes_with(server.process, "beamwright.worker.ranks")


def texts(client):
    return [beam.text for beam in client.generate("Hi", **BEAMS).sequences]


def test_a_killed_rank_fails_open_requests_and_leaves_no_process(model_flags):
    with running_server(*model_flags, "--tensor-parallel-size=2") as server:
        with Client(server.grpc_url) as client:
            assert len(set(texts(client))) > 1
            stream = open_stream(client, "tensorrt_llm_bls", **ENDLESS)
            (leader,), (follower,) = stubs_of(server.process, "tensorrt_llm"), followers_of(server)
            follower.kill()
            with pytest.raises(UnavailableError, match="Rank 1 was ended by SIGKILL"):
                list(stream)
        assert server.process.wait(60) == 1 and not is_alive(leader)


@pytest.mark.extended
@pytest.mark.parametrize("victim", ["follower", "leader"])
def test_the_server_comes_back_after_a_rank_is_killed(model_flags, victim):
    with running_server(*model_flags, "--tensor-parallel-size=2", "--restart") as server:
        with Client(server.grpc_url) as client, coming_back(server, "Triton"):
            before, stream = texts(client), open_stream(client, "tensorrt_llm_bls", **ENDLESS)
            ranks = [*stubs_of(server.process, "tensorrt_llm"), *followers_of(server)]
            assert len(ranks) == 2
            ranks[victim == "follower"].kill()
            with pytest.raises(UnavailableError):
                list(stream)
            wait_until(lambda: not any(map(is_alive, ranks)))
        with Client(server.grpc_url) as client:
            assert texts(client) == before
        (follower,) = followers_of(server)
    wait_until(lambda: not is_alive(follower))


@pytest.mark.extended
@pytest.mark.parametrize("hang", ["sleeps", "holds_the_gil"])
def test_a_step_that_hangs_ends_the_server(model_flags, hang):
    flags = "--step-timeout-seconds=2", f"--logits-processor=hang=tests.support.processors:{hang}"
    with running_server(*model_flags, *flags) as server, Client(server.grpc_url) as client:
        with pytest.raises(UnavailableError):
            client.generate("Hi", max_tokens=2, logits_processors=["hang"])
        assert server.process.wait(60) == 1
        with pytest.raises(OSError):
            server.metric("nv_inference_count")
        assert ("step_timeout_seconds" if hang == "sleeps" else hang) in server.log()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--tensor-parallel-size is 1, but torchrun started 2 ranks."),
        (["--tensor-parallel-size=2", "--restart"], "--max-restarts"),
        (["--tensor-parallel-size=2", "--pipeline=disaggregated"], "--generation-url"),
    ],
)
def test_what_cannot_work_under_torchrun_is_refused(monkeypatch, capsys, flags, cause):
    for name, value in {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert main(["serve", *flags]) == 1
    assert cause in capsys.readouterr().err
