"""Errors in OpenAI's shape, and the HTTP status that each kind gets."""

import logging
import re
from typing import Any

from starlette.exceptions import HTTPException

import beamwright_client as client
from beamwright.errors import ConfigError, InvalidRequestError

logger = logging.getLogger(__name__)

_STATUSES = (
    (InvalidRequestError, 400),
    (client.InvalidRequestError, 400),
    (client.OverloadedError, 429),
    (client.UnavailableError, 503),
    (ConfigError, 503),
    (client.ClientError, 500),
)
CONTEXT_EXCEEDED = "context_length_exceeded"
_OVERLONG = re.compile(r"but max_seq_len is \d+|^The prompt has \d+ bytes")
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, f"{error.detail}.")
        for kind, status in _STATUSES:
            if isinstance(error, kind) and status == 400 and _OVERLONG.search(str(error)):
                # Frameworks look for these words, and then trim their history.
                message = f"The request exceeds this model's maximum context length. {error}"
                return cls(status, message, code=CONTEXT_EXCEEDED)
            if isinstance(error, kind):
                return cls(status, str(error))
        logger.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "The request failed unexpectedly. The server's log has the cause.")

    @classmethod
    def cut_short(cls) -> "ApiError":
        return cls(503, "The server is shutting down, and cut this request short.")

    @property
    def headers(self) -> dict[str, str] | None:
        return _HEADERS.get(self.status)

    @property
    def body(self) -> dict[str, Any]:
        fallback = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, fallback)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }
