"""An engine's end: it does what `lora_adapters` asks, on threads that do not decode."""

import errno
import os
import socket
import threading
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from beamwright.errors import BeamwrightError, ConfigError
from beamwright.triton_backend.adapters.channel import Channel, addresses_of, is_same_triton
from beamwright.triton_backend.wire.reply import code_of

if TYPE_CHECKING:
    from beamwright.engine.engine import Engine


class AdapterListener:
    def __init__(self, model_name: str, engine: "Engine") -> None:
        if not os.path.isdir(folder := engine.config.lora_dir or ""):
            raise ConfigError(f"lora_dir is {folder!r}, but there is no such folder.")
        self._engine = engine
        self._socket = socket.socket(socket.AF_UNIX)
        self._bind(model_name)
        self._socket.listen()
        threading.Thread(target=self._listen, name="beamwright-adapters", daemon=True).start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _bind(self, model_name: str) -> None:
        for address in addresses_of(model_name):
            try:
                return self._socket.bind(address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        raise ConfigError(f"{model_name} has more instances than lora_dir can serve.")

    def _listen(self) -> None:
        while self._socket.fileno() >= 0:
            with suppress(OSError):
                connection, _ = self._socket.accept()
                if is_same_triton(connection):
                    # A thread that ends takes its OpenMP team along, which would slow the engine's.
                    threading.Thread(target=self._answer, args=[connection], daemon=True).start()
                else:
                    connection.close()

    def _answer(self, connection: socket.socket) -> None:
        with closing(Channel(connection)) as channel, suppress(ConnectionError):
            try:
                channel.send("OK", self._do(channel))
            except BeamwrightError as error:
                channel.send(code_of(error), str(error))

    def _do(self, channel: Channel) -> Any:
        order, adapters = channel.receive(), self._engine.adapters
        match order:
            case ["load", name, path, inplace]:
                with adapters.loading(name, path, inplace) as adapter:
                    channel.send("OK", adapter.digest.hex())
                    channel.receive()  # The word to go on. If another engine failed, a hang-up.
            case ["unload", name]:
                adapters.unload(name)
        return adapters.names
