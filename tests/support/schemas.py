"""JSON Schemas of every kind that is served."""

import datetime
import enum
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field, HttpUrl


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, ge=0, le=9, description="Left.")


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    colour: Colour | None = None


class Owner(BaseModel):
    name: str = Field(max_length=6)
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Tree(BaseModel):
    value: bool
    children: list["Tree"] = Field(max_length=1)


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date
    at: tuple[int, bool]


class Link(BaseModel):
    url: HttpUrl
    votes: dict[str, bool] = Field(max_length=1)


def _object(required=True, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) * required}


_DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
_BOOLEAN = {"type": "boolean"}
_SHORT = {"type": "string", "maxLength": 4}

SCHEMAS = {
    "boolean": _BOOLEAN,
    "null or integer": {"type": ["null", "integer"]},
    "range": {"type": "integer", "minimum": -15, "exclusiveMaximum": 230},
    "fraction": {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    "multiple": {"type": "integer", "minimum": 1, "maximum": 50, "multipleOf": 7},
    "string": {"type": "string"},
    "length": {"type": "string", "minLength": 2, "maxLength": 5},
    "pattern": {"type": "string", "pattern": "^[A-Z]{2}-\\d{3}$"},
    "pattern with any character": {"type": "string", "pattern": "^a.{2}z$"},
    "pattern and length": {"type": "string", "pattern": "^[a-f]+$", "minLength": 3, "maxLength": 4},
    "date": {"type": "string", "format": "date"},
    "date-time": {"type": "string", "format": "date-time"},
    "ipv4": {"type": "string", "format": "ipv4"},
    "enum": {"enum": ["é", 'say "hi"', 3, None, {"a": [1]}]},
    "enum and type": {"type": "string", "enum": ["a", 1, "bb"], "minLength": 2},
    "const": {"const": "line\nbreak"},
    "array": {"type": "array", "items": _DIGIT, "minItems": 2, "maxItems": 4},
    "tuple": {"type": "array", "prefixItems": [_BOOLEAN, _SHORT], "items": False},
    "matrix": {"type": "array", "maxItems": 2, "items": {"items": _DIGIT, "maxItems": 2}},
    "object": _object(name=_SHORT, age=_DIGIT),
    "optional": _object(required=False, a=_BOOLEAN, b=_DIGIT, c=_SHORT),
    "nested": _object(outer=_object(inner=_object(flag=_BOOLEAN))),
    "odd keys": _object(**{"聪": _DIGIT, 'a"b': _BOOLEAN}),
    "required only": {"type": "object", "required": ["x"], "additionalProperties": _DIGIT},
    "map": {"type": "object", "additionalProperties": _BOOLEAN, "maxProperties": 2},
    "key pattern": {"type": "object", "patternProperties": {"^x[0-9]$": _DIGIT}},
    "anyOf": {"anyOf": [_DIGIT, _SHORT, {"type": "null"}]},
    "anyOf beside type": {"type": "integer", "minimum": 3, "anyOf": [{"maximum": 5}, {"const": 8}]},
    "oneOf": {"oneOf": [_BOOLEAN, _DIGIT]},
    "allOf": {"allOf": [_object(a=_DIGIT), _object(b=_BOOLEAN)]},
    "$ref beside a bound": {
        "$defs": {"n": {"type": "integer"}},
        "$ref": "#/$defs/n",
        "maximum": -1,
    },
    "draft 7": {"definitions": {"d": _DIGIT}, **_object(a={"$ref": "#/definitions/d"})},
    **{model.__name__: model.model_json_schema() for model in (Owner, Tree, Event, Link)},
}
