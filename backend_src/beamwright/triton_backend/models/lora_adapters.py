"""`lora_adapters`: lists, loads and unloads the adapters that requests choose by name."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from beamwright.errors import InvalidRequestError, OverloadedError
from beamwright.triton_backend import lifecycle
from beamwright.triton_backend.adapters.config import ENGINES_KEY, NAMES
from beamwright.triton_backend.adapters.engines import Engines
from beamwright.triton_backend.config.model_configs import CORE
from beamwright.triton_backend.config.parameters import read_parameters
from beamwright.triton_backend.wire.arrays import decode_text, encode_texts
from beamwright.triton_backend.wire.reply import Reply, read_inputs
from beamwright.triton_backend.wire.request_decoding import Inputs, check_parameters

_MAX_OPEN_CHANGES = 64
_FRESH_SECONDS = 1
"""The routes ask for the names before each request, and a busy engine is slow to answer."""


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with lifecycle.loading(args) as model_config:
            parameters = read_parameters(model_config, {ENGINES_KEY: str})
        self._engines = Engines(parameters.get(ENGINES_KEY, CORE).split(","))
        self._changer = ThreadPoolExecutor(1, "beamwright-adapters")
        self._room = threading.Semaphore(_MAX_OPEN_CHANGES)
        self._names: list[str] | None = None
        self._fresh_until = 0.0

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            reply = Reply(request)
            with reply.failing_on_error():
                check_parameters(reply.parameters)
                self._accept(_values_of(read_inputs(request)), reply)

    def finalize(self) -> None:
        self._changer.shutdown()

    def _accept(self, values: dict[str, Any], reply: Reply) -> None:
        inplace = values.pop("load_inplace", False) if values.get("action") == "load" else False
        match values:
            case {"action": "list", **rest} if not rest:
                reply.entry = None
                _send(self._recent_names(), reply)
                return
            case {"action": "load", "lora_name": name, "lora_path": path}:
                change = partial(self._engines.load, name, path, inplace)
            case {"action": "unload", "lora_name": name, **rest} if not rest:
                change = partial(self._engines.unload, name)
            case _:
                raise InvalidRequestError(
                    "action must be list, or load with lora_name and lora_path, "
                    "or unload with lora_name."
                )
        if not self._room.acquire(blocking=False):
            raise OverloadedError(f"The request queue is full: {_MAX_OPEN_CHANGES} changes wait.")
        self._changer.submit(self._apply, change, reply)

    def _recent_names(self) -> list[str]:
        if self._names is None or time.monotonic() > self._fresh_until:
            # Set first, so that a change during the question makes its answer stale.
            self._names, self._fresh_until = None, time.monotonic() + _FRESH_SECONDS
            self._names = self._engines.names()
        return self._names

    def _apply(self, change: Callable[[], None], reply: Reply) -> None:
        with reply.failing_on_error():
            try:
                reply.deadline.seconds_left()
                change()
            finally:
                self._fresh_until = 0
                self._room.release()
            _send(self._engines.names(), reply)


def _values_of(inputs: Inputs) -> dict[str, Any]:
    if any(len(tensor) > 1 for tensor in inputs.values()):
        raise InvalidRequestError("This model takes one row at a time.")
    return {
        name: decode_text(name, tensor.item()) if tensor.dtype == object else tensor.item()
        for name, tensor in inputs.items()
    }


def _send(names: list[str], reply: Reply) -> None:
    reply.send({NAMES.name: encode_texts(names).reshape(1, len(names))}, final=True)
