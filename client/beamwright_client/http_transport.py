"""HTTP: binary tensors for a unary model, and server-sent events for a decoupled one.

Triton refuses its `/infer` route on a decoupled model, and tritonclient knows no other.
"""

import contextlib
import json
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
from tritonclient.http import InferenceServerClient, InferInput

from beamwright_client import errors, json_tensors
from beamwright_client.transport import (
    PROBE_SECONDS,
    TLS_SCHEME,
    Access,
    ModelMetadata,
    Tensors,
    infer_inputs,
    trusting,
)

_JSON_LENGTH_HEADER = "Inference-Header-Content-Length"
_PROBE = aiohttp.ClientTimeout(total=PROBE_SECONDS)
_ERRORS_BY_STATUS: dict[int, type[errors.ClientError]] = {
    HTTPStatus.BAD_REQUEST: errors.InvalidRequestError,
    HTTPStatus.NOT_FOUND: errors.InvalidRequestError,
    HTTPStatus.SERVICE_UNAVAILABLE: errors.UnavailableError,
}


class HttpTransport:
    def __init__(self, url: str, access: Access) -> None:
        self._url = url
        self._scheme = TLS_SCHEME if access.uses_tls else "http://"
        self._tls: dict[str, Any] = {}
        if access.uses_tls:
            self._tls = {"ssl": trusting(access.ca_certs), "server_hostname": access.server_name}
        self._session = aiohttp.ClientSession(
            # With a limit, a stop could wait for the connection of the request it is to stop.
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=PROBE_SECONDS),
            headers={"Authorization": f"Bearer {access.api_key}"} if access.api_key else {},
        )

    async def is_ready(self) -> bool:
        async with self._request("GET", "health/ready", timeout=_PROBE):
            return True

    async def describe(self, name: str) -> ModelMetadata:
        async with self._request("GET", _route(name), timeout=_PROBE) as response:
            metadata = await response.json()
        async with self._request("GET", f"{_route(name)}/config", timeout=_PROBE) as response:
            return ModelMetadata.from_json(metadata, await response.json())

    async def parameters(self, name: str) -> dict[str, str]:
        return dict((await self.describe(name)).parameters)

    def infer(
        self, model: ModelMetadata, inputs: Tensors, request_id: str
    ) -> AsyncIterator[Tensors]:
        call = self._generate_stream if model.is_decoupled else self._infer_once
        return call(model, inputs, request_id)

    async def close(self) -> None:
        await self._session.close()

    async def _infer_once(
        self, model: ModelMetadata, inputs: Tensors, request_id: str
    ) -> AsyncIterator[Tensors]:
        body, json_length = InferenceServerClient.generate_request_body(
            infer_inputs(InferInput, inputs),
            request_id=request_id,
            parameters=errors.ASK_FOR_CODES,
        )
        route, headers = f"{_route(model.name)}/infer", {_JSON_LENGTH_HEADER: str(json_length)}
        async with self._request("POST", route, data=body, headers=headers) as response:
            result = InferenceServerClient.parse_response_body(
                await response.read(), header_length=response.headers.get(_JSON_LENGTH_HEADER)
            )
        if outputs := result.get_response().get("outputs"):
            yield {output["name"]: result.as_numpy(output["name"]) for output in outputs}

    async def _generate_stream(
        self, model: ModelMetadata, inputs: Tensors, request_id: str
    ) -> AsyncIterator[Tensors]:
        body = json_tensors.to_json(model, inputs) | {"id": request_id} | errors.ASK_FOR_CODES
        route = f"{_route(model.name)}/generate_stream"
        async with self._request("POST", route, json=body) as response:
            async for event in _events(response.content):
                if "error" in event:
                    raise errors.from_server(errors.ServerError, event["error"])
                if outputs := json_tensors.from_json(model, event, inputs):
                    yield outputs

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, route: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._scheme}{self._url}/v2/{route}"
        try:
            async with self._session.request(method, url, **self._tls, **options) as response:
                if response.status != HTTPStatus.OK:
                    kind = _ERRORS_BY_STATUS.get(response.status, errors.ServerError)
                    raise errors.from_server(kind, await _complaint(response))
                yield response
        except aiohttp.ClientSSLError as error:
            raise errors.AccessError(f"TLS with Triton failed: {error}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(error) or "It did not answer in time."
            raise errors.UnavailableError(
                f"Triton at {self._url} is unavailable: {reason}"
            ) from None


def _route(model_name: str) -> str:
    return f"models/{quote(model_name, safe='')}"


async def _complaint(response: aiohttp.ClientResponse) -> str:
    try:
        return json.loads((await response.read()).removeprefix(b"data:"))["error"]
    except (ValueError, KeyError, TypeError):
        return f"{response.url} answered {response.status} {response.reason}."


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[dict[str, Any]]:
    """aiohttp's own line reader has a limit that one event of logits exceeds."""
    line = bytearray()
    async for chunk in content.iter_any():
        *endings, rest = chunk.split(b"\n")
        for ending in endings:
            line += ending
            if line.startswith(b"data:"):
                yield json.loads(line.removeprefix(b"data:"))
            line.clear()
        line += rest
