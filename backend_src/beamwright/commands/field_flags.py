"""A flag for each request field that makes sense in a terminal."""

import argparse
from collections.abc import Iterable
from typing import Any

from beamwright.fields import SCALAR, Field

_SCALAR_TYPES = {"INT32": int, "UINT64": int, "FP32": float, "STRING": str}
# What takes a matrix, and what only adds outputs that a terminal does not show.
_NOT_OFFERED = (
    "stream",
    "exclude_input",
    "return_",
    "num_top_log_probs",
    "draft_",
    "use_draft",
    "prompt_vocab",
    "lora_task",
)


def offered(fields: Iterable[Field]) -> list[Field]:
    return [f for f in fields if len(f.dims) == 1 and not f.keyword.startswith(_NOT_OFFERED)]


def add_arguments(parser: argparse.ArgumentParser, fields: Iterable[Field]) -> None:
    group = parser.add_argument_group("request fields")
    for field in fields:
        group.add_argument(
            "--" + field.keyword.replace("_", "-"),
            help=field.description.replace("%", "%%"),
            **_flag_options(field),
        )


def values_of(arguments: argparse.Namespace, fields: Iterable[Field]) -> dict[str, Any]:
    return {field.keyword: getattr(arguments, field.keyword) for field in fields}


def _flag_options(field: Field) -> dict[str, Any]:
    if field.wire_type == "BOOL":
        return {"action": argparse.BooleanOptionalAction}
    value = _SCALAR_TYPES[field.wire_type]
    options = {"type": value, "metavar": "TEXT" if value is str else "N"}
    return options if field.dims == SCALAR else options | {"action": "append"}
