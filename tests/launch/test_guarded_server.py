"""One real server with all that production wants: keys, TLS, IPv6, traces and restarts."""

import asyncio
import contextlib
import io
import json
import socket
import ssl
import subprocess
import threading
import urllib.error
import urllib.request
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import psutil
import pytest
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from beamwright.cli import main
from beamwright.errors import ConfigError, EngineStoppedError
from beamwright.http_api.backend import Backend
from beamwright.http_api.settings import OpenAISettings
from beamwright.launch.addresses import bracketed
from beamwright.launch.workspace import is_alive
from beamwright.triton_backend.pipelines.disaggregation.peer import Peer
from beamwright_client import AccessError, AsyncClient, Client, UnavailableError
from beamwright_client.grpc_transport import GrpcTransport
from beamwright_client.transport import Access
from tests.launch.serving import (
    ENDLESS,
    ENTRY_POINTS,
    ask_for_classes_of_text,
    coming_back,
    open_stream,
    status_of,
    triton_of,
)
from tests.support.footprint import Footprint, words_of
from tests.support.server import BEAMWRIGHT, HOST, free_ports, running_server, wait_until

KEY, TRITON_KEY = "0123", "t:r,i=t'o\"n%s"
SITE = "https://app.example.test"
COMPLETION = {"model": "tiny", "prompt": "A private prompt", "max_tokens": 2}


def loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return HOST
    return "::1"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append((self.path, body))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def collector():
    with ThreadingHTTPServer((HOST, 0), Collector) as collector:
        collector.received = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture(scope="module")
def server(model_flags, certificates, collector, tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "chat.jinja").write_text("{{ messages[0].content }}")
    (folder / "serve.yaml").write_text(f"""
        host: "{loopback()}"
        api-key: {KEY}
        ssl-certfile: {certificates / "site.pem"}
        ssl-keyfile: {certificates / "site.key"}
        allowed-origins: [{SITE}/]
        otlp-traces-endpoint: http://{HOST}:{collector.server_port}
        chat-template: {folder / "chat.jinja"}
        served-model-name: tiny
        restart: true
    """)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BEAMWRIGHT_CONFIG", str(folder / "serve.yaml"))
        patch.setenv("BEAMWRIGHT_TRITON_API_KEY", TRITON_KEY)
        patch.setenv("BEAMWRIGHT_PORT", "tcp://127.0.0.1:1")
        with running_server(*model_flags, openai=True) as server:
            patch.undo()
            names = ("http_url", "grpc_url", "metrics_url", "openai_url")
            urls = {n: getattr(server, n).replace(HOST, bracketed(loopback())) for n in names}
            urls["grpc_url"] = f"https://{urls['grpc_url']}"
            urls["openai_url"] = urls["openai_url"].replace("http:", "https:")
            yield replace(server, **urls)


@pytest.fixture(scope="module")
def ca(certificates):
    return str(certificates / "ca.pem")


@pytest.fixture(scope="module")
def fetch(ca):
    def fetch(url, body=None, method=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            url, data, {"Content-Type": "application/json", **headers}, method=method
        )
        try:
            return urllib.request.urlopen(request, context=ssl.create_default_context(cafile=ca))
        except urllib.error.HTTPError as error:
            return error

    return fetch


def complete(server, fetch, key=KEY, **headers):
    url = f"{server.openai_url}/completions"
    return fetch(url, COMPLETION, Authorization=f"Bearer {key}", **headers)


def test_the_banner_has_addresses_that_work(server):
    for address in (server.http_url, server.grpc_url, server.metrics_url, server.openai_url):
        assert address in server.log()
    assert "Warning" not in server.log()


def test_traces_join_the_callers_and_hold_no_text(server, fetch, collector):
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    assert complete(server, fetch, traceparent="é").status == 200
    assert complete(server, fetch, traceparent=f"00-{trace}-00f067aa0ba902b7-01").status == 200

    def holds_the_trace(body):
        return bytes.fromhex(trace) in body or trace.encode() in body

    wait_until(lambda: any(holds_the_trace(body) for _, body in collector.received))
    paths, bodies = zip(*collector.received, strict=True)
    assert set(paths) == {"/v1/traces"}
    assert all(word in b"".join(bodies) for word in (b"beamwright", b"tensorrt_llm"))
    assert b"private" not in b"".join(bodies)


def test_probes_need_no_key(server, fetch, ca):
    routes = server.openai_url.removesuffix("/v1")
    for url in (
        f"{routes}/health",
        f"{routes}/live",
        f"{routes}/metrics",
        f"http://{server.http_url}/v2/health/live",
        f"http://{server.http_url}/v2/health/ready",
        f"http://{server.metrics_url}/metrics",
    ):
        assert fetch(url).status == 200
    with Client(server.grpc_url, ca_certs=ca) as client:
        assert client.is_ready()


