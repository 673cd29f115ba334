"""`preprocessing`: text to token ids."""

import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from beamwright.triton_backend import lifecycle
from beamwright.triton_backend.config.tensors import RECEIVED_AT
from beamwright.triton_backend.pipelines.tokenizer_steps import Preprocessor, load_tokenizer
from beamwright.triton_backend.wire.model_log import ENSEMBLE
from beamwright.triton_backend.wire.reply import Reply, declared_outputs, read_inputs
from beamwright.triton_backend.wire.request_decoding import Inputs, is_stop

_LANE_BYTES = (2**14, 2**17, 2**20)
"""A request with more text than one of these is tokenized aside, behind only those of its size."""


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with lifecycle.loading(args) as model_config:
            self._tokenizer, self._add_special_tokens = load_tokenizer(
                model_config, "add_special_tokens"
            )
            self._outputs = frozenset(declared_outputs(model_config))
        self._lanes = [ThreadPoolExecutor(1, "beamwright-long-texts") for _ in _LANE_BYTES]

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            reply = Reply(request)
            # Triton does not say who calls. By hand, one asks for all outputs or not for this one.
            if reply.entry and RECEIVED_AT.name in reply.wanted and reply.wanted != self._outputs:
                reply.entry, reply.is_early_step = ENSEMBLE, True
            with reply.failing_on_error():
                inputs = read_inputs(request)
                if is_stop(inputs):
                    reply.acknowledge_stop()
                elif rank := bisect_left(_LANE_BYTES, _count_text_bytes(inputs)):
                    self._answer_aside(self._lanes[rank - 1], inputs, reply)
                else:
                    self._answer(inputs, reply)

    def finalize(self) -> None:
        for lane in self._lanes:
            lane.shutdown()

    def _answer_aside(self, lane: ThreadPoolExecutor, inputs: Inputs, reply: Reply) -> None:
        seconds = reply.deadline.seconds_left()
        # The arrays are views of memory that goes with the request.
        copies = {name: array.copy() for name, array in inputs.items()}
        answer = lane.submit(self._answer, copies, reply)
        if seconds is not None:  # Tokenizing cannot be interrupted, but the caller need not wait.
            timer = threading.Timer(seconds, reply.fail, [reply.deadline.error()])
            timer.start()
            answer.add_done_callback(lambda _: timer.cancel())

    def _answer(self, inputs: Inputs, reply: Reply) -> None:
        if reply.is_closed:
            return
        with reply.failing_on_error():
            preprocessor = Preprocessor(self._tokenizer, self._add_special_tokens, inputs)
            outputs = preprocessor.compute(reply.wanted)
            shape = len(inputs["QUERY"]), 1
            outputs[RECEIVED_AT.name] = np.full(shape, reply.deadline.received_at_ns, np.int64)
            reply.send(outputs, final=True)


def _count_text_bytes(inputs: Inputs) -> int:
    return sum(sum(map(len, array.flat)) for array in inputs.values() if array.dtype == object)
