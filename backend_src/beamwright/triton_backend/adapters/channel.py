"""Lines of JSON between two models of one Triton.

A BLS call would reach only one of a model's instances, and each has an engine of its own.
"""

import json
import os
import socket
import struct
from typing import Any

import psutil

_MOST_INSTANCES = 64
_CREDENTIALS = struct.Struct("3i")


def addresses_of(model_name: str) -> list[str]:
    """Sockets in Linux's abstract namespace. Each instance takes the first that is free."""
    start = f"\0beamwright/{os.getppid()}/{model_name}/adapters"
    return [f"{start}/{slot}" for slot in range(_MOST_INSTANCES)]


def is_same_triton(connection: socket.socket) -> bool:
    """Checks the peer, since any process on the machine can connect to such an address,
    or take it.
    """
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    try:
        return psutil.Process(_CREDENTIALS.unpack(packed)[0]).ppid() == os.getppid()
    except psutil.Error:
        return False


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._lines = connection, connection.makefile("rb")

    def send(self, *message: Any) -> None:
        self._connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self) -> list[Any]:
        if not (line := self._lines.readline()).endswith(b"\n"):
            raise ConnectionResetError("The other model hung up.")
        return json.loads(line)

    def close(self) -> None:
        self._lines.close()
        self._connection.close()
