"""The HTTP response to a plan: one JSON document, or server-sent events."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing
from typing import Any, Protocol

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.errors import ApiError
from beamwright.http_api.generation.deltas import Delta
from beamwright.http_api.generation.fan_out import PromptFanOut
from beamwright.http_api.generation.plan import RequestPlan
from beamwright.http_api.generation.usage import Usage
from beamwright.http_api.logged_requests import LogEntry
from beamwright_client import AsyncClient

DONE_EVENT = b"data: [DONE]\n\n"
_EVENT_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class ReplyWriter(Protocol):
    """A dialect's side of one reply. It writes either the document or the events."""

    @property
    def plan(self) -> RequestPlan: ...

    def document(self, deltas: list[Delta], usage: Usage) -> JsonObject: ...

    def events(self, delta: Delta, usage: Callable[[], Usage]) -> Iterable[bytes]: ...

    def last_events(self, usage: Usage) -> Iterable[bytes]: ...

    def error_events(self, error: ApiError) -> Iterable[bytes]: ...


class WhileConnected(Response, ABC):
    """Works on the reply while the caller is connected, and no longer."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replying = asyncio.create_task(self._reply(scope, receive, send))
        # The body has been read, so the next message can only say that the caller has left.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([replying, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            replying.cancel()
            await asyncio.wait([replying])
        if not replying.cancelled():
            replying.result()

    @abstractmethod
    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None: ...


class GeneratedResponse(WhileConnected):
    def __init__(self, client: AsyncClient, writer: ReplyWriter, log_entry: LogEntry) -> None:
        super().__init__()
        self._plan, self._writer, self._log_entry = writer.plan, writer, log_entry
        self._fan_out = PromptFanOut(client, writer.plan, log_entry)

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._fan_out.deltas()) as deltas:
            if self._plan.stream:
                # Until the first delta, an error can still have its own HTTP status.
                await send_events(self._events(await anext(deltas), deltas), send)
            else:
                response = await run_in_threadpool(self._whole, [d async for d in deltas])
                await response(scope, receive, send)

    def _whole(self, deltas: list[Delta]) -> Response:
        deltas.sort(key=lambda delta: delta.choice)
        return json_response(self._writer.document(deltas, self._fan_out.usage))

    async def _events(self, first: Delta, rest: AsyncIterator[Delta]) -> AsyncIterator[bytes]:
        writer, fan_out = self._writer, self._fan_out
        try:
            yield b"".join(writer.events(first, lambda: fan_out.usage))
            async for delta in rest:
                if chunks := b"".join(writer.events(delta, lambda: fan_out.usage)):
                    yield chunks
            yield b"".join(writer.last_events(fan_out.usage))
        except Exception as error:
            yield b"".join(writer.error_events(self._log_entry.failed(error)))


async def send_events(events: AsyncIterator[bytes], send: Send) -> None:
    await StreamingResponse(events, 200, _EVENT_HEADERS, "text/event-stream").stream_response(send)


def data_event(document: JsonObject) -> bytes:
    return b"data: " + json_bytes(document) + b"\n\n"


def named_event(name: str, /, **values: Any) -> bytes:
    return f"event: {name}\n".encode() + data_event({"type": name, **values})


def json_response(document: JsonObject | list[JsonObject]) -> Response:
    return Response(json_bytes(document), media_type="application/json")


def json_bytes(document: JsonObject | list[JsonObject]) -> bytes:
    # Only ASCII: some clients split a stream into lines at U+2028 and U+0085 too.
    return to_json(document, ensure_ascii=True, inf_nan_mode="null", fallback=_as_list)


def _as_list(array: Any) -> Any:
    return array.tolist()
