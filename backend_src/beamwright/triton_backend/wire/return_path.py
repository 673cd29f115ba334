"""The socket on which one of our models answers another. Requests still go through Triton.

Triton 2.51 cannot bring a BLS call's responses back safely. With calls on several threads its
response iterators can deadlock. It drops an error's code, loses an error that follows another
response, and keeps a stream's responses in shared memory until the stream ends.

A response is a line of JSON, followed by the bytes of each array that is not text.
"""

import json
import os
import select
import socket
import struct
import uuid
from collections.abc import Iterator, Mapping
from io import BufferedReader
from typing import Any

import numpy as np

from beamwright.errors import BeamwrightError, EngineStoppedError
from beamwright.triton_backend.request_log import Tally
from beamwright.triton_backend.wire.arrays import encode_texts

PARAMETER = "beamwright_reply_to"
"""The request parameter that holds a `ReturnPath`'s token."""

_CREDENTIALS = struct.Struct("3i")
_SEND_TIMEOUT_SECONDS = 60


class CalleeError(BeamwrightError):
    """A model that was called on the request's behalf failed. Its error is passed on as it is."""

    def __init__(self, code: str, message: str) -> None:
        """`code` is the name of one of `pb_utils.TritonError`'s."""
        super().__init__(message)
        self.code = code


class ReturnPath:
    """The caller's end, for one call. Dropping the responses cancels the call."""

    def __init__(self, model: str, tally: Tally) -> None:
        """What the callee does is added to `tally`."""
        self.token = uuid.uuid4().hex
        self._model, self._tally = model, tally
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        self._listener.bind(_address(self.token))
        self._listener.listen()

    def close(self) -> None:
        self._listener.close()

    def responses(self) -> Iterator[dict[str, np.ndarray]]:
        """Call it once Triton says that the request was taken. Leaves out empty responses."""
        with self._accept() as connection, connection.makefile("rb") as stream:
            while True:
                header = json.loads(self._whole(stream.readline()))
                self._tally.add(Tally(*header["tally"]))
                if "error" in header:
                    raise CalleeError(*header["error"])
                if outputs := header["outputs"]:
                    yield {name: self._read(stream, *layout) for name, *layout in outputs}
                if header["final"]:
                    return

    def _accept(self) -> socket.socket:
        with self._listener:
            while True:
                try:
                    connection, _ = self._listener.accept()
                except BlockingIOError:
                    raise CalleeError(
                        "INTERNAL", f"Model {self._model} is not one of Beamwright's."
                    ) from None
                # Any user of the machine can reach an abstract address.
                peer = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                )
                if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                    return connection
                connection.close()

    def _read(
        self, stream: BufferedReader, dtype: str, shape: list[int], texts: list[str] | None
    ) -> np.ndarray:
        if texts is not None:
            return encode_texts(texts).reshape(shape)
        array = np.empty(shape, dtype)
        if stream.readinto(_bytes_of(array)) < array.nbytes:
            raise self._broken()
        return array

    def _whole(self, line: bytes) -> bytes:
        if not line.endswith(b"\n"):
            raise self._broken()
        return line

    def _broken(self) -> EngineStoppedError:
        return EngineStoppedError(f"Model {self._model} stopped before it had answered.")


class SocketOutlet:
    """The callee's end."""

    def __init__(self, token: str, tally: Tally) -> None:
        """Each response takes with it what `tally` has gained."""
        self._tally = tally
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_SEND_TIMEOUT_SECONDS)
        try:
            self._socket.connect(_address(token))
        except OSError:
            self._socket.close()
            raise

    def send(self, outputs: Mapping[str, np.ndarray] | None, final: bool) -> None:
        layouts, buffers = [], []
        for name, array in (outputs or {}).items():
            texts = [text.decode() for text in array.flat] if array.dtype == object else None
            layouts.append((name, array.dtype.str, array.shape, texts))
            if texts is None:
                buffers.append(_bytes_of(np.ascontiguousarray(array)))
        self._write({"outputs": layouts, "final": final}, buffers, final)

    def fail(self, code: str, message: str) -> None:
        self._write({"error": (code, message)}, [], final=True)

    def is_cancelled(self) -> bool:
        """The caller never writes, so there is something to read only once it has gone."""
        if self._socket.fileno() < 0:
            return True
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def _write(self, header: Mapping[str, Any], buffers: list[memoryview], final: bool) -> None:
        header = {**header, "tally": self._tally.take()}
        message = b"".join([json.dumps(header).encode(), b"\n", *buffers])
        try:
            self._socket.sendall(message, socket.MSG_NOSIGNAL)
        except OSError:  # The caller has gone, which `is_cancelled` reports.
            final = True
        if final:
            self._socket.close()


def _address(token: str) -> str:
    return f"\0beamwright/reply/{token}"


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
