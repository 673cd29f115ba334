"""`beamwright serve --restart` on the real server, with each of its processes killed."""

import contextlib
import signal

import psutil
import pytest
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from beamwright.launch.service import STEADY_SECONDS, BackOff
from beamwright.launch.workspace import is_alive
from beamwright_client import Client, UnavailableError
from tests.launch.serving import (
    ENDLESS,
    ENTRY_POINTS,
    ask_for_classes_of_text,
    coming_back,
    last_event,
    open_completion,
    open_stream,
    openai_of,
    status_of,
    stubs_of,
    triton_of,
)
from tests.support.footprint import Footprint
from tests.support.server import running_server, wait_until


def restarting_server(model_flags):
    return running_server(*model_flags, "--restart", "--served-model-name=tiny", openai=True)


def ask_for_grpc_errors(server):
    """Until an error comes fast enough: it is a race inside Triton."""
    triton = triton_of(server)
    for _ in range(2000):
        with InferenceServerClient(server.grpc_url) as client:
            client.start_stream(lambda **_: None, headers={"triton_grpc_error": "true"})
            with contextlib.suppress(InferenceServerException):
                client.async_stream_infer("tensorrt_llm", [])
        if not is_alive(triton):
            return
    pytest.fail("Triton survived the header.")


def freeze_the_core(server):
    stubs_of(server.process, "tensorrt_llm")[0].suspend()


def kill_the_core(server):
    (core,) = stubs_of(server.process, "tensorrt_llm")
    core.kill()


def kill_a_stub_and_then_each_while_it_loads(server):
    stubs_of(server.process, "postprocessing")[0].kill()
    for model, pause in (("tensorrt_llm", 0), ("preprocessing", 1)):
        wait_until(lambda: f"Restarting in {pause} s." in server.log())  # noqa: B023
        wait_until(lambda: stubs_of(server.process, model))  # noqa: B023
        stubs_of(server.process, model)[0].kill()


def freeze_triton(server):
    triton_of(server).send_signal(signal.SIGSTOP)


def check_that_triton_comes_back(server, fault, cause):
    with Client(server.grpc_url) as client:
        before = client.generate("Hi", max_tokens=4).text
        routes, triton = openai_of(server), triton_of(server)
        old, regions = [triton, *triton.children(True)], Footprint(server.process).regions()
        streams = [open_stream(client, model, **ENDLESS) for model in ENTRY_POINTS]
        completion = open_completion(server)
        with coming_back(server, "Triton"):
            fault(server)
            for stream in streams:
                with pytest.raises(UnavailableError):
                    list(stream)
            assert "error" in last_event(completion)
            assert status_of(server, "/live") == 200

        assert cause in server.log()
        assert not any(map(is_alive, old))
        assert regions
        assert not any(region.exists() for region in regions)
        assert openai_of(server) == routes
        wait_until(lambda: client.is_ready() and status_of(server, "/health") == 200)
        assert client.generate("Hi", max_tokens=4).text == before
        open_completion(server).close()


@pytest.mark.extended
def test_what_dies_comes_back_alone_until_a_crash_loop(model_flags):
    with restarting_server(model_flags) as server:
        check_that_triton_comes_back(server, ask_for_classes_of_text, "Triton ended with SIG")

        triton = triton_of(server)
        with coming_back(server, "The OpenAI server"):
            openai_of(server)[0].kill()
        open_completion(server).close()
        assert triton_of(server) == triton

        footprint = Footprint(server.process)

        def gives_up():
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in openai_of(server):
                    process.kill()
            return server.process.poll() is not None

        wait_until(gives_up, 120)
        assert server.process.returncode == 1
        assert "SIGKILL. Restarting in 4 s." in server.log()
        assert server.log().endswith("SIGKILL. Giving up after 5 deaths in a row.\n")
        assert footprint.leftovers() == []


@pytest.mark.extended
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (ask_for_grpc_errors, "Triton ended with SIG"),
        (freeze_the_core, "Triton has not answered for 60 s."),
        (kill_the_core, "model tensorrt_llm died"),
        (kill_a_stub_and_then_each_while_it_loads, "Restarting in 2 s."),
        (freeze_triton, "Triton has not answered for 60 s."),
    ],
)
def test_other_faults_and_a_stop_in_the_middle_of_a_restart(model_flags, fault, cause):
    with restarting_server(model_flags) as server:
        check_that_triton_comes_back(server, fault, cause)

        restarts = server.log().count("Restarting")
        triton_of(server).kill()
        wait_until(lambda: server.log().count("Restarting") > restarts)
        wait_until(lambda: stubs_of(server.process, "tensorrt_llm"))
        footprint = Footprint(server.process)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert footprint.leftovers() == []


def test_pauses_grow_in_a_row_of_deaths_and_a_steady_run_ends_the_row():
    back_off = BackOff()
    lives = [3600, 0, 1, STEADY_SECONDS, 0, 0, STEADY_SECONDS - 1, 0]
    assert [back_off.pause_after_death(life) for life in lives] == [0, 1, 2, 0, 1, 2, 4, None]
