"""Runs the routes as a process of their own."""

import asyncio
import socket
from contextlib import suppress

import uvicorn

from beamwright.errors import ConfigError
from beamwright.http_api.app import create_app
from beamwright.http_api.backend import Backend
from beamwright.http_api.limits import STALL_SECONDS
from beamwright.http_api.settings import OpenAISettings
from beamwright.text.tokenizer import keep_torch_out

# Longer than clients keep an idle connection (5 s in OpenAI's SDK, 60 s in many proxies), so that
# none sends a request just as this side closes it.
_KEEP_ALIVE_SECONDS = 75


def run(settings: OpenAISettings) -> None:
    """Serves until SIGINT or SIGTERM, then finishes the open requests."""
    keep_torch_out()
    with _listen(settings.host, settings.port) as listener:
        asyncio.run(_serve(settings, listener))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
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


async def _serve(settings: OpenAISettings, listener: socket.socket) -> None:
    backend = Backend(settings)
    app = create_app(backend, settings)
    app.add_api_route("/live", _live, methods=["GET", "HEAD"])
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server = uvicorn.Server(config)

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
