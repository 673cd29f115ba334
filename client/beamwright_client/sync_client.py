"""The blocking client: an `AsyncClient` on an event loop of its own."""

from collections.abc import AsyncGenerator, Generator
from typing import Any, Self

from beamwright_client.async_client import TEXT_MODEL, AsyncClient, ProtocolName
from beamwright_client.inputs import Prompt
from beamwright_client.loop_thread import LoopThread
from beamwright_client.results import Result


class Client:
    """As `AsyncClient`, but each call blocks. Any number of threads may share one."""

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
        self._client = AsyncClient(
            url,
            protocol=protocol,
            model=model,
            api_key=api_key,
            ca_certs=ca_certs,
            server_name=server_name,
        )
        self._loop = LoopThread(self._client.close)

    def generate(self, prompt: Prompt, *, model: str | None = None, **fields: Any) -> Result:
        """Waits for the whole result. KeyboardInterrupt stops the request on the server."""
        return self._loop.wait_for(self._client.generate(prompt, model=model, **fields))

    def stream(
        self, prompt: Prompt, *, model: str | None = None, **fields: Any
    ) -> Generator[Result, None, None]:
        """Sends the request when first read. Closing or dropping it stops the request."""
        # When this frame goes, so does the last reference to `results`, and its loop closes it.
        results = self._client.stream(prompt, model=model, **fields)
        while (result := self._loop.wait_for(_next(results))) is not None:
            yield result

    def is_ready(self) -> bool:
        return self._loop.is_open and self._loop.wait_for(self._client.is_ready())

    def model_parameters(self, model: str) -> dict[str, str]:
        """The `parameters` of the model's config."""
        return self._loop.wait_for(self._client.model_parameters(model))

    def can_stream(self, model: str | None = None) -> bool:
        """Whether the model is decoupled. The default is the one that takes text."""
        return self._loop.wait_for(self._client.can_stream(model))

    def close(self) -> None:
        """Stops the open requests on the server, then disconnects."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


async def _next(results: AsyncGenerator[Result, None]) -> Result | None:
    return await anext(results, None)
