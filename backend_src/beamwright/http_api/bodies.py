"""What the dialects' request bodies share. The field table's fields pass through them unchecked."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from beamwright.fields import FIELDS_BY_SPELLING, nearest_field
from beamwright.http_api import limits
from beamwright.http_api.errors import ApiError
from beamwright.vllm_fields import GUIDE_NAMES

_LONGEST_NAME_SHOWN = 64
# In the location of a fault, Pydantic puts the `type` of a union's member as if it were a key.
_UNION_TAG = re.compile(
    r"(^tool_choice|^response_format|^text\.format|(?:\.content|^input)\.\d+)\.\w+"
)

JsonObject = dict[str, Any]
# No character that JSON would escape, since the name is written into a grammar and read back.
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
FEW_MESSAGES = Field(max_length=limits.MAX_MESSAGES, fail_fast=True)
FEW_TOOLS = Field(max_length=limits.MAX_TOOLS, fail_fast=True)


def text_as_parts(part_type: str) -> BeforeValidator:
    return BeforeValidator(
        lambda given: [{"type": part_type, "text": given}] if isinstance(given, str) else given
    )


class Schema(BaseModel):
    """A null means unset. A key that is neither a field nor listed below is refused."""

    model_config = ConfigDict(strict=True, frozen=True, extra="allow")
    inert_keys: ClassVar[Collection[str]] = ()
    """Accepted and dropped, since they cannot change the output."""
    forwarded_keys: ClassVar[Collection[str]] = ()
    """Kept in `model_extra`, to be checked by `SamplingConfig`."""

    @model_validator(mode="before")
    @classmethod
    def _sort_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise PydanticCustomError("object", "Input should be a JSON object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        known.update(cls.forwarded_keys)
        kept = {k: v for k, v in given.items() if v is not None and k not in cls.inert_keys}
        for key in kept:
            if key not in known:
                shown = key[:_LONGEST_NAME_SHOWN]
                nearest = nearest_field(shown, known, least_likeness=0.7)
                hint = f" Did you mean {nearest}?" if nearest else ""
                raise PydanticCustomError("unsupported", "", {"key": shown, "hint": hint})
        return kept


class GeneratingBody(Schema):
    """`model_extra` holds the field table's fields, and vLLM's names for a guide."""

    forwarded_keys = (*FIELDS_BY_SPELLING, *GUIDE_NAMES)
    model: str | None = None


AnyBody = TypeVar("AnyBody", bound=Schema)


def parse_body(kind: type[AnyBody], raw: bytes) -> AnyBody:
    # This parser refuses lone surrogates, and nesting past 200 levels, before any recursion here.
    try:
        document = from_json(raw.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON in UTF-8: {error}.") from None
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0]) from None


def _refusal(fault: Mapping[str, Any]) -> ApiError:
    param = _UNION_TAG.sub(r"\1", ".".join(map(str, fault["loc"])))
    if fault["type"] == "unsupported":
        param = ".".join(filter(None, [param, fault["ctx"]["key"]]))
        return ApiError(400, f"{param} is not supported.{fault['ctx']['hint']}", param=param)
    if fault["type"] == "union_tag_invalid":
        found, expected = fault["ctx"]["tag"][:_LONGEST_NAME_SHOWN], fault["ctx"]["expected_tags"]
        reason = f"The type {found!r} is not supported, only {expected}"
    else:
        reason = fault["msg"]
    return ApiError(400, f"{param or 'The body'}: {reason}.", param=param or None)
