"""One request in flight, and how it is given up."""

import asyncio
import contextlib
import uuid

from beamwright_client.errors import ClientError, UnavailableError
from beamwright_client.inputs import stop_tensors
from beamwright_client.transport import ModelMetadata, Tensors, Transport

_READ_AHEAD = 16
_STOP_AGAIN_SECONDS = 0.25
_GIVE_UP_SECONDS = 10


class Call:
    """Reads in a task of its own, so that a cancelled caller leaves the connection whole."""

    def __init__(
        self, transport: Transport, model: ModelMetadata, inputs: Tensors, id_prefix: str = ""
    ) -> None:
        self._transport = transport
        self._model = model
        self._id = id_prefix + uuid.uuid4().hex
        self._responses: asyncio.Queue[Tensors | Exception | None] = asyncio.Queue()
        self._has_room = asyncio.Event()
        self._is_abandoned = False
        self._reader = asyncio.create_task(self._read(inputs))

    @property
    def is_open(self) -> bool:
        return not self._reader.done() and not self._is_abandoned

    async def next_response(self) -> Tensors | None:
        """The next response, or None after the last one."""
        response = await self._responses.get()
        self._has_room.set()
        if isinstance(response, Exception):
            raise response
        return response

    def abandon(self) -> asyncio.Task[None]:
        """Returns the task that ends the request on the server."""
        self._is_abandoned = True
        self._responses.put_nowait(UnavailableError("The client was closed."))
        self._has_room.set()
        return asyncio.create_task(self._stop())

    async def _read(self, inputs: Tensors) -> None:
        try:
            async for response in self._transport.infer(self._model, inputs, self._id):
                if not self._is_abandoned:
                    self._responses.put_nowait(response)
                while not self._is_abandoned and self._responses.qsize() >= _READ_AHEAD:
                    self._has_room.clear()
                    await self._has_room.wait()
            self._responses.put_nowait(None)
        except Exception as error:
            self._responses.put_nowait(error)

    async def _stop(self) -> None:
        """Hanging up is not enough: Triton keeps that from an ensemble's steps, and over HTTP.

        A stop can overtake its request, so it is sent until the request is seen to end.
        """
        with contextlib.suppress(ClientError, TimeoutError):
            async with asyncio.timeout(_GIVE_UP_SECONDS):
                stop = stop_tensors(self._model)
                while not self._reader.done():
                    async for _ in self._transport.infer(self._model, stop, self._id):
                        pass
                    await asyncio.wait([self._reader], timeout=_STOP_AGAIN_SECONDS)
        self._reader.cancel()
        await asyncio.wait([self._reader])
