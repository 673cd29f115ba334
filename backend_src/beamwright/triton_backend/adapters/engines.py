"""The other end: all the engines of a pipeline, changed together."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from beamwright.errors import EngineStoppedError, InvalidRequestError
from beamwright.triton_backend.adapters.channel import Channel, addresses_of, is_same_triton
from beamwright.triton_backend.wire.return_path import CalleeError

_LIST_SECONDS = 10
_CHANGE_SECONDS = 600


class Engines:
    def __init__(self, model_names: Sequence[str]) -> None:
        self._model_names = model_names

    def names(self) -> list[str]:
        """The names of the adapters that every engine has."""
        with self._channels(_LIST_SECONDS) as channels:
            first, *others = _ask(channels, "list")
        common = set(first).intersection(*others)
        return [name for name in first if name in common]

    def load(self, name: str, path: str, inplace: bool) -> None:
        """Loads in two phases, so that no engine serves the adapter until all have read it."""
        with self._channels(_CHANGE_SECONDS) as channels:
            if len(set(_ask(channels, "load", name, path, inplace))) > 1:
                raise InvalidRequestError(f"The files in {path!r} changed while they were read.")
            _ask(channels, "commit")

    def unload(self, name: str) -> None:
        with self._channels(_CHANGE_SECONDS) as channels:
            _ask(channels, "unload", name)

    @contextmanager
    def _channels(self, seconds: float) -> Iterator[list[Channel]]:
        with ExitStack() as stack:
            try:
                yield [
                    stack.enter_context(closing(channel))
                    for model_name in self._model_names
                    for channel in _connect(model_name, seconds)
                ]
            except OSError as error:
                raise EngineStoppedError(f"An engine did not answer: {error}") from error


def _connect(model_name: str, seconds: float) -> list[Channel]:
    channels = []
    for address in addresses_of(model_name):
        with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionRefusedError):
            connection.settimeout(seconds)
            connection.connect(address)
            if is_same_triton(connection):
                channels.append(Channel(connection.dup()))
    if not channels:
        raise EngineStoppedError(f"{model_name} is not loaded, or has no lora_dir.")
    return channels


def _ask(channels: Sequence[Channel], *order: Any) -> list[Any]:
    for channel in channels:
        channel.send(*order)
    answers = [channel.receive() for channel in channels]
    for code, value in answers:
        if code != "OK":
            raise CalleeError(code, value)
    return [value for _, value in answers]
