"""The way back to one Triton request."""

import json
import shutil
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from beamwright import errors
from beamwright.triton_backend import arrays, tensors
from beamwright.triton_backend.request_decoding import CALLER_ID, ERRORS_AS_OUTPUT

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# By name, since Triton adds its classes to pb_utils only after it has imported the model.
_CODES = {
    errors.InvalidRequestError: "INVALID_ARG",
    errors.OverloadedError: "UNAVAILABLE",
    errors.EngineStoppedError: "UNAVAILABLE",
    errors.RequestTimeoutError: "UNAVAILABLE",
}
_LARGE_RESPONSE_BYTES = 2**20


class CalleeError(errors.BeamwrightError):
    """A model that was called on the request's behalf failed. Its error is passed on as it is."""

    def __init__(self, code: str, message: str) -> None:
        """`code` is the name of one of `pb_utils.TritonError`'s."""
        super().__init__(message)
        self.code = code


def read_inputs(request: Any) -> dict[str, np.ndarray]:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


class Reply:
    """Sends at most one final response, from any thread, and nothing after it."""

    def __init__(self, request: Any) -> None:
        self.wanted = frozenset(request.requested_output_names())
        self.parameters = _read_parameters(request)
        self.ids = (self.parameters.get(CALLER_ID, request.request_id()), request.request_id())
        """What `stop` finds the request by: the id that its client gave it, and Triton's."""
        self._sender = request.get_response_sender()
        self._lock = threading.Lock()

    @property
    def is_closed(self) -> bool:
        return self._sender is None

    def acknowledge(self) -> None:
        """For a decoupled model. Until its first response, a BLS call holds one of few threads."""
        if CALLER_ID in self.parameters:
            self._send([], final=False)

    def send(self, outputs: Mapping[str, np.ndarray], final: bool) -> None:
        wanted = {name: array for name, array in outputs.items() if name in self.wanted}
        _require_shared_memory(sum(array.nbytes for array in wanted.values()))
        self._send([pb_utils.Tensor(name, array) for name, array in wanted.items()], final)

    def forward(self, outputs: Sequence[Any], final: bool) -> None:
        """Sends tensors that another model made, without copying them."""
        self._send(outputs, final)

    def close(self) -> None:
        """Ends a decoupled request whose data has all been sent."""
        self._transmit(None, final=True)

    def fail(self, error: Exception) -> None:
        message = str(error)
        if not isinstance(error, errors.BeamwrightError):
            pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
            message = f"The server failed on this request: {error!r}"
        code = error.code if isinstance(error, CalleeError) else _CODES.get(type(error), "INTERNAL")
        if self.parameters.get(ERRORS_AS_OUTPUT) and tensors.ERROR.name in self.wanted:
            self.send({tensors.ERROR.name: arrays.encode_texts([code, message])[None]}, final=True)
            return
        failure = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
        self._transmit(pb_utils.InferenceResponse(output_tensors=[], error=failure), final=True)

    @contextmanager
    def failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def is_cancelled(self) -> bool:
        # Triton frees what this asks about when the final response is sent.
        with self._lock:
            return self._sender is not None and self._sender.is_cancelled()

    def _send(self, outputs: Sequence[Any], final: bool) -> None:
        self._transmit(pb_utils.InferenceResponse(output_tensors=outputs), final)

    def _transmit(self, response: Any, final: bool) -> None:
        with self._lock:
            sender = self._sender
            if final:
                self._sender = None
            if sender is not None:
                sender.send(response, flags=_FINAL if final else 0)


def _read_parameters(request: Any) -> dict[str, Any]:
    try:
        return json.loads(request.parameters())
    except UnicodeDecodeError as error:
        # Only HTTP lets such bytes through. A name that holds them is then refused as unknown.
        return json.loads(error.object.decode(errors="replace"))


def _require_shared_memory(size: int) -> None:
    """A final response that runs out of shared memory cannot be followed by an error."""
    if size > _LARGE_RESPONSE_BYTES and size > (free := shutil.disk_usage("/dev/shm").free):
        raise errors.GenerationError(
            f"The response takes {size} bytes, but the server has {free} bytes of shared memory "
            "free. Ask for fewer logits, or give the server a larger /dev/shm."
        )
