"""`beamwright serve` on the real server, from its start to each way it can end."""

import json
import signal
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from beamwright_client import Client, UnavailableError
from tests.support.footprint import Footprint, words_of
from tests.support.server import BEAMWRIGHT, HOST, free_ports, running_server, wait_until
from tests.support.tiny_models import save_tiny_model

CONTEXT = 65536
ENDLESS = {"max_tokens": CONTEXT - 100, "end_id": -1}
ENTRY_POINTS = ("ensemble", "tensorrt_llm_bls", "tensorrt_llm")


@pytest.fixture(scope="module")
def model_flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / 'it\'s a "tiny" modèle'
    save_tiny_model(folder, max_position_embeddings=CONTEXT)
    return [f"--model={folder}", f"--kv-cache-tokens={4 * CONTEXT}"]


def stubs_of(launcher, model):
    children = psutil.Process(launcher.pid).children(recursive=True)
    return [child for child in children if f"/{model}/1/model.py" in " ".join(words_of(child))]


def open_stream(client, model, **fields):
    stream = client.stream([5, 6] if model == "tensorrt_llm" else "Hi", model=model, **fields)
    next(stream)
    return stream


def open_completion(server, **headers):
    body = {"model": "tiny", "prompt": "Hi", "stream": True, **ENDLESS}
    request = urllib.request.Request(
        f"{server.openai_url}/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json", **headers},
    )
    response = urllib.request.urlopen(request, timeout=60)
    assert response.readline().startswith(b"data:")
    return response


def last_event(response):
    lines = [line for line in response if line.startswith(b"data: {")]
    return json.loads(lines[-1].removeprefix(b"data:"))


def test_sigterm_drains_then_cancels_and_leaves_nothing(model_flags):
    flags = [*model_flags, "--drain-seconds=3", "--api-key=s3cret", "--served-model-name=tiny"]
    with (
        ThreadPoolExecutor(8) as pool,
        running_server(*flags, openai=True) as server,
        Client(server.grpc_url) as client,
        Client(server.http_url, protocol="http") as http_client,
    ):
        footprint = Footprint(server.process)
        assert footprint.regions()
        assert not any("s3cret" in word for word in footprint.words())
        with pytest.raises(OSError, match="401"):
            open_completion(server)

        completion = pool.submit(last_event, open_completion(server, Authorization="Bearer s3cret"))
        endless = [pool.submit(list, open_stream(client, m, **ENDLESS)) for m in ENTRY_POINTS]
        endless.append(pool.submit(list, open_stream(http_client, "ensemble", **ENDLESS)))
        short = open_stream(client, "ensemble", max_tokens=60, end_id=-1)
        server.process.terminate()

        assert list(short)[-1].finish_reason == "length"
        wait_until(lambda: not server.is_ready())
        assert [stream.result(60)[-1].finish_reason for stream in endless] == ["cancelled"] * 4
        assert "shutting down" in completion.result(60)["error"]["message"]
        assert server.process.wait(30) == 0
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


def port_flags():
    services = ("http", "grpc", "metrics", "openai")
    return [f"--{name}-port={port}" for name, port in zip(services, free_ports(4), strict=True)]
