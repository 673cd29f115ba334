"""Every error Beamwright raises on purpose. Each message is a sentence fit to show a user."""

import reprlib


class BeamwrightError(Exception):
    """Base of the errors below."""


class ConfigError(BeamwrightError, ValueError):
    """The settings, the model or the installation cannot do what was asked."""


class InvalidRequestError(BeamwrightError, ValueError):
    """The caller has to change the request. Triton's INVALID_ARG, HTTP 400."""

    @classmethod
    def for_field(cls, name: str, value: object, allowed: str) -> "InvalidRequestError":
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # As it was typed, before float32 rounded it.
        return cls(f"{name} is {reprlib.repr(value)}, but must be {allowed}.")


class NotFoundError(InvalidRequestError):
    """The adapter to load or unload is not there. Triton's NOT_FOUND, HTTP 404."""


class OverloadedError(BeamwrightError):
    """The queue is full. Triton's UNAVAILABLE, HTTP 429."""


class EngineStoppedError(BeamwrightError):
    """The engine has shut down or died. Triton's UNAVAILABLE, HTTP 503."""


class RequestTimeoutError(BeamwrightError):
    """The request's own time limit passed before it ended."""


class GenerationError(BeamwrightError):
    """A valid request failed while it ran. Triton's INTERNAL, HTTP 500."""
