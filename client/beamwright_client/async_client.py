"""The client's logic, written once. `Client` runs it on a thread."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal, Self

from beamwright_client.call import Call
from beamwright_client.errors import ClientError, InvalidRequestError, UnavailableError
from beamwright_client.inputs import Prompt, request_tensors
from beamwright_client.results import Result, join_results, read_result
from beamwright_client.transport import TLS_SCHEME, Access, ModelMetadata, Tensors, Transport

ProtocolName = Literal["grpc", "http"]
TEXT_MODEL = "ensemble"
_TOKEN_MODEL = "tensorrt_llm"
_RENAMED_TOKEN_MODEL = "beamwright_core"
"""The core's name in the llmapi pipeline, where `tensorrt_llm` takes text."""
_DEFAULT_URLS = {"grpc": "127.0.0.1:8001", "http": "127.0.0.1:8000"}


class AsyncClient:
    """Connects on first use, and then belongs to that event loop. Calls may overlap freely.

    `url` is HOST:PORT. `model` is the entry point for text; token ids go to `tensorrt_llm`.
    After https:// it means TLS, which trusts the PEM file `ca_certs` if given, and expects
    `server_name` in the certificate in place of the host.
    """

    request_id_prefix = ""
    """Starts the otherwise random id of each request, by which the server's log knows it."""

    def __init__(
        self,
        url: str | None = None,
        *,
        protocol: ProtocolName = "grpc",
        model: str = TEXT_MODEL,
        api_key: str | None = None,
        ca_certs: str | None = None,
        server_name: str | None = None,
    ) -> None:
        if protocol not in _DEFAULT_URLS:
            raise ValueError(f'protocol is {protocol!r}, but must be "grpc" or "http".')
        url = url or _DEFAULT_URLS[protocol]
        self._url = url.removeprefix(TLS_SCHEME).removeprefix("http://").rstrip("/")
        if "/" in self._url:
            raise InvalidRequestError(f"url is {url!r}, but must be HOST:PORT.")
        self._access = Access(
            api_key=api_key,
            uses_tls=url.startswith(TLS_SCHEME),
            ca_certs=ca_certs,
            server_name=server_name,
        )
        self._protocol = protocol
        self._text_model = model
        self._transport: Transport | None = None
        self._is_closed = False
        self._models: dict[str, ModelMetadata] = {}
        self._calls: set[Call] = set()
        self._stoppers: set[asyncio.Task[None]] = set()

    async def generate(self, prompt: Prompt, *, model: str | None = None, **fields: Any) -> Result:
        """Waits for the whole result. Cancelling the task stops the request on the server."""
        async with contextlib.aclosing(self._results(prompt, model, fields, False)) as results:
            return join_results([result async for result in results])

    def stream(
        self, prompt: Prompt, *, model: str | None = None, **fields: Any
    ) -> AsyncGenerator[Result, None]:
        """Sends the request when first read. Closing or dropping it stops the request."""
        return self._results(prompt, model, fields, True)

    async def is_ready(self) -> bool:
        try:
            return await self._connection().is_ready()
        except ClientError:
            return False

    async def model_parameters(self, model: str) -> dict[str, str]:
        """The `parameters` of the model's config."""
        try:
            return await self._connection().parameters(model)
        except UnavailableError:
            self._models.clear()  # Triton may come back with other tensors under these names.
            raise

    async def infer(self, model: str, inputs: Tensors) -> Tensors:
        """Calls a model that answers once and generates nothing, with its own tensors."""
        responses = self._connection().infer(
            await self._describe(model), inputs, self.request_id_prefix
        )
        return {name: array async for response in responses for name, array in response.items()}

    async def can_stream(self, model: str | None = None) -> bool:
        """Whether the model is decoupled. The default is the one that takes text."""
        return (await self._connection().describe(model or self._text_model)).is_decoupled

    async def close(self) -> None:
        """Stops the open requests on the server, then disconnects."""
        self._is_closed = True
        for call in list(self._calls):
            self._release(call)
        if self._stoppers:
            await asyncio.wait(self._stoppers)
        if self._transport is not None:
            await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _results(
        self, prompt: Prompt, name: str | None, fields: Mapping[str, Any], stream: bool
    ) -> AsyncGenerator[Result, None]:
        is_text = isinstance(prompt, str)
        model = await self._describe(name or (self._text_model if is_text else _TOKEN_MODEL))
        if not (name or is_text or "input_ids" in model.inputs):
            model = await self._describe(_RENAMED_TOKEN_MODEL)
        inputs = request_tensors(model, prompt, fields, stream=stream)
        call = Call(self._connection(), model, inputs, self.request_id_prefix)
        self._calls.add(call)
        try:
            result = None
            while (response := await call.next_response()) is not None:
                result = read_result(response)
                yield result
            if result is None or not any(sequence.finish_reason for sequence in result.sequences):
                raise UnavailableError(f"Triton at {self._url} hung up before the request ended.")
        finally:
            self._release(call)

    async def _describe(self, name: str) -> ModelMetadata:
        if name not in self._models:
            self._models[name] = await self._connection().describe(name)
        return self._models[name]

    def _connection(self) -> Transport:
        if self._is_closed:
            raise UnavailableError("The client was closed.")
        if self._transport is None:
            self._transport = _open_transport(self._protocol, self._url, self._access)
        return self._transport

    def _release(self, call: Call) -> None:
        """Does not wait: under some frameworks, every await in a cancelled task fails at once."""
        self._calls.discard(call)
        if call.is_open:
            stopper = call.abandon()
            self._stoppers.add(stopper)
            stopper.add_done_callback(self._stoppers.discard)


def _open_transport(protocol: ProtocolName, url: str, access: Access) -> Transport:
    # Each protocol's libraries take a while to import.
    if protocol == "grpc":
        from beamwright_client.grpc_transport import GrpcTransport

        return GrpcTransport(url, access=access)
    from beamwright_client.http_transport import HttpTransport

    return HttpTransport(url, access)
