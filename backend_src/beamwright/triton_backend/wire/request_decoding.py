"""Turns the core's input tensors into the engine's requests."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from beamwright import fields
from beamwright.errors import InvalidRequestError
from beamwright.request import Request
from beamwright.sampling_config import SamplingConfig
from beamwright.triton_backend.wire import arrays

Inputs = Mapping[str, np.ndarray]
"""Tensors by name. Triton has checked their types and dims, and that all have the same rows."""

CALLER_ID = "beamwright_caller_id"
"""Request parameter of our BLS calls: the id of the request that the call is made for."""
CALLER_IS_UNARY = "beamwright_caller_is_unary"
ERROR_CODES = "error_codes"
"""Request parameter that puts an error's code before its message. Triton 2.51 gives no code on a
gRPC stream or /generate, and its own remedy, the header `triton_grpc_error`, can crash it."""

# /generate makes its key `id` both the request's id and a parameter.
HARMLESS_PARAMETERS = frozenset({"id", "Streaming", CALLER_ID, CALLER_IS_UNARY, ERROR_CODES})


def is_stop(inputs: Inputs) -> bool:
    return "stop" in inputs and bool(inputs["stop"].any())


def check_stop_target(request_id: str) -> None:
    if not request_id:
        raise InvalidRequestError("stop needs the id of the request to cancel, but it has no id.")


def check_parameters(names: Iterable[str]) -> None:
    """Triton's /generate route turns a misspelt key into a request parameter."""
    for name in names:
        if name in fields.FIELDS_BY_SPELLING:
            raise InvalidRequestError(f"{name} must be an input tensor, not a request parameter.")
        if name not in HARMLESS_PARAMETERS:
            raise fields.unknown_field(name)


def decode_requests(inputs: Inputs, timeout_seconds: float | None = None) -> list[Request]:
    """One request for each row of the batch."""
    if "input_ids" not in inputs:
        raise InvalidRequestError("input_ids is required.")
    requests = []
    num_rows = len(inputs["input_ids"])
    for index in range(num_rows):
        row = {name: tensor[index] for name, tensor in inputs.items()}
        with naming_row(index, num_rows):
            prompt, sampling = prompt_of(row), _sampling(row)
        requests.append(
            Request(prompt_token_ids=prompt, sampling=sampling, timeout_seconds=timeout_seconds)
        )
    return requests


@contextmanager
def naming_row(index: int, num_rows: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        if num_rows == 1:
            raise
        raise InvalidRequestError(f"Row {index}: {error}") from None


def prompt_of(row: Inputs) -> list[int]:
    token_ids = row["input_ids"]
    length = row["input_lengths"].item() if "input_lengths" in row else len(token_ids)
    if not 0 <= length <= len(token_ids):
        raise InvalidRequestError.for_field(
            "input_lengths", length, f"from 0 to {len(token_ids)}, the width of input_ids"
        )
    return token_ids[:length].tolist()


def fields_in(row: Inputs) -> dict[str, Any]:
    return {name: _value(name, row[name]) for name in row if name in fields.FIELDS_BY_SPELLING}


def _sampling(row: Inputs) -> SamplingConfig:
    spelled = fields_in(row)
    if "output_log_probs" in row:  # Only the gpt pipeline declares this spelling.
        wanted = row["output_log_probs"].item()
        if spelled.setdefault("return_log_probs", wanted) != wanted:
            raise InvalidRequestError("output_log_probs and return_log_probs must agree.")
    if np.size(row.get("image_embeddings", ())):  # Only the multimodal pipeline declares it.
        if spelled.get("prompt_vocab_size") or np.size(spelled.get("prompt_embedding_table", ())):
            raise InvalidRequestError(
                "Give images or prompt_embedding_table with prompt_vocab_size, not both."
            )
        spelled |= {"prompt_embedding_table": row["image_embeddings"], "prompt_vocab_size": None}
    return SamplingConfig(**fields.keywords_from(spelled))


def _value(name: str, tensor: np.ndarray) -> Any:
    field = fields.FIELDS_BY_SPELLING[name]
    if field.dims == fields.WORD_LIST:
        return arrays.decode_word_list(name, tensor)
    if field.wire_type == "STRING":
        texts = [arrays.decode_text(name, entry) for entry in tensor]
        return texts[0] if field.dims == fields.SCALAR else texts
    return tensor.item() if field.dims == fields.SCALAR else tensor
