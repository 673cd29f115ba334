"""The way back to one Triton request."""

import shutil
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from beamwright import errors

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

    def __init__(self, error: Any) -> None:
        super().__init__(error.message())
        self.code = error.code()


def read_inputs(request: Any) -> dict[str, np.ndarray]:
    return {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}


class Reply:
    """Sends at most one final response, from any thread, and nothing after it."""

    def __init__(self, request: Any) -> None:
        self.wanted = frozenset(request.requested_output_names())
        self._sender = request.get_response_sender()
        self._lock = threading.Lock()

    @property
    def is_closed(self) -> bool:
        return self._sender is None

    def send(self, arrays: Mapping[str, np.ndarray], final: bool) -> None:
        wanted = {name: array for name, array in arrays.items() if name in self.wanted}
        _require_shared_memory(sum(array.nbytes for array in wanted.values()))
        self._send([pb_utils.Tensor(name, array) for name, array in wanted.items()], final)

    def forward(self, tensors: Sequence[Any], final: bool) -> None:
        """Sends tensors that another model made, without copying them."""
        self._send(tensors, final)

    def close(self) -> None:
        """Ends a decoupled request whose data has all been sent."""
        self._transmit(None, final=True)

    def fail(self, error: Exception) -> None:
        message = str(error)
        if not isinstance(error, errors.BeamwrightError):
            pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
            message = f"The server failed on this request: {error!r}"
        code = getattr(pb_utils.TritonError, _CODES.get(type(error), "INTERNAL"))
        failure = pb_utils.TritonError(
            message, error.code if isinstance(error, CalleeError) else code
        )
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

    def _send(self, tensors: Sequence[Any], final: bool) -> None:
        self._transmit(pb_utils.InferenceResponse(output_tensors=tensors), final)

    def _transmit(self, response: Any, final: bool) -> None:
        with self._lock:
            sender = self._sender
            if final:
                self._sender = None
            if sender is not None:
                sender.send(response, flags=_FINAL if final else 0)


def _require_shared_memory(size: int) -> None:
    """A final response that runs out of shared memory cannot be followed by an error."""
    if size > _LARGE_RESPONSE_BYTES and size > (free := shutil.disk_usage("/dev/shm").free):
        raise errors.GenerationError(
            f"The response takes {size} bytes, but the server has {free} bytes of shared memory "
            "free. Ask for fewer logits, or give the server a larger /dev/shm."
        )
