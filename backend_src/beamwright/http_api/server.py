"""Runs the routes as a process of their own."""

import asyncio
import math
import re
import signal
import socket
import time
from contextlib import suppress
from types import FrameType

import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from beamwright.errors import ConfigError
from beamwright.http_api.app import create_app
from beamwright.http_api.backend import Backend
from beamwright.http_api.limits import STALL_SECONDS
from beamwright.http_api.settings import OpenAISettings
from beamwright.text.tokenizer import keep_torch_out
from beamwright_client.transport import traceparent

# Longer than clients keep an idle connection (5 s in OpenAI's SDK, 60 s in many proxies), so that
# none sends a request just as this side closes it.
_KEEP_ALIVE_SECONDS = 75
_TRACEPARENT = re.compile(rb"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def run(settings: OpenAISettings) -> None:
    """Serves until SIGINT or SIGTERM, then finishes the open requests."""
    keep_torch_out()
    with _listen(settings.host, settings.port) as listener:
        asyncio.run(_serve(settings, listener))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, OverflowError) as error:
        raise ConfigError(f"The OpenAI routes cannot use port {port} on {host}: {error}") from error
    # Connections inherit this. Without it, a small write can wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux has it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, STALL_SECONDS * 1000)
    return listener


async def _live() -> dict[str, str]:
    """Unlike /health, this does not fail while Triton restarts."""
    return {"status": "ok"}


class _Server(uvicorn.Server):
    """After a first SIGTERM, goes on serving until a balancer has seen /health fail."""

    def __init__(self, config: uvicorn.Config, backend: Backend, delay_seconds: int) -> None:
        super().__init__(config)
        self._backend, self._delay_seconds = backend, delay_seconds
        self._stop_at = math.inf

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM and self._delay_seconds and not self._backend.is_stopping:
            self._backend.is_stopping = True
            self._stop_at = time.monotonic() + self._delay_seconds
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or time.monotonic() >= self._stop_at


def _allowing_origins(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """Around the whole app, so that a page can read an unexpected error too."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id", "Retry-After"],
    )


def _passing_traces_on(app: ASGIApp) -> ASGIApp:
    async def passing(scope: Scope, receive: Receive, send: Send) -> None:
        # The standard has a malformed header ignored.
        given = dict(scope["headers"]).get(b"traceparent", b"")
        traceparent.set(given.decode() if _TRACEPARENT.fullmatch(given) else None)
        await app(scope, receive, send)

    return passing


async def _serve(settings: OpenAISettings, listener: socket.socket) -> None:
    backend = Backend(settings)
    app = create_app(backend, settings)
    app.add_api_route("/live", _live, methods=["GET", "HEAD"])
    config = uvicorn.Config(
        _allowing_origins(_passing_traces_on(app), settings.allowed_origins),
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = _Server(config, backend, settings.shutdown_delay_seconds)

    async def follow() -> None:
        try:
            await backend.follow()
        except Exception:
            server.should_exit = True
            raise

    following = asyncio.create_task(follow())
    try:
        await server.serve([listener])
    finally:
        following.cancel()
        await backend.client.close()
    with suppress(asyncio.CancelledError):
        await following
