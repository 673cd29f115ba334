"""What a call can raise. The classes say what to do next, whichever protocol carried it."""

import re

ASK_FOR_CODES = {"error_codes": True}
"""A request parameter. Triton gives errors no status on a gRPC stream, and 400 on `generate`."""
_ENSEMBLE_PREFIX = re.compile(r"^in ensemble '[^']*', ")
_CODE_PREFIX = re.compile(r"\[([A-Z_]+)\] ")
_TRITON_IS_DOWN = re.compile(r"Server (is )?(not ready|stopping|exiting)|has no available versions")
_RESTRICTED = re.compile(r"This (API|protocol) is restricted")
_TLS_FAILED = re.compile(r"failed to connect .*(SSL_ERROR_SSL|[Vv]erification)")
_QUEUE_IS_FULL = "The request queue is full"


class ClientError(Exception):
    """Base of the errors below."""

    code: str | None = None
    """The code that a model gave, such as `INVALID_ARG`. Triton's own errors have none."""
    reason: str = ""
    """What the server or the connection said, without the client's additions."""


class InvalidRequestError(ClientError, ValueError):
    """The request has to change."""


class AccessError(ClientError):
    """The key is missing or wrong, or TLS failed. Trying again will not help."""


class OverloadedError(ClientError):
    """The server's queue is full. Try again later."""


class UnavailableError(ClientError):
    """The server cannot be reached, is not ready, or is shutting down."""


class ServerError(ClientError):
    """A valid request failed while it ran."""


_KINDS_BY_CODE = {"INVALID_ARG": InvalidRequestError, "UNAVAILABLE": UnavailableError}


def from_server(kind: type[ClientError], message: str, url: str | None = None) -> ClientError:
    """`kind` is what the protocol's status says. A model's own code overrules it."""
    reason, code = _ENSEMBLE_PREFIX.sub("", message), None
    if coded := _CODE_PREFIX.match(reason):
        code, reason = coded[1], reason[coded.end() :]
        kind = _KINDS_BY_CODE.get(code, ServerError)
    elif _RESTRICTED.match(reason):
        kind, reason = AccessError, "Triton's API key is missing or wrong."
    elif _TLS_FAILED.match(reason):
        kind, reason = AccessError, f"TLS with Triton failed: {reason.rpartition('error: ')[2]}"
    elif _TRITON_IS_DOWN.search(reason):
        kind = UnavailableError
    # Triton has one code for a full queue and for a server that is down.
    if reason.startswith(_QUEUE_IS_FULL):
        kind = OverloadedError
    is_down = url and kind is UnavailableError
    error = kind(f"Triton at {url} is unavailable: {reason}" if is_down else reason)
    error.code, error.reason = code, reason
    return error