@pytest.mark.parametrize(
    "route",
    [
        "GET ",
        "GET /models/ensemble",
        "GET /models/ensemble/config",
        "GET /models/stats",
        "GET /systemsharedmemory/status",
        "POST /models/ensemble/generate",
        "POST /models/ensemble/generate_stream",
        "POST /models/ensemble/versions/1/infer",
        "POST /repository/index",
        "POST /repository/models/ensemble/unload",
        "POST /trace/setting",
        "POST /logging",
    ],
)
def test_tritons_other_routes_need_its_key(server, fetch, route):
    method, _, path = route.partition(" ")
    for headers in ({}, {"Authorization": f"Bearer {KEY}"}):
        assert fetch(f"http://{server.http_url}/v2{path}", None, method, **headers).status == 403


def test_the_routes_have_a_key_of_their_own(server, fetch):
    assert complete(server, fetch, TRITON_KEY).status == 401
    assert json.load(complete(server, fetch))["usage"]["prompt_tokens"] > 0


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_both_clients_send_the_key_and_name_a_wrong_one(server, ca, protocol):
    url = getattr(server, f"{protocol}_url")
    options = {"protocol": protocol, "ca_certs": ca if protocol == "grpc" else None}

    async def generate():
        async with AsyncClient(url, api_key=TRITON_KEY, **options) as client:
            return await client.generate("Hi", max_tokens=3)

    with Client(url, api_key=TRITON_KEY, **options) as client:
        assert client.generate("Hi", max_tokens=3).text == asyncio.run(generate()).text
    for key in (None, "wrong"):
        with Client(url, api_key=key, **options) as client, pytest.raises(AccessError, match="key"):
            client.generate("Hi")


def test_a_wrong_key_is_named_when_the_refusal_cuts_a_write_short(server, ca):
    inputs = {"input_ids": np.zeros((1, 2**21), np.int32)}

    async def send():
        access = Access(api_key="wrong", uses_tls=True, ca_certs=ca)
        transport = GrpcTransport(server.grpc_url.removeprefix("https://"), access=access)
        try:
            for _ in range(20):
                with pytest.raises(AccessError, match="key"):
                    await anext(transport.stream("tensorrt_llm", inputs, "id"))
        finally:
            await transport.close()

    asyncio.run(send())


def test_a_failure_of_tls_is_named(server, certificates, ca):
    stranger = str(certificates / "stranger.pem")
    routes = server.openai_url.removesuffix("/v1")
    for url, options in (
        (server.grpc_url, {"ca_certs": stranger}),
        (server.grpc_url, {"ca_certs": ca, "server_name": "example.other"}),
        (routes, {"ca_certs": stranger, "protocol": "http"}),
    ):
        with Client(url, **options) as client, pytest.raises(AccessError, match="TLS"):
            client.generate("Hi")
    with Client(server.grpc_url.removeprefix("https://")) as plain:
        assert not plain.is_ready()


def test_routes_that_triton_will_not_let_in_do_not_wait_for_ever(server, ca):
    async def follow(**settings):
        backend = Backend(OpenAISettings(triton_url=server.grpc_url, **settings))
        async with backend.client, asyncio.timeout(30):
            await backend.follow()

    with pytest.raises(ConfigError, match="key is missing or wrong"):
        asyncio.run(follow(triton_ca_certs=ca))
    with pytest.raises(ConfigError, match="TLS"):
        asyncio.run(follow(triton_api_key=TRITON_KEY))


def test_the_terminal_commands_send_their_keys(server, ca, monkeypatch, capsys):
    monkeypatch.setenv("BEAMWRIGHT_SSL_CA_CERTS", ca)
    monkeypatch.setenv("BEAMWRIGHT_MODEL", "a server's own")
    generate = ["generate", "Hi", "--max-tokens=1", f"--triton={server.grpc_url}"]
    chat = ["chat", "--max-tokens=1", f"--url={server.openai_url}"]
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    assert [main(generate), main(chat)] == [1, 1]
    assert capsys.readouterr().err.count("key is missing or wrong") == 2
    monkeypatch.setenv("BEAMWRIGHT_TRITON_API_KEY", TRITON_KEY)
    monkeypatch.setenv("BEAMWRIGHT_API_KEY", KEY)
    assert [main(generate), main(chat)] == [0, 0]


