"""Open requests on a launched server, and its processes."""

import contextlib
import json
import urllib.error
import urllib.request

import psutil
import pytest

from tests.support.footprint import words_of
from tests.support.server import START_SECONDS, free_ports, wait_until

CONTEXT = 65536
ENDLESS = {"max_tokens": CONTEXT - 100, "end_id": -1}
ENTRY_POINTS = ("ensemble", "tensorrt_llm_bls", "tensorrt_llm")


def processes_with(launcher, text):
    children = psutil.Process(launcher.pid).children(recursive=True)
    return [child for child in children if text in " ".join(words_of(child))]


def stubs_of(launcher, model):
    return processes_with(launcher, f"/{model}/1/model.py")


def status_of(server, route):
    try:
        with urllib.request.urlopen(server.openai_url.removesuffix("/v1") + route) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def open_stream(client, model, **fields):
    stream = client.stream([5, 6] if model == "tensorrt_llm" else "Hi", model=model, **fields)
    next(stream)
    return stream


def open_completion(server, length=ENDLESS, **headers):
    body = {"model": "tiny", "prompt": "Hi", "stream": True, **length}
    request = urllib.request.Request(
        f"{server.openai_url}/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json", **headers},
    )
    response = urllib.request.urlopen(request, timeout=120)
    assert response.readline().startswith(b"data:")
    return response


def last_event(response):
    lines = [line for line in response if line.startswith(b"data: {")]
    return json.loads(lines[-1].removeprefix(b"data:"))


def port_flags():
    services = ("http", "grpc", "metrics", "openai")
    return [f"--{name}-port={port}" for name, port in zip(services, free_ports(4), strict=True)]


def triton_of(server):
    (triton,) = processes_with(server.process, "--model-repository=")
    return triton


def openai_of(server):
    return processes_with(server.process, "beamwright.cli openai")


@contextlib.contextmanager
def coming_back(server, name):
    line = f"{name} is ready again."
    count = server.log().count(line)
    yield
    wait_until(lambda: server.log().count(line) > count or server.process.poll(), START_SECONDS)
    assert server.process.poll() is None, server.log()


def ask_for_classes_of_text(server, **headers):
    body = {
        "inputs": [
            {"name": "text_input", "shape": [1, 1], "datatype": "BYTES", "data": ["Hi"]},
            {"name": "max_tokens", "shape": [1, 1], "datatype": "INT32", "data": [2]},
        ],
        "outputs": [{"name": "text_output", "parameters": {"classification": 1}}],
    }
    url = f"http://{server.http_url}/v2/models/tensorrt_llm_bls_unary/infer"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with pytest.raises(OSError) as raised:
        urllib.request.urlopen(request, timeout=60)
    return raised.value
