"""Gives each HTTP request its id, and its line in the log."""

import time
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from beamwright.http_api.errors import ApiError
from beamwright.triton_backend.request_log import MAX_ID_LENGTH, RequestLog, Tally

_HEADER = b"x-request-id"
_PRINTABLE = bytes(range(32, 127))
_PROBES = frozenset({"/health", "/live", "/metrics"})
_SCOPE_KEY = "beamwright.log_entry"
_CALLER_LEFT = 499
"""nginx's status for it, which log tools know."""


@dataclass
class LogEntry:
    """What a route tells the log."""

    wants_times: bool
    tally: Tally = field(default_factory=Tally)
    error_status: int | None = None

    @staticmethod
    def of(scope: Scope) -> "LogEntry":
        return scope[_SCOPE_KEY]

    def failed(self, error: Exception) -> ApiError:
        """Records an error in the middle of a stream, whose HTTP status has already been sent."""
        fault = ApiError.of(error)
        self.error_status = fault.status
        return fault


class LoggedRequests:
    """The id never reaches Triton, where whoever knows an id can stop its request."""

    def __init__(self, app: ASGIApp, log: RequestLog) -> None:
        self._app, self._log = app, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        received_at_ns, request_id = time.monotonic_ns(), _id_of(scope)
        scope[_SCOPE_KEY] = log_entry = LogEntry(self._log.is_on)
        status, is_whole = 0, False

        async def send_with_id(message: Message) -> None:
            nonlocal status, is_whole
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_HEADER, request_id.encode())]
            else:
                is_whole = not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            log_entry.error_status = 500
            raise
        finally:
            status = log_entry.error_status or (status if is_whole else _CALLER_LEFT)
            if status >= 400:
                log_entry.tally.finish_reasons = [
                    "cancelled" if status == _CALLER_LEFT else "error"
                ]
            # A route's pattern, since whoever reads a stored response's id can fetch its text.
            path = getattr(scope.get("route"), "path", scope["path"])
            if path not in _PROBES:
                entry = f"{scope['method']} {path}"
                self._log.request(request_id, entry, status, received_at_ns, log_entry.tally)


def _id_of(scope: Scope) -> str:
    given = next((value for name, value in scope["headers"] if name == _HEADER), b"")
    return quote(given, _PRINTABLE)[:MAX_ID_LENGTH].strip() or uuid.uuid4().hex
