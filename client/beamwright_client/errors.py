"""What a call can raise. The classes say what to do next, whichever protocol carried it."""

import re

_ENSEMBLE_PREFIX = re.compile(r"^in ensemble '[^']*', ")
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


def from_server(kind: type[ClientError], message: str) -> ClientError:
    """Triton has one status for a full queue and for a server that is down."""
    message = _ENSEMBLE_PREFIX.sub("", message)
    return OverloadedError(message) if message.startswith(_QUEUE_IS_FULL) else kind(message)
