"""Open requests on a launched server, and its processes."""

import json
import urllib.error
import urllib.request

import psutil

from tests.support.footprint import words_of
from tests.support.server import free_ports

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
