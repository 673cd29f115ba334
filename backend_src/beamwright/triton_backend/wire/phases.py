"""How a core is asked for one phase of a request, and how the KV payloads lie in a tensor.

Each payload follows a 64-bit word that holds its length, and zeros may pad it. So a batch is either
its rows padded to one width, or all its payloads end to end, which wastes nothing on short prompts.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from beamwright.errors import InvalidRequestError
from beamwright.fields import SCALAR
from beamwright.request import Request
from beamwright.triton_backend.config.tensors import PHASE_PARAMS, TensorSpec

REQUEST_TYPE = "request_type"
BOTH_PHASES = "context_and_generation"
CONTEXT_ONLY = "context_only"
GENERATION_ONLY = "generation_only"
PAYLOAD = PHASE_PARAMS.name
IS_CANCELLED = TensorSpec("is_cancelled", "BOOL", SCALAR)
"""Set by an earlier step of a pipeline, so that the core answers in its usual form."""

_REQUEST_TYPES = (BOTH_PHASES, CONTEXT_ONLY, GENERATION_ONLY)
_WORD = np.dtype("<u8")


def _request_type(parameters: Mapping[str, Any], has_payload: bool) -> str:
    request_type = parameters.get(REQUEST_TYPE, BOTH_PHASES)
    if request_type not in _REQUEST_TYPES:
        allowed = f"one of {', '.join(_REQUEST_TYPES)}"
        raise InvalidRequestError.for_field(REQUEST_TYPE, request_type, allowed)
    if has_payload != (request_type == GENERATION_ONLY):
        raise InvalidRequestError(
            f"{REQUEST_TYPE} is {request_type}, which "
            + (f"takes no {PAYLOAD}." if has_payload else f"needs {PAYLOAD}.")
        )
    return request_type


def assign(
    rows: list[Request],
    inputs: Mapping[str, np.ndarray],
    parameters: Mapping[str, Any],
    wanted: Collection[str],
) -> list[Request]:
    """Limits a request's rows to the phase that its parameters name."""
    request_type = _request_type(parameters, PAYLOAD in inputs and inputs[PAYLOAD].size > 0)
    if np.any(inputs.get(IS_CANCELLED.name, False)):
        return [replace(row, is_cancelled=True) for row in rows]
    if request_type == BOTH_PHASES:
        return rows
    if request_type == CONTEXT_ONLY:
        if PAYLOAD not in wanted:
            raise InvalidRequestError(
                f"{REQUEST_TYPE} is {CONTEXT_ONLY}, so {PAYLOAD} must be among the outputs."
            )
        return [replace(row, context_only=True) for row in rows]
    payloads = _split(inputs[PAYLOAD], len(rows))
    return [
        replace(row, context_phase_params=payload)
        for row, payload in zip(rows, payloads, strict=True)
    ]


def encode(payload: bytes) -> np.ndarray:
    """One row's tensor."""
    words = np.zeros(1 + _words_for(len(payload)), _WORD)
    words[0] = len(payload)
    words[1:].view(np.uint8)[: len(payload)] = np.frombuffer(payload, np.uint8)
    return words.view(np.uint8)[np.newaxis]


def join(rows: Sequence[np.ndarray]) -> np.ndarray:
    """The rows' tensors end to end, folded so that Triton sees the request's batch axis."""
    padding = np.zeros((1, -sum(row.size for row in rows) % (len(rows) * _WORD.itemsize)), np.uint8)
    return np.concatenate([*rows, padding], axis=1).reshape(len(rows), -1)


def _split(tensor: np.ndarray, num_rows: int) -> list[bytes]:
    payloads = []
    if tensor.size % _WORD.itemsize == 0:
        payloads = [*_read(tensor.reshape(-1).view(_WORD), most=num_rows + 1)]
    if len(payloads) != num_rows:
        raise InvalidRequestError(
            f"{PAYLOAD} is damaged, or does not hold one {CONTEXT_ONLY} result for each row."
        )
    return payloads


def _read(words: np.ndarray, most: int) -> Iterator[bytes]:
    starts = words != 0
    position = 0
    for _ in range(most):
        if not starts[position:].any():
            return
        position += int(starts[position:].argmax())
        length = int(words[position])
        yield words[position + 1 :].view(np.uint8)[:length].tobytes()
        position = min(position + 1 + _words_for(length), len(words))


def _words_for(num_bytes: int) -> int:
    return -(-num_bytes // _WORD.itemsize)
