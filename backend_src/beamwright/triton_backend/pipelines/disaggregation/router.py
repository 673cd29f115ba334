"""One request's way through the context engine and then the generation engine."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import triton_python_backend_utils as pb_utils

from beamwright.errors import InvalidRequestError
from beamwright.triton_backend.pipelines.disaggregation.allowance import Allowance
from beamwright.triton_backend.pipelines.disaggregation.peer_tally import tallied
from beamwright.triton_backend.relay.relay import RelayedRequest, Tensors, stop_on
from beamwright.triton_backend.wire import phases
from beamwright.triton_backend.wire.phases import IS_CANCELLED, PAYLOAD
from beamwright.triton_backend.wire.request_decoding import CALLER_ID

if TYPE_CHECKING:
    from beamwright.triton_backend.pipelines.disaggregation.peer import Peer

Named = dict[str, Any]
"""Triton's tensors by name."""

_ROW = "batch_index"
# Only the engine that computes the prompt has these, so they travel around the other.
_PROMPT_SWITCHES = ("return_context_logits", "return_prompt_log_probs")
_PROMPT_OUTPUTS = frozenset(
    ("context_logits", "prompt_log_probs", "prompt_top_log_prob_ids", "prompt_top_log_probs")
) | {"num_cached_tokens"}


class Router:
    def __init__(self, context: str, generation: "str | Peer", max_open_tokens: int) -> None:
        """A model of this server is given by its name."""
        self._context = context
        self._generation = generation
        # Prompts are computed faster than answers, and each payload is held until its request ends.
        self._tokens = Allowance(max_open_tokens)

    def route(self, relayed: RelayedRequest) -> Iterator[Tensors]:
        with self._tokens.holding(self._count_tokens(relayed.inputs), relayed):
            rows = [] if relayed.is_cancelled else self._compute_prompts(relayed)
            if relayed.is_cancelled or not all(PAYLOAD in row for row in rows):
                yield from self._answer_as_cancelled(relayed)
            else:
                yield from self._continue(relayed, rows)

    def send_stop(self, request_id: str) -> None:
        if isinstance(self._generation, str):
            stop_on([self._generation], request_id)
        else:
            self._generation.stop(request_id)
        stop_on([self._context], request_id)

    def _count_tokens(self, inputs: Named) -> int:
        if "input_ids" not in inputs:
            raise InvalidRequestError("input_ids is required.")
        num_rows, width = inputs["input_ids"].shape()
        given = inputs.get("input_lengths")
        count = num_rows * width if given is None else int(given.as_numpy().clip(0, width).sum())
        if num_rows > 1 and count > self._tokens.total:
            raise InvalidRequestError(
                f"The batch has {count} prompt tokens, but max_open_tokens is "
                f"{self._tokens.total}. Send fewer rows in one request."
            )
        return count

    def _compute_prompts(self, relayed: RelayedRequest) -> list[Named]:
        """A row that was cancelled meanwhile has no payload."""
        outputs = [PAYLOAD, _ROW, *_PROMPT_OUTPUTS & relayed.reply.wanted]
        responses = relayed.generate(
            self._context, list(relayed.inputs.values()), outputs, request_type=phases.CONTEXT_ONLY
        )
        return sorted(map(_by_name, responses), key=_row_of)

    def _answer_as_cancelled(self, relayed: RelayedRequest) -> Iterator[Tensors]:
        flag = np.ones((relayed.inputs["input_ids"].shape()[0], 1), bool)
        inputs = [*relayed.inputs.values(), pb_utils.Tensor(IS_CANCELLED.name, flag)]
        return relayed.generate(self._context, inputs, relayed.reply.wanted)

    def _continue(self, relayed: RelayedRequest, rows: list[Named]) -> Iterator[Tensors]:
        inputs = {name: one for name, one in relayed.inputs.items() if name not in _PROMPT_SWITCHES}
        inputs[PAYLOAD] = _joined([row.pop(PAYLOAD) for row in rows])
        wanted = relayed.reply.wanted
        for tensors in self._generate(relayed, inputs, wanted | {_ROW}):
            response = _by_name(tensors)
            index = _row_of(response)
            response, rows[index] = response | rows[index], {}
            if kept := [tensor for name, tensor in response.items() if name in wanted]:
                yield kept

    def _generate(
        self, relayed: RelayedRequest, inputs: Named, outputs: Collection[str]
    ) -> Iterator[Tensors]:
        phase = {phases.REQUEST_TYPE: phases.GENERATION_ONLY}
        if isinstance(self._generation, str):
            yield from relayed.generate(self._generation, list(inputs.values()), outputs, **phase)
            return
        # The client's id stays here, since the other server's own clients may use the same one.
        parameters = relayed.parameters | phase | {CALLER_ID: relayed.own_id}
        parameters["timeout"] = relayed.microseconds_left()
        arrays = {name: tensor.as_numpy() for name, tensor in inputs.items()}
        ask = partial(self._generation.generate, relayed.own_id, parameters=parameters)
        for response in tallied(ask, arrays, outputs, relayed.reply.tally):
            yield [pb_utils.Tensor(name, array) for name, array in response.items()]


def _by_name(tensors: Tensors) -> Named:
    return {tensor.name(): tensor for tensor in tensors}


def _row_of(response: Mapping[str, Any]) -> int:
    return response[_ROW].as_numpy().item()


def _joined(payloads: Tensors) -> Any:
    if len(payloads) == 1:
        return payloads[0]
    return pb_utils.Tensor(PAYLOAD, phases.join([payload.as_numpy() for payload in payloads]))
