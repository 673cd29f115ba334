"""The way back to one Triton request."""

import json
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from beamwright import errors
from beamwright.triton_backend.request_log import Tally
from beamwright.triton_backend.wire import return_path, shared_memory
from beamwright.triton_backend.wire.deadline import Deadline
from beamwright.triton_backend.wire.model_log import ModelLog
from beamwright.triton_backend.wire.request_decoding import CALLER_ID, ERROR_CODES
from beamwright.triton_backend.wire.return_path import CalleeError, SocketOutlet

_FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
# By name, since Triton adds its classes to pb_utils only after it has imported the model.
_CODES: dict[type, str] = {
    errors.InvalidRequestError: "INVALID_ARG",
    errors.NotFoundError: "NOT_FOUND",
    errors.OverloadedError: "UNAVAILABLE",
    errors.EngineStoppedError: "UNAVAILABLE",
    errors.RequestTimeoutError: "UNAVAILABLE",
}


def code_of(error: Exception) -> str:
    return error.code if isinstance(error, CalleeError) else _CODES.get(type(error), "INTERNAL")


def read_inputs(request: Any, has_batch_axis: bool = True) -> dict[str, np.ndarray]:
    inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
    # Triton lets a batch of no rows through if it has one row's data, and drops its batch axis.
    if has_batch_axis and any(array.ndim < 2 for array in inputs.values()):
        raise errors.InvalidRequestError("The batch has 0 rows, but needs at least 1.")
    return inputs


def declared_outputs(model_config: Mapping[str, Any]) -> list[str]:
    return [output["name"] for output in model_config["output"]]


class Reply:
    """Sends at most one final response, from any thread, and nothing after it."""

    def __init__(self, request: Any, order: Sequence[str] = ()) -> None:
        """Triton keeps the order of a response's outputs. With `order`, it is that one."""
        self.wanted = frozenset(request.requested_output_names())
        self._order = order
        self.parameters = _read_parameters(request)
        self.ids = (self.parameters.get(CALLER_ID, request.request_id()), request.request_id())
        """What `stop` finds the request by: the id that its client gave it, and Triton's."""
        self.deadline = Deadline(request, self.parameters)
        self.tally = Tally()
        self.entry = ModelLog.entry_of(request)
        """Where the log says that it came in. None if another hop logs it."""
        self.is_early_step = False
        """Whether this is an early step of an ensemble.

        The last step logs the request, unless this one fails.
        """
        self._lock = threading.Lock()
        self._outlet: _TritonOutlet | SocketOutlet | None
        self._outlet = triton = _TritonOutlet(request.get_response_sender())
        if return_path.PARAMETER in self.parameters:
            # A token that leads nowhere stays among the parameters, and is refused as unknown.
            with suppress(OSError):
                self._outlet = SocketOutlet(self.parameters[return_path.PARAMETER], self.tally)
                self.entry = None
                del self.parameters[return_path.PARAMETER]
                triton.send({}, final=True)

    @property
    def is_closed(self) -> bool:
        return self._outlet is None

    def send(self, outputs: Mapping[str, np.ndarray], final: bool) -> None:
        names = (name for name in self._order or outputs if name in outputs)
        self._send({name: outputs[name] for name in names if name in self.wanted}, final)

    def close(self) -> None:
        """Ends a decoupled request whose data has all been sent."""
        self._send(None, final=True)

    def acknowledge_stop(self) -> None:
        """Clients repeat a `stop`, so only its target is logged."""
        self.entry = None
        self.send({}, final=True)

    def fail(self, error: Exception) -> None:
        message = str(error)
        if not isinstance(error, errors.BeamwrightError):
            pb_utils.Logger.log_error("".join(traceback.format_exception(error)))
            message = f"The server failed on this request: {error!r}"
        code = code_of(error)
        if self.parameters.get(ERROR_CODES):
            message = f"[{code}] {message}"
        with self._lock:
            outlet, self._outlet = self._outlet, None
            if outlet is not None:
                self.tally.finish_reasons = ["cancelled" if code == "CANCELLED" else "error"]
                self._log(code)
                outlet.fail(code, message)

    @contextmanager
    def failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def is_cancelled(self) -> bool:
        # Triton frees what this asks about when the final response is sent.
        with self._lock:
            return self._outlet is not None and self._outlet.is_cancelled()

    def _send(self, outputs: Mapping[str, np.ndarray] | None, final: bool) -> None:
        with self._lock:
            if self._outlet is not None:
                self._outlet.send(outputs, final)
                if final and not self.is_early_step:
                    self._log("OK")
            if final:
                self._outlet = None

    def _log(self, code: str) -> None:
        if self.entry:
            since = self.deadline.received_at_ns
            ModelLog.lines.request(self.ids[1], self.entry, code, since, self.tally)


class _TritonOutlet:
    def __init__(self, sender: Any) -> None:
        self._sender = sender
        self.is_cancelled = sender.is_cancelled

    def send(self, outputs: Mapping[str, np.ndarray] | None, final: bool) -> None:
        flags = _FINAL if final else 0
        if outputs is None:
            self._sender.send(None, flags=flags)
            return
        tensors = [pb_utils.Tensor(name, array) for name, array in outputs.items()]
        with shared_memory.room_for(tensors, sum(array.nbytes for array in outputs.values())):
            self._sender.send(pb_utils.InferenceResponse(output_tensors=tensors), flags=flags)

    def fail(self, code: str, message: str) -> None:
        error = pb_utils.TritonError(message, getattr(pb_utils.TritonError, code))
        self._sender.send(pb_utils.InferenceResponse(output_tensors=[], error=error), flags=_FINAL)


def _read_parameters(request: Any) -> dict[str, Any]:
    try:
        return json.loads(request.parameters())
    except UnicodeDecodeError as error:
        # Only HTTP lets such bytes through. A name that holds them is then refused as unknown.
        return json.loads(error.object.decode(errors="replace"))
