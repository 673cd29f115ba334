"""What a call can raise. The classes say what to do next, whichever protocol carried it."""

import re

ASK_FOR_CODES = {"error_codes": True}
"""A request parameter. Triton gives errors no status on a gRPC stream, and 400 on `generate`."""
_ENSEMBLE_PREFIX = re.compile(r"^in ensemble '[^']*', ")
_CODE_PREFIX = re.compile(r"\[([A-Z_]+)\] ")
_TRITON_IS_DOWN = re.compile(r"Server (is )?(not ready|stopping|exiting)|has no available versions")
_QUEUE_IS_FULL = "The request queue is full"


class ClientError(Exception):
    """Base of the errors below."""


class InvalidRequestError(ClientError, ValueError):
    """The request has to change."""


class OverloadedError(ClientError):
    """The server's queue is full. Try again later."""


class UnavailableError(ClientError):
    """The server cannot be reached, is not ready, or is shutting down."""


class ServerError(ClientError):
    """A valid request failed while it ran."""


_KINDS_BY_CODE = {"INVALID_ARG": InvalidRequestError, "UNAVAILABLE": UnavailableError}


def from_server(kind: type[ClientError], message: str) -> ClientError:
    """`kind` is what the protocol's status says. A model's own code overrules it."""
    message = _ENSEMBLE_PREFIX.sub("", message)
    if coded := _CODE_PREFIX.match(message):
        kind, message = _KINDS_BY_CODE.get(coded[1], ServerError), message[coded.end() :]
    elif _TRITON_IS_DOWN.search(message):
        kind = UnavailableError
    # Triton has one code for a full queue and for a server that is down.
    return OverloadedError(message) if message.startswith(_QUEUE_IS_FULL) else kind(message)
