"""Reads a call's arguments as they arrive, and gives them out as JSON text.

The readers are generators. They yield text, or None when they must wait for more. What they read
has passed a grammar, so they only look for where each part ends.
"""

import re
from collections.abc import Generator, Iterator
from typing import Any

from pydantic_core import from_json

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat.formats import BareKeys, Tags, json_text

Pieces = Iterator[str | None]
_JSON_MARK = re.compile(r'\\.?|["{}]', re.DOTALL)
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_EVERY_TYPE = frozenset(_TYPE_NAMES.values())
_MOST_SCHEMAS_VISITED = 64


class TextBuffer:
    text = ""
    is_final = False
    """No more text will come."""

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def skip(self, mark: str) -> Generator[None, None, bool]:
        """Whether the mark came next."""
        while len(self.text) < len(mark) and mark.startswith(self.text):
            yield None
        return self.text.startswith(mark) and self.take(len(mark)) == mark

    def pieces_until(self, mark: str) -> Pieces:
        """Drops the mark."""
        while (end := self.text.find(mark)) < 0:
            sizes = range(len(mark) - 1, 0, -1)
            held = next((size for size in sizes if self.text.endswith(mark[:size])), 0)
            yield self.take(len(self.text) - held)
            yield None
        yield self.take(end + len(mark))[:end]

    def whole_until(self, mark: str) -> Generator[None, None, str]:
        pieces = []
        for piece in self.pieces_until(mark):
            if piece is None:
                yield None
            else:
                pieces.append(piece)
        return "".join(pieces)


def read_arguments(
    unread: TextBuffer, markup: Tags | BareKeys | None, schema: JsonObject
) -> Pieces:
    if isinstance(markup, Tags):
        return _read_tags(unread, markup, schema)
    return _read_bare_keys(unread, markup.quote) if markup else _read_json(unread)


def _read_json(unread: TextBuffer) -> Pieces:
    depth, is_in_string = 0, False
    while True:
        end = len(unread.text)
        for mark in _JSON_MARK.finditer(unread.text):
            if mark[0] == "\\":  # What it escapes is still to come.
                end = mark.start()
            elif mark[0] == '"':
                is_in_string = not is_in_string
            elif not is_in_string:
                depth += 1 if mark[0] == "{" else -1
                if not depth:
                    yield unread.take(mark.end())
                    return
        yield unread.take(end)
        yield None


def _read_bare_keys(unread: TextBuffer, quote: str) -> Pieces:
    brackets: list[str] = []
    expects_key = False
    while True:
        while not unread.text:
            yield None
        if expects_key and unread.text[0] not in "} \n\r\t":
            key = yield from unread.whole_until(":")
            yield json_text(key.strip()) + ": "
            expects_key = False
        elif (yield from unread.skip(quote)):
            yield from _read_string(unread, quote)
        elif not (character := unread.take(1)).isspace():
            yield ", " if character == "," else character
            if character in "{[":
                brackets.append(character)
            elif character in "}]":
                brackets.pop()
            if not brackets:
                return
            expects_key = character in "{," and brackets[-1] == "{"


def _read_tags(unread: TextBuffer, tags: Tags, schema: JsonObject) -> Pieces:
    yield "{"
    key_end = re.compile("|".join(map(re.escape, (tags.before_string, tags.before_json))))
    comma = ""
    while (yield from unread.skip(tags.before_key)):
        while not (found := key_end.search(unread.text)):
            yield None
        key = unread.take(found.end())[: found.start()]
        yield f"{comma}{json_text(key)}: "
        comma = ", "
        if tags.before_string != tags.before_json:
            types = {"string"} if found[0] == tags.before_string else _EVERY_TYPE - {"string"}
        else:
            types = _types_of(schema, key)
        if types == {"string"}:
            yield from _read_string(unread, tags.after_value)
        else:
            text = yield from unread.whole_until(tags.after_value)
            yield text if _json_type_of(text) in types - {"string"} else json_text(text)
    yield "}"


def _read_string(unread: TextBuffer, end_mark: str) -> Pieces:
    yield '"'
    for piece in unread.pieces_until(end_mark):
        yield piece and json_text(piece)[1:-1]
    yield '"'


def _json_type_of(text: str) -> str | None:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return _TYPE_NAMES[type(value)] if text == text.strip() else None


def _types_of(root: JsonObject, key: str) -> set[str] | frozenset[str]:
    """The types that an argument may have. Only they tell the string `5` from the number."""
    visits_left = _MOST_SCHEMAS_VISITED

    def find(schema: Any, is_owner: bool) -> frozenset[str]:
        nonlocal visits_left
        visits_left -= 1
        if visits_left < 0 or not isinstance(schema, dict):
            return frozenset() if schema is False else _EVERY_TYPE
        types = find(_member(schema, key), False) if is_owner else _named_types(schema)
        for part in (_target(root, schema.get("$ref")), *_listed(schema.get("allOf"))):
            if part is not None:
                types &= find(part, is_owner)
        for options in filter(None, (_listed(schema.get(name)) for name in ("anyOf", "oneOf"))):
            types &= frozenset().union(*(find(option, is_owner) for option in options))
        return types | {"null"} if schema.get("nullable") is True else types

    return find(root, True) or _EVERY_TYPE


def _member(schema: JsonObject, key: str) -> Any:
    listed = schema.get("properties")
    if isinstance(listed, dict) and key in listed:
        return listed[key]
    return True if "patternProperties" in schema else schema.get("additionalProperties", True)


def _named_types(schema: JsonObject) -> frozenset[str]:
    if values := [schema["const"]] if "const" in schema else _listed(schema.get("enum")):
        return frozenset(_TYPE_NAMES[type(value)] for value in values)
    named = schema.get("type", list(_EVERY_TYPE))
    types = frozenset(map(str, _listed(named) or [named]))
    return types | {"integer"} if "number" in types else types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _target(root: Any, reference: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        root = root.get(name) if isinstance(root, dict) else None
    return root
