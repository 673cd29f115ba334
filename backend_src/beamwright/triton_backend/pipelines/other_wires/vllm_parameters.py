"""vLLM's sampling parameters, with its defaults, as keywords of `SamplingConfig`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from beamwright import field_checks as checks
from beamwright import fields, vllm_fields
from beamwright.errors import InvalidRequestError
from beamwright.limits import MAX_TOP_LOG_PROBS
from beamwright.triton_backend.wire import arrays, request_decoding

_DEFAULTS = {
    "max_tokens": 16,
    "top_p": 1.0,
    "include_stop_words": False,
    "prompt_ignore_length": checks.INT32_MAX,
}
_OUR_NAMES = {"n": "num_return_sequences", "stop": "stop_words"}
_NEUTRAL = {"detokenize": True, "spaces_between_special_tokens": True}
_COUNTS = {"best_of": checks.integer(1), "logprobs": checks.integer(0, MAX_TOP_LOG_PROBS)}


class Parameters(NamedTuple):
    keywords: dict[str, Any]
    best_of: int | None
    logprobs: int | None


def read(inputs: Mapping[str, np.ndarray], request_parameters: Mapping[str, Any]) -> Parameters:
    """A value may come as a tensor, in `sampling_parameters`, or as a request parameter."""
    harmless = request_decoding.HARMLESS_PARAMETERS
    given: dict[str, Any] = {}
    for source in (
        _parse(inputs),
        {k: v for k, v in request_parameters.items() if k not in harmless},
    ):
        _merge(given, {name: _typed(name, value) for name, value in source.items()})
    if given.get("max_tokens", 0) is None:
        given["max_tokens"] = checks.INT32_MAX  # To vLLM, that is the context's end.
    given = {name: value for name, value in given.items() if value is not None}
    for name, neutral in _NEUTRAL.items():
        if (value := given.pop(name, neutral)) is not neutral:
            raise InvalidRequestError.for_field(name, value, json.dumps(neutral))
    best_of, logprobs = (
        check(name, given.pop(name)) if name in given else None for name, check in _COUNTS.items()
    )
    keywords = fields.keywords_from(request_decoding.fields_in(inputs))
    _merge(keywords, vllm_fields.guide_keywords(given))
    _merge(keywords, vllm_fields.bias_keywords(given.pop("logit_bias", {})))
    for name, value in given.items():
        if name not in vllm_fields.GUIDE_NAMES:
            _merge(keywords, fields.keywords_from({_OUR_NAMES.get(name, name): value}))
    if keywords.get("stream") and keywords.get("exclude_input_in_output") is False:
        raise InvalidRequestError.for_field("exclude_input_in_output", False, "true with stream")
    return Parameters(_DEFAULTS | keywords, best_of, logprobs)


def _parse(inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    if "sampling_parameters" not in inputs:
        return {}
    text = arrays.decode_text("sampling_parameters", inputs["sampling_parameters"].item())
    with suppress(ValueError):
        if isinstance(parsed := from_json(text or "{}"), dict):
            return parsed
    raise InvalidRequestError.for_field("sampling_parameters", text, "a JSON object")


def _typed(name: str, value: Any) -> Any:
    """The backend's own clients send numbers as strings."""
    field = fields.FIELDS_BY_SPELLING.get(_OUR_NAMES.get(name, name))
    is_text = field.wire_type == "STRING" if field else name in vllm_fields.GUIDE_NAMES
    if isinstance(value, str) and not is_text:
        with suppress(ValueError):
            return from_json(value.lower())
    return value


def _merge(values: dict[str, Any], more: Mapping[str, Any]) -> None:
    for name, value in more.items():
        old = values.setdefault(name, value)
        if isinstance(old, float) and isinstance(value, float):  # A tensor's is float32.
            agrees = old is value or abs(old - value) <= 1e-6 * abs(value)
        else:
            agrees = old is value or np.array_equal(
                np.asarray(old, object), np.asarray(value, object)
            )
        if not agrees:
            raise InvalidRequestError(f"{name[:100]} is given twice, with values that differ.")
