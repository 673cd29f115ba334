"""`beamwright serve` on the real server, from its start to each way it can end."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from beamwright_client import Client, UnavailableError
from tests.launch.serving import (
    ENDLESS,
    ENTRY_POINTS,
    last_event,
    open_completion,
    open_stream,
    port_flags,
    status_of,
    stubs_of,
)
from tests.support.footprint import Footprint
from tests.support.server import BEAMWRIGHT, HOST, free_ports, running_server, wait_until
from tests.support.tiny_models import save_tiny_model


def test_sigterm_fails_readiness_serves_on_drains_cancels_and_leaves_nothing(model_flags):
    flags = [*model_flags, "--drain-seconds=3", "--api-key=s3cret", "--served-model-name=tiny"]
    flags.append("--shutdown-delay-seconds=3")
    with (
        ThreadPoolExecutor(8) as pool,
        running_server(*flags, openai=True) as server,
        Client(server.grpc_url) as client,
        Client(server.http_url, protocol="http") as http_client,
    ):
        footprint, core = Footprint(server.process), stubs_of(server.process, "tensorrt_llm")
        assert footprint.regions()
        assert not any("s3cret" in word for word in footprint.words())
        with pytest.raises(OSError, match="401"):
            open_completion(server)

        completion = pool.submit(last_event, open_completion(server, Authorization="Bearer s3cret"))
        endless = [pool.submit(list, open_stream(client, m, **ENDLESS)) for m in ENTRY_POINTS]
        endless.append(pool.submit(list, open_stream(http_client, "ensemble", **ENDLESS)))
        server.process.terminate()

        wait_until(lambda: not server.is_ready())
        assert not client.is_ready()
        assert (status_of(server, "/health"), status_of(server, "/live")) == (503, 200)
        assert list(open_completion(server, {"max_tokens": 1}, Authorization="Bearer s3cret"))
        assert http_client.generate("Hi", max_tokens=1).finish_reason
        short = open_stream(client, "ensemble", max_tokens=60, end_id=-1)
        assert stubs_of(server.process, "tensorrt_llm") == core

        wait_until(lambda: "Open requests have 3 s" in server.log())
        assert server.metric("nv_inference_request_success") > 0
        assert list(short)[-1].finish_reason == "length"
        assert [stream.result(60)[-1].finish_reason for stream in endless] == ["cancelled"] * 4
        assert "shutting down" in completion.result(60)["error"]["message"]
        assert server.process.wait(30) == 0
        assert "failed to load" not in server.log()
        assert footprint.leftovers() == []


def test_a_killed_stub_fails_open_requests_and_the_launcher(model_flags):
    with (
        running_server(*model_flags, "--served-model-name=tiny", openai=True) as server,
        Client(server.grpc_url) as client,
    ):
        footprint = Footprint(server.process)
        streams = [open_stream(client, model, **ENDLESS) for model in ENTRY_POINTS]
        completion = open_completion(server)
        (core,) = stubs_of(server.process, "tensorrt_llm")
        core.kill()

        for stream in streams:
            with pytest.raises(UnavailableError):
                list(stream)
        assert "error" in last_event(completion)
        assert not server.is_ready()
        assert server.process.wait(30) == 1
        assert "model tensorrt_llm died" in server.log().splitlines()[-1]
        assert footprint.leftovers() == []


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)]
)
def test_a_launcher_stopped_while_loading_leaves_nothing(model_flags, stop, status):
    with subprocess.Popen([*BEAMWRIGHT, "serve", *model_flags, *port_flags()]) as launcher:
        try:
            wait_until(lambda: stubs_of(launcher, "tensorrt_llm"))
            footprint = Footprint(launcher)
            assert footprint.regions()
            assert "openai" in footprint.words()
        finally:
            launcher.send_signal(stop)
    assert launcher.returncode == status
    wait_until(lambda: not footprint.leftovers())


@pytest.mark.extended
def test_an_unsupported_architecture_is_one_line(tmp_path):
    folder = save_tiny_model(tmp_path / 'a "b"', is_encoder_decoder=True)
    command = [*BEAMWRIGHT, "serve", f"--model={folder}", *port_flags()]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert finished.returncode == 1
    cause = "its encoder reads neither text nor Whisper's audio features"
    assert finished.stderr == f"beamwright: Cannot serve {folder} (llama): {cause}.\n"


class AlwaysReady(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()


@pytest.mark.extended
def test_a_port_taken_during_the_loading_is_named_and_nothing_is_announced(model_flags):
    (port,) = free_ports(1)
    flags = [*model_flags, *port_flags(), f"--http-port={port}", "--no-openai"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*BEAMWRIGHT, "serve", *flags], **pipes) as launcher:
        assert launcher.stdout.readline().startswith("Loading")
        with HTTPServer((HOST, port), AlwaysReady) as other:
            threading.Thread(target=other.serve_forever, daemon=True).start()
            try:
                said, errors = launcher.communicate(timeout=200)
            finally:
                launcher.kill()
                other.shutdown()
    assert (launcher.returncode, said) == (1, "")
    assert f"{port}' already in use" in errors.splitlines()[-1]
