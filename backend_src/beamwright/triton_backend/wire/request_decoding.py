"""Turns the core's input tensors into the engine's requests."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from beamwright import fields
from beamwright.errors import InvalidRequestError
from beamwright.media.transcription import EXACT_FEATURES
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
_FEATURES = ("encoder_input_features", EXACT_FEATURES)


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
    if inputs.keys().isdisjoint(("input_ids", *_FEATURES)):
        raise InvalidRequestError("input_ids is required.")
    requests = []
    num_rows = len(next(iter(inputs.values())))
    for index in range(num_rows):
        row = {name: tensor[index] for name, tensor in inputs.items()}
        with naming_row(index, num_rows):
            decoder_ids = unpadded(row, "decoder_input_ids", "decoder_input_lengths")
            request = Request(
                prompt_token_ids=prompt_of(row),
                sampling=_sampling(row),
                decoder_token_ids=decoder_ids.tolist(),
                features=_features(row),
                timeout_seconds=timeout_seconds,
            )
        requests.append(request)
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
    return unpadded(row, "input_ids", "input_lengths").tolist()


def unpadded(row: Inputs, name: str, length_name: str) -> np.ndarray:
    """Empty if the tensor is absent or empty."""
    values = row.get(name, np.empty(0, np.int32))
    length = row[length_name].item() if length_name in row and len(values) else len(values)
    if not 0 <= length <= len(values):
        allowed = f"from 0 to {len(values)}, the width of {name}"
        raise InvalidRequestError.for_field(length_name, length, allowed)
    return values[:length]


def _features(row: Inputs) -> np.ndarray | None:
    """Without `input_ids`, `input_lengths` counts frames, as TensorRT-LLM's whisper_bls has it."""
    names, length = [name for name in _FEATURES if name in row], "encoder_output_lengths"
    if len(names) > 1:
        raise InvalidRequestError(f"Give {' or '.join(names)}, not both.")
    if not names:
        if length in row:
            raise InvalidRequestError(f"{length} needs encoder_input_features.")
        return None
    features = row[names[0]] if "input_ids" in row else unpadded(row, names[0], "input_lengths")
    most = -(-len(features) // 2)
    if length in row and not 1 <= (most := row[length].item()) <= -(-len(features) // 2):
        raise InvalidRequestError.for_field(length, most, "from 1 to half the frames")
    return features[: 2 * most]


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
