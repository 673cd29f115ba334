"""The blocking client: an `AsyncClient` on an event loop of its own."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, Self, TypeVar

from beamwright_client.async_client import TEXT_MODEL, AsyncClient, ProtocolName
from beamwright_client.errors import UnavailableError
from beamwright_client.inputs import Prompt
from beamwright_client.results import Result

T = TypeVar("T")


class Client:
    """As `AsyncClient`, but each call blocks. Any number of threads may share one."""

    def __init__(
        self, url: str | None = None, *, protocol: ProtocolName = "grpc", model: str = TEXT_MODEL
    ) -> None:
        self._client = AsyncClient(url, protocol=protocol, model=model)
        self._loop = asyncio.new_event_loop()
        self._submitting = threading.Lock()
        closing = asyncio.Event()
        thread = threading.Thread(
            target=_serve, args=(self._loop, self._client, closing), name="beamwright", daemon=True
        )
        thread.start()
        # Also runs when the client is dropped and when the interpreter exits.
        self._shut_down = weakref.finalize(self, _shut_down, self._loop, closing, thread)

    def generate(self, prompt: Prompt, *, model: str | None = None, **fields: Any) -> Result:
        """Waits for the whole result. KeyboardInterrupt stops the request on the server."""
        return self._wait_for(self._client.generate(prompt, model=model, **fields))

    def stream(
        self, prompt: Prompt, *, model: str | None = None, **fields: Any
    ) -> Generator[Result, None, None]:
        """Sends the request when first read. Closing or dropping it stops the request."""
        # When this frame goes, so does the last reference to `results`, and its loop closes it.
        results = self._client.stream(prompt, model=model, **fields)
        while (result := self._wait_for(_next(results))) is not None:
            yield result

    def is_ready(self) -> bool:
        return self._shut_down.alive and self._wait_for(self._client.is_ready())

    def model_parameters(self, model: str) -> dict[str, str]:
        """The `parameters` of the model's config."""
        return self._wait_for(self._client.model_parameters(model))

    def can_stream(self, model: str | None = None) -> bool:
        """Whether the model is decoupled. The default is the one that takes text."""
        return self._wait_for(self._client.can_stream(model))

    def close(self) -> None:
        """Stops the open requests on the server, then disconnects."""
        with self._submitting:
            self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._submitting:
            if not self._shut_down.alive:
                coroutine.close()
                raise UnavailableError("The client was closed.")
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()


async def _next(results: AsyncGenerator[Result, None]) -> Result | None:
    return await anext(results, None)


def _serve(loop: asyncio.AbstractEventLoop, client: AsyncClient, closing: asyncio.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(closing.wait())
        runner.run(client.close())


def _shut_down(
    loop: asyncio.AbstractEventLoop, closing: asyncio.Event, thread: threading.Thread
) -> None:
    loop.call_soon_threadsafe(closing.set)
    # The garbage collector may run this on the loop's own thread.
    if thread is not threading.current_thread():
        thread.join()
