"""Serves requests by calling other models, each request on a thread of its own."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from beamwright.errors import OverloadedError
from beamwright.triton_backend.config.tensors import RECEIVED_AT
from beamwright.triton_backend.wire import request_decoding as decoding
from beamwright.triton_backend.wire import return_path
from beamwright.triton_backend.wire.open_requests import POLL_SECONDS, OpenRequests
from beamwright.triton_backend.wire.reply import Reply, declared_outputs, read_inputs
from beamwright.triton_backend.wire.return_path import CalleeError, ReturnPath

Tensors = Sequence[Any]


class RelayedRequest:
    """One request to a BLS model, and the calls made on its behalf."""

    def __init__(self, request: Any, reply: Reply, unary: bool) -> None:
        self.inputs = {tensor.name(): tensor for tensor in request.inputs()}
        # Calls carry the time that is left, which also holds on another machine's clock.
        self.inputs.pop(RECEIVED_AT.name, None)
        self.reply = reply
        self.ids = reply.ids
        self.is_cancelled = False
        self.own_id = f"bls-{uuid.uuid4().hex}"
        """Clients may share an id or give none, and a cancel must hit this request alone."""
        self.parameters = {
            decoding.CALLER_ID: reply.ids[0],
            decoding.CALLER_IS_UNARY: unary or bool(reply.parameters.get(decoding.CALLER_IS_UNARY)),
        }
        """What a core is told about the request."""

    def microseconds_left(self) -> int:
        """The timeout for the next call, where 0 is none."""
        return math.ceil((self.reply.deadline.seconds_left() or 0) * 1e6)

    def ask(self, model: str, inputs: Tensors, outputs: Iterable[str]) -> dict[str, Any]:
        """Calls a model that answers once."""
        (tensors,) = self.generate(model, inputs, outputs)
        return {tensor.name(): tensor for tensor in tensors}

    def generate(
        self, model: str, inputs: Tensors, outputs: Iterable[str], **parameters: Any
    ) -> Iterator[Tensors]:
        """Calls one of our models, and yields each response that holds something."""
        with closing(ReturnPath(model, self.reply.tally)) as path:
            _submit(
                model_name=model,
                request_id=self.own_id,
                inputs=list(inputs),
                requested_output_names=list(outputs),
                timeout=self.microseconds_left(),
                parameters={**parameters, **self.parameters, return_path.PARAMETER: path.token},
            )
            for response in path.responses():
                yield [pb_utils.Tensor(name, array) for name, array in response.items()]

    def is_abandoned(self) -> bool:
        return not self.is_cancelled and self.reply.is_cancelled()

    def cancel(self) -> None:
        self.is_cancelled = True


Route = Callable[[RelayedRequest], Iterator[Tensors]]
"""What a BLS model does for one request. It yields the tensors of each response."""


class Relay:
    def __init__(
        self,
        route: Route,
        send_stop: Callable[[str], None],
        model_config: Mapping[str, Any],
        max_open: int,
        route_reads_parameters: bool = False,
    ) -> None:
        """`send_stop` passes the `stop` for a request id on to the models that `route` calls."""
        self._route = route
        self._send_stop = send_stop
        self._unary = not pb_utils.using_decoupled_model_transaction_policy(model_config)
        self._outputs = declared_outputs(model_config)
        self._max_open = max_open
        self._route_reads_parameters = route_reads_parameters
        self._has_batch_axis = bool(model_config.get("max_batch_size"))
        self._open: OpenRequests[RelayedRequest] = OpenRequests()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="beamwright-watch", daemon=True)
        self._watcher.start()

    def accept(self, request: Any) -> None:
        reply = Reply(request, self._outputs)
        with reply.failing_on_error():
            if decoding.is_stop(read_inputs(request, self._has_batch_axis)):
                self._stop(request.request_id())
                reply.acknowledge_stop()
                return
            if not self._route_reads_parameters:
                decoding.check_parameters(reply.parameters)
            self._start(RelayedRequest(request, reply, self._unary))

    def close(self) -> None:
        """Triton does not wait for a request that came from another of our models."""
        while len(self._open):
            time.sleep(POLL_SECONDS)
        self._closing.set()
        self._watcher.join()

    def _start(self, relayed: RelayedRequest) -> None:
        if len(self._open) >= self._max_open:
            raise OverloadedError(f"The request queue is full: {self._max_open} requests are open.")
        self._open.add(relayed)
        try:
            threading.Thread(target=self._serve, args=(relayed,), daemon=True).start()
        except RuntimeError:
            self._open.discard(relayed)
            raise OverloadedError("The request queue is full: no thread is left.") from None

    def _serve(self, relayed: RelayedRequest) -> None:
        try:
            with relayed.reply.failing_on_error():
                self._relay(relayed)
        finally:
            self._open.discard(relayed)

    def _relay(self, relayed: RelayedRequest) -> None:
        for tensors in self._route(relayed):
            outputs = {tensor.name(): tensor.as_numpy() for tensor in tensors}
            relayed.reply.send(outputs, final=self._unary)
        if self._unary:
            relayed.reply.send({}, final=True)  # Counts only if no output asked for was made.
        relayed.reply.close()

    def _stop(self, request_id: str) -> None:
        decoding.check_stop_target(request_id)
        self._open.cancel(request_id)
        # Its target may have come through another entry point.
        self._send_stop(request_id)

    def _watch(self) -> None:
        while not self._closing.wait(POLL_SECONDS):
            try:
                self._open.cancel_abandoned()
                # Sent again each round, since the call may not have reached the core yet.
                for relayed in self._open.all():
                    if relayed.is_cancelled:
                        self._send_stop(relayed.own_id)
            except Exception as error:
                pb_utils.Logger.log_error(f"Could not pass on a cancellation: {error!r}")


def stop_on(models: Sequence[str], request_id: str) -> None:
    for model in models:
        stop = pb_utils.Tensor("stop", np.array([[True]]))
        _submit(model_name=model, request_id=request_id, inputs=[stop], requested_output_names=[])


def _submit(**request: Any) -> None:
    """Only for a request that Triton sees answered at once, by one empty response."""
    for response in pb_utils.InferenceRequest(**request).exec(decoupled=True):
        if response.has_error():  # Triton's own, such as for a model that is not loaded.
            raise CalleeError("UNAVAILABLE", response.error().message())
