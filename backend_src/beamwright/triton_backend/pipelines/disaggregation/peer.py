"""The core of another Triton server, reached through the client's gRPC transport."""

import asyncio
import os
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from beamwright.errors import BeamwrightError, ConfigError, EngineStoppedError, InvalidRequestError
from beamwright.triton_backend.wire.return_path import CalleeError
from beamwright_client import ClientError
from beamwright_client.grpc_transport import GrpcTransport
from beamwright_client.loop_thread import LoopThread
from beamwright_client.transport import TLS_SCHEME, Access, Tensors

MAX_REQUEST_BYTES = 2**31 - 2**20
"""Protobuf's limit, less room for names and shapes."""

_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # As often as Triton allows. It also makes gRPC drop a connection whose other end has gone.
    ("grpc.keepalive_time_ms", 360_000),
)
_STOP = {"stop": np.array([[True]])}
_QUIET_SECONDS = 1.0


class Peer:
    """Thread-safe."""

    def __init__(self, url: str, model: str, timeout_seconds: float) -> None:
        self._url, self._model, self._timeout_seconds = url, model, timeout_seconds
        self._access = _access_to(url)
        self._open: set[str] = set()
        self._stops: dict[str, asyncio.Task[str | None]] = {}
        self._reads: set[asyncio.Timeout] = set()
        self._heard_at = time.monotonic()
        self._fault = ""
        self._loop = LoopThread(self._disconnect)
        self._loop.wait_for(self._connect())

    def generate(
        self,
        request_id: str,
        inputs: Tensors,
        outputs: Iterable[str],
        parameters: Mapping[str, Any],
    ) -> Iterator[Tensors]:
        """Yields each response that holds something. The id must be unique."""
        if (size := sum(array.nbytes for array in inputs.values())) > MAX_REQUEST_BYTES:
            raise InvalidRequestError(
                f"With its keys and values the request takes {size} bytes, but a message to the "
                f"generation server holds {MAX_REQUEST_BYTES}. Send shorter or fewer prompts."
            )
        # When this frame goes, so does the last reference to `responses`, and its loop closes it.
        responses = self._transport.stream(self._model, inputs, request_id, outputs, parameters)
        self._open.add(request_id)
        try:
            while (response := self._loop.wait_for(self._read(responses))) is not None:
                yield response
        except ClientError as error:
            # A model's errors are passed on as a local one's would be. The rest are Triton's own.
            if error.code:
                raise CalleeError(error.code, error.reason) from None
            raise self._unavailable(error.reason or str(error)) from None
        finally:
            self._open.remove(request_id)

    def stop(self, request_id: str) -> None:
        """Waits for no answer. An id that is not ours is kept back: the server has other users."""
        if request_id in self._open:
            self._loop.wait_for(self._start_stop(request_id))

    def drain(self, seconds: float) -> None:
        """Lets open requests run this long, and stops the rest."""
        time.sleep(seconds)
        for request_id in list(self._open):
            self.stop(request_id)

    def close(self) -> None:
        self._loop.close()

    async def _connect(self) -> None:
        # With the scheme given, a host called "unix" or "xds" is still a host.
        target = f"dns:///{self._url.removeprefix(TLS_SCHEME)}"
        self._transport = GrpcTransport(target, _CHANNEL_OPTIONS, self._access)
        self._watcher = asyncio.create_task(self._watch())

    async def _disconnect(self) -> None:
        self._watcher.cancel()
        await self._transport.close()

    async def _read(self, responses: AsyncGenerator[Tensors, None]) -> Tensors | None:
        try:
            async with asyncio.timeout(None) as read:
                self._reads.add(read)
                response = await anext(responses, None)
        except TimeoutError:
            raise self._unavailable(self._fault) from None
        finally:
            self._reads.discard(read)
        self._heard_at = time.monotonic()
        return response

    async def _start_stop(self, request_id: str) -> None:
        if request_id not in self._stops:
            self._stops[request_id] = task = asyncio.create_task(self._send_stop(request_id))
            task.add_done_callback(lambda _: self._stops.pop(request_id))

    async def _send_stop(self, request_id: str) -> str | None:
        """Returns what is wrong with the server, if its answer shows that it is stuck."""
        try:
            async with asyncio.timeout(self._timeout_seconds):
                async for _ in self._transport.stream(self._model, _STOP, request_id):
                    pass
        except TimeoutError:
            return f"it has not answered for {self._timeout_seconds} s."
        except ClientError as error:
            # Not any error: a server that is draining takes nothing new, but finishes what it has.
            return error.reason if "is not healthy" in error.reason else None
        return None

    async def _watch(self) -> None:
        """A frozen server, or a lost network, closes no connection."""
        while True:
            await asyncio.sleep(_QUIET_SECONDS)
            heard_at = self._heard_at
            if not self._reads or time.monotonic() - heard_at <= _QUIET_SECONDS:
                continue
            # Unlike Triton's health check, a stop is answered by the engine's own process.
            fault = await self._send_stop(uuid.uuid4().hex)
            if fault and self._heard_at == heard_at:
                self._fault = fault
                while self._reads:
                    self._reads.pop().reschedule(0)

    def _unavailable(self, cause: str) -> BeamwrightError:
        return EngineStoppedError(f"The generation server at {self._url} is unavailable: {cause}")


def _access_to(url: str) -> Access:
    """Read from the environment, since any client can read a model's config."""
    uses_tls = url.startswith(TLS_SCHEME)
    try:
        return Access(
            api_key=os.environ.get("BEAMWRIGHT_TRITON_API_KEY"),
            uses_tls=uses_tls,
            ca_certs=os.environ.get("BEAMWRIGHT_SSL_CA_CERTS") if uses_tls else None,
        )
    except ClientError as error:
        raise ConfigError(str(error)) from None
