"""A schema's shapes in the notations that some models use for a tool's arguments, not JSON.

xgrammar has styles for these, but in them it drops a string's length or lets it hold its own end.
"""

from collections.abc import Mapping
from dataclasses import replace

from beamwright.constraints.automata.expressions import EMPTY, Node
from beamwright.constraints.json_schema.document import Term
from beamwright.constraints.json_schema.shapes import (
    Object,
    Scalars,
    Shape,
    Shapes,
    Unlisted,
    Values,
)
from beamwright.constraints.json_schema.syntax import JsonWriter

_BARE_KEY = "^[A-Za-z0-9_.$@-]+$"
_TAGS = {"before_key", "before_string", "before_json", "after_value"}


def write_markup(shapes: Shapes, most_whitespace: int, markup: Mapping[str, str]) -> Node:
    if all(isinstance(text, str) and text for text in markup.values()):
        if markup.keys() == _TAGS:
            return _TagWriter(shapes, most_whitespace, markup).write()
        if markup.keys() == {"quote"}:
            return _BareKeyWriter(shapes, most_whitespace, markup).write()
    raise ValueError(f"markup must have the text quote, or the texts {', '.join(sorted(_TAGS))}")


class _MarkupWriter(JsonWriter):
    def __init__(self, shapes: Shapes, most_whitespace: int, markup: Mapping[str, str]) -> None:
        super().__init__(shapes, most_whitespace)
        self._markup = markup

    def _mark(self, name: str) -> Node:
        return self._build.literal(self._markup[name].encode())

    def _raw_string(self, shape: Shape, end_mark: str) -> Node | None:
        """The shape as unquoted text, or None if it is not a string."""
        if isinstance(shape, Scalars) and shape.type_name == "string":
            return self._shapes.strings.raw(shape.case, end_mark)
        if isinstance(shape, Values) and isinstance(shape.values[0], str):
            texts = (str(value) for value in shape.values)
            return self._build.literals(text.encode() for text in texts if end_mark not in text)
        return None

    def _bare_key(self, member: Unlisted) -> Node:
        case = replace(member.key, patterns=(*member.key.patterns, _BARE_KEY))
        return self._shapes.strings.raw(case, " ")


class _TagWriter(_MarkupWriter):
    """The outermost object's members stand in tags. A string is raw there, and the rest is JSON."""

    def _root(self) -> Node:
        objects = [each for each in self._shapes.of(self._shapes.root) if isinstance(each, Object)]
        self._containers += objects
        self._outermost = range(len(objects))
        return self._build.choice(self._members(each, 0, 0, EMPTY) for each in self._outermost)

    def _key(self, container: int, name: str) -> Node:
        if container in self._outermost:
            return self._build.literal(name.encode())
        return super()._key(container, name)

    def _unlisted_key(self, container: int, member: Unlisted) -> Node:
        return self._bare_key(member) if container in self._outermost else member.text

    def _member(self, container: int, key: Node, value: Term) -> Node:
        if container not in self._outermost:
            return super()._member(container, key, value)
        tagged = self._rule(self._tagged_value, value)
        return self._build.sequence(
            self._mark("before_key"), key, tagged, self._mark("after_value")
        )

    def _tagged_value(self, term: Term) -> Node:
        build, options = self._build, []
        for shape in self._shapes.of(term):
            raw = self._raw_string(shape, self._markup["after_value"].strip())
            if raw is None:
                options.append(build.sequence(self._mark("before_json"), self._shape(shape)))
            else:
                options.append(build.sequence(self._mark("before_string"), raw))
        return build.choice(options)

    def _separator(self, container: int) -> Node:
        return EMPTY if container in self._outermost else self._comma

    def _closing(self, container: int) -> Node:
        return EMPTY if container in self._outermost else super()._closing(container)


class _BareKeyWriter(_MarkupWriter):
    """Like JSON, but keys are bare, and strings stand raw between two marks."""

    def _shape(self, shape: Shape) -> Node:
        raw, quote = self._raw_string(shape, self._markup["quote"]), self._mark("quote")
        return super()._shape(shape) if raw is None else self._build.sequence(quote, raw, quote)

    def _items(self, container: int, index: int, missing: tuple[int, ...], used: frozenset) -> Node:
        if self._containers[container].is_unique:
            raise ValueError("uniqueItems is not supported in this markup")
        return super()._items(container, index, missing, used)

    def _key(self, container: int, name: str) -> Node:
        if not name or name != name.strip() or set(name) & set(":,{}[]"):
            raise ValueError(f"the property {name!r} cannot be written as a bare key")
        return self._build.literal(name.encode())

    def _unlisted_key(self, container: int, member: Unlisted) -> Node:
        return self._bare_key(member)
