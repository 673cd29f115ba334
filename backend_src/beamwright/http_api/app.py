"""All dialects' routes in one app, behind one key."""

import hmac
import os

import aiohttp
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from beamwright.errors import ConfigError, InvalidRequestError
from beamwright.http_api.anthropic import routes as anthropic
from beamwright.http_api.anthropic.writer import error_body
from beamwright.http_api.audio import routes as audio
from beamwright.http_api.backend import Backend
from beamwright.http_api.errors import ApiError
from beamwright.http_api.logged_requests import LoggedRequests
from beamwright.http_api.openai import adapters, tokenizing
from beamwright.http_api.openai import routes as openai
from beamwright.http_api.responses import routes as responses
from beamwright.http_api.responses.store import ResponseStore
from beamwright.http_api.settings import OpenAISettings
from beamwright.triton_backend.request_log import ROUTES_PREFIX_VARIABLE, RequestLog
from beamwright_client import ClientError

_GUARDED = (
    openai.router,
    tokenizing.router,
    adapters.router,
    responses.router,
    anthropic.router,
    audio.router,
)
_METRICS_TIMEOUT = aiohttp.ClientTimeout(total=5)


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        # Around all of it: `add_middleware` would not see the answer to an unexpected error.
        log = RequestLog(self.state.settings.request_log)
        return LoggedRequests(super().build_middleware_stack(), log)


def create_app(backend: Backend, settings: OpenAISettings) -> FastAPI:
    backend.client.request_id_prefix = os.environ.get(ROUTES_PREFIX_VARIABLE, "")
    app = _App(openapi_url=None)
    app.state.backend, app.state.settings, app.state.responses = backend, settings, ResponseStore()
    for router in _GUARDED:
        app.include_router(router, dependencies=[Depends(_check_key)])
    app.add_api_route("/health", _health, methods=["GET", "HEAD"])
    app.add_api_route("/metrics", _metrics)
    for kind in (ApiError, ConfigError, InvalidRequestError, ClientError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _health(request: Request) -> Response:
    await request.app.state.backend.check_health()
    return JSONResponse({"status": "ok"})


async def _metrics(request: Request) -> Response:
    """Triton's own page, for tools that look for it beside the routes."""
    address = request.app.state.settings.metrics_url
    if address is None:
        raise ApiError(404, "/metrics needs Triton's metrics address. Give --triton-metrics.")
    try:
        url = f"http://{address}/metrics"
        async with aiohttp.request("GET", url, timeout=_METRICS_TIMEOUT) as page:
            page.raise_for_status()
            return Response(await page.read(), media_type="text/plain; version=0.0.4")
    except (aiohttp.ClientError, TimeoutError):
        raise ApiError(503, f"Triton's metrics at {address} are unavailable.") from None


async def _check_key(request: Request) -> None:
    key = request.app.state.settings.api_key
    if key is None:
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = [request.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    # Headers are decoded as Latin-1, so this gives back the bytes that were sent.
    if not any(hmac.compare_digest(g.strip(" ").encode("latin-1"), key.encode()) for g in given):
        raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")


async def _error_response(request: Request, error: Exception) -> Response:
    fault = ApiError.of(error)
    is_anthropic = request.scope["path"].startswith(anthropic.router.prefix)
    return JSONResponse(
        error_body(fault) if is_anthropic else fault.body, fault.status, fault.headers
    )