def test_the_disaggregation_peer_sends_the_key(server, ca, monkeypatch):
    inputs = {"input_ids": np.int32([[5, 6]]), "request_output_len": np.int32([[1]])}

    def generate():
        peer = Peer(server.grpc_url, "tensorrt_llm", timeout_seconds=30)
        try:
            return list(peer.generate("id", inputs, ["output_ids"], {}))
        finally:
            peer.close()

    monkeypatch.setenv("BEAMWRIGHT_SSL_CA_CERTS", ca)
    with pytest.raises(EngineStoppedError, match="key is missing or wrong"):
        generate()
    monkeypatch.setenv("BEAMWRIGHT_TRITON_API_KEY", TRITON_KEY)
    assert generate()[0]["output_ids"].ravel()[:2].tolist() == [5, 6]


@pytest.mark.extended
def test_a_disaggregated_server_reaches_it(server, model_flags, ca):
    flags = ["--pipeline=disaggregated", f"--generation-url={server.grpc_url}"]
    flags += [f"--ssl-ca-certs={ca}", f"--triton-api-key={TRITON_KEY}"]
    with (
        running_server(*model_flags, *flags) as front,
        Client(front.grpc_url, api_key=TRITON_KEY) as split,
        Client(server.grpc_url, api_key=TRITON_KEY, ca_certs=ca) as whole,
    ):
        assert split.generate("Hi", max_tokens=8).text == whole.generate("Hi", max_tokens=8).text


@pytest.mark.extended
def test_routes_of_their_own_reach_it_and_serve_on_after_sigterm(server, fetch, ca):
    (port,) = free_ports(1)
    flags = [f"--triton={server.grpc_url}", f"--ssl-ca-certs={ca}", f"--port={port}"]
    flags += [f"--triton-api-key={TRITON_KEY}", "--served-model-name=tiny"]
    alone = replace(server, openai_url=f"http://{HOST}:{port}/v1")

    def health():
        with contextlib.suppress(OSError):
            return status_of(alone, "/health")

    with subprocess.Popen([*BEAMWRIGHT, "openai", *flags, "--shutdown-delay-seconds=5"]) as routes:
        try:
            wait_until(lambda: health() == 200, 120)
            routes.terminate()
            wait_until(lambda: health() == 503)
            assert (status_of(alone, "/live"), complete(alone, fetch).status) == (200, 200)
            assert routes.wait(30) == 0
        finally:
            routes.kill()


def test_only_the_allowed_origin_may_read_answers(server, fetch):
    def preflight(origin):
        asked = {"Access_Control_Request_Method": "POST"}
        asked["Access_Control_Request_Headers"] = "authorization,x-request-id"
        return fetch(f"{server.openai_url}/completions", None, "OPTIONS", Origin=origin, **asked)

    assert (preflight(SITE).status, preflight("https://other.test").status) == (200, 400)
    for key in (KEY, "wrong"):
        headers = complete(server, fetch, key, Origin=SITE).headers
        assert headers["Access-Control-Allow-Origin"] == SITE
        assert "X-Request-Id" in headers["Access-Control-Expose-Headers"]
    other = complete(server, fetch, Origin="https://other.test")
    assert "Access-Control-Allow-Origin" not in other.headers


def test_without_the_key_no_request_ends_triton(server, ca):
    triton, refusals = triton_of(server), []
    assert ask_for_classes_of_text(server).code == 403
    target = server.grpc_url.removeprefix("https://")
    for count in range(1, 31):
        with InferenceServerClient(target, ssl=True, root_certificates=ca) as client:
            headers = {"triton_grpc_error": "true"}
            client.start_stream(lambda result, error: refusals.append(error), headers=headers)
            with contextlib.suppress(InferenceServerException):
                client.async_stream_infer("tensorrt_llm", [])
            wait_until(lambda: len(refusals) == count)  # noqa: B023
    assert all("restricted" in error.message() for error in refusals)
    assert is_alive(triton)


def test_with_the_key_one_does_and_triton_comes_back(server, fetch, ca):
    triton = triton_of(server)
    old, regions = [triton, *triton.children(True)], Footprint(server.process).regions()
    with Client(server.grpc_url, api_key=TRITON_KEY, ca_certs=ca) as client:
        streams = [open_stream(client, model, **ENDLESS) for model in ENTRY_POINTS]
        with coming_back(server, "Triton"):
            ask_for_classes_of_text(server, Authorization=f"Bearer {TRITON_KEY}")
            for stream in streams:
                with pytest.raises(UnavailableError):
                    list(stream)
    assert regions
    assert not any(region.exists() for region in regions)
    assert not any(map(is_alive, old))
    wait_until(lambda: complete(server, fetch).status == 200)


def test_no_key_is_logged_and_only_triton_has_one_in_its_arguments(server):
    assert TRITON_KEY not in server.log()
    launcher = psutil.Process(server.process.pid)
    words = {one: words_of(one) for one in [launcher, *launcher.children(recursive=True)]}
    assert [one for one in words if TRITON_KEY in " ".join(words[one])] == [triton_of(server)]
    assert not any(word.endswith(f"={KEY}") for word in Footprint(server.process).words())
