"""What vLLM's OpenAI routes and its Triton backend share: guides, biases and scores."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from beamwright.errors import InvalidRequestError

_TOKEN_ID = re.compile(r"[0-9]{1,10}")
_GUIDE_TYPES = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "catalog": "catalog",
    "grammar": "ebnf_grammar",
    "structural_tag": "structural_tag",
    "json_object": "json_schema",
}
_OLDER_NAMES = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}
_OBJECT_NAMES = ("structured_outputs", "guided_decoding")
GUIDE_NAMES = (*_OBJECT_NAMES, *_OLDER_NAMES)
_NEUTRAL_OPTIONS = ("disable_fallback", "disable_any_whitespace", "disable_additional_properties")


def guide_keywords(given: Mapping[str, Any]) -> dict[str, str]:
    """Reads the `GUIDE_NAMES` among `given`."""
    guides = [(name, kind, given.get(name)) for name, kind in _OLDER_NAMES.items()]
    for name in _OBJECT_NAMES:
        if (options := given.get(name)) is not None:
            guides += [(f"{name}.{kind}", kind, v) for kind, v in _object(name, options).items()]
    guides = [
        (name, kind, value)
        for name, kind, value in guides
        if value is not None and not (value is False and kind in (*_NEUTRAL_OPTIONS, "json_object"))
    ]
    for name, kind, _ in guides:
        if kind not in _GUIDE_TYPES:
            raise InvalidRequestError(f"{name[:100]} is not supported.")
    if len(guides) > 1:
        raise InvalidRequestError(f"Give {guides[0][0]} or {guides[1][0]}, not both.")
    if not guides:
        return {}
    name, kind, value = guides[0]
    if kind == "json_object" and value is True:
        value = {"type": "object", "additionalProperties": True}
    elif kind == "json_object":
        raise InvalidRequestError.for_field(name, value, "true or false")
    elif kind in ("regex", "grammar", "catalog") and not isinstance(value, str):
        raise InvalidRequestError.for_field(name, value, "a string")
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return {"guided_decoding_guide_type": _GUIDE_TYPES[kind], "guided_decoding_guide": text}


def _object(name: str, value: Any) -> dict[str, Any]:
    """Triton's request parameters cannot nest, so there it comes as JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise InvalidRequestError.for_field(name, value, "a JSON object")
    return parsed


def bias_keywords(logit_bias: Any) -> dict[str, list[Any]]:
    """The bias fields for a map from token ids, which JSON makes strings, to their biases."""
    if not isinstance(logit_bias, dict):
        raise InvalidRequestError.for_field("logit_bias", logit_bias, "a JSON object")
    for key in logit_bias:
        if not _TOKEN_ID.fullmatch(key):
            raise InvalidRequestError.for_field("A key of logit_bias", key, "a token id")
    ids, values = list(map(int, logit_bias)), list(logit_bias.values())
    return {"logit_bias_ids": ids, "logit_bias_values": values} if ids else {}


def ranked_log_probs(
    token: int,
    log_prob: float,
    alternatives: Sequence[tuple[int, float]],
    count: int,
    token_bytes: Callable[[int], bytes],
) -> dict[str, dict[str, Any]]:
    """vLLM's entry for one position: the token, and the `count` likeliest.

    A token that is not among the alternatives has no rank.
    """
    ranks = {other: rank for rank, (other, _) in enumerate(alternatives, 1)}
    return {
        str(each): {
            "logprob": value,
            "rank": ranks.get(each),
            "decoded_token": token_bytes(each).decode(errors="replace"),
        }
        for each, value in ((token, log_prob), *alternatives[:count])
    }
