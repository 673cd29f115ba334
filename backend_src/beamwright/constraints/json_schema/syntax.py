"""A schema's shapes as expressions over the bytes of JSON text."""

import math
from collections.abc import Callable, Hashable
from typing import Any

from beamwright.constraints.automata.dfa import MAX_STATES
from beamwright.constraints.automata.expressions import EMPTY, NOTHING, Node
from beamwright.constraints.automata.symbols import symbols_of
from beamwright.constraints.json_schema.document import Term, both
from beamwright.constraints.json_schema.shapes import (
    Array,
    Scalars,
    Shape,
    Shapes,
    Unlisted,
    Values,
)

_MAX_RULES = 4 * MAX_STATES


def write_json(shapes: Shapes, most_whitespace: int) -> Node:
    return JsonWriter(shapes, most_whitespace).write()


class JsonWriter:
    """Rules are defined from a list and not by recursion, since an object may be very long.

    Within an array or an object, a rule stands for the rest of it. Containers are passed by their
    place in `_containers`, which is quicker to hash.
    """

    def __init__(self, shapes: Shapes, most_whitespace: int) -> None:
        self._shapes = shapes
        self._build = build = shapes.build
        self._space = build.repeat(build.symbols(symbols_of(" \n\r\t")), 0, most_whitespace)
        self._comma = build.sequence(build.literal(b","), self._space)
        self._colon = build.sequence(self._space, build.literal(b":"), self._space)
        self._containers: list[Any] = []
        self._rules: dict[Hashable, Node] = {}
        self._undefined: list[tuple[Node, Term, Callable[..., Node], tuple[Any, ...]]] = []
        self._term = shapes.root

    def write(self) -> Node:
        root = self._root()
        while self._undefined:
            rule, self._term, body, arguments = self._undefined.pop()
            with self._shapes.located(self._term):
                if len(self._rules) > _MAX_RULES:
                    raise ValueError(
                        f"contains, uniqueItems and the counts take more than {_MAX_RULES} rules"
                    )
                self._build.define(rule, body(*arguments))
        return root

    def _root(self) -> Node:
        return self._value(self._shapes.root)

    def _rule(self, body: Callable[..., Node], *arguments: Hashable) -> Node:
        key = (body, arguments)
        if key not in self._rules:
            self._rules[key] = self._build.rule()
            self._undefined.append((self._rules[key], self._term, body, arguments))
        return self._rules[key]

    def _value(self, term: Term) -> Node:
        return self._rule(self._options, term)

    def _options(self, term: Term) -> Node:
        self._term = term
        return self._build.choice(map(self._shape, self._shapes.of(term)))

    def _shape(self, shape: Shape) -> Node:
        build = self._build
        if isinstance(shape, Values):
            return self._shapes.literals(shape.values)
        if isinstance(shape, Scalars):
            return shape.text
        container = len(self._containers)
        self._containers.append(shape)
        if isinstance(shape, Array):
            missing = tuple(contains.times for contains in shape.contains)
            items = self._rule(self._items, container, 0, missing, frozenset())
            return build.sequence(build.literal(b"["), self._space, items)
        members = self._members(container, 0, 0, EMPTY)
        return build.sequence(build.literal(b"{"), self._space, members)

    def _items(self, container: int, index: int, missing: tuple[int, ...], used: frozenset) -> Node:
        """`missing` counts what each `contains` still lacks; `used` is for `uniqueItems`."""
        build, array = self._build, self._containers[container]
        end, lead = build.literal(b"]"), self._comma if index else EMPTY
        if index >= max(len(array.first), 1) and not (any(missing) or array.is_unique):
            item = build.sequence(lead, self._value(array.rest), self._space)
            counts = max(array.fewest - index, 0), array.most - index
            return build.sequence(build.repeat(item, *counts), end)
        options = [end] if index >= array.fewest and not any(missing) else []
        if index == array.most:
            return build.choice(options)
        term = array.first[index] if index < len(array.first) else array.rest
        ways = [(term, missing)]
        for n, contains in enumerate(array.contains):
            if missing[n] and index >= contains.start:
                ways += [
                    (both(item, contains.term), (*left[:n], left[n] - 1, *left[n + 1 :]))
                    for item, left in ways
                ]
        # Without a limit, the items past the last that is counted are all alike.
        counted = array.most if array.most < math.inf else max(array.fewest, len(array.first), 1)
        for item, left in ways:
            steps = [(self._value(item), used)]
            if array.is_unique:
                values = self._shapes.finite_values(item)
                keys = [(isinstance(value, bool), value) for value in values]  # True is not 1.
                unused = [key for key in keys if key not in used]
                steps = [(self._shapes.literals(key[1:]), used | {key}) for key in unused]
            for text, now_used in steps:
                rest = self._rule(self._items, container, min(index + 1, counted), left, now_used)
                options.append(build.sequence(lead, text, self._space, rest))
        return build.choice(options)

    def _members(self, container: int, index: int, count: int, lead: Node) -> Node:
        """The end of the object, or `lead` and then a member from `index` on."""
        build, shape = self._build, self._containers[container]
        may_end = count >= shape.fewest and not shape.last and index > shape.last_required
        goes_on = self._rule(self._next_member, container, index, count)
        return build.choice(
            [
                self._closing(container) if may_end else NOTHING,
                build.sequence(lead, goes_on) if count < shape.most else NOTHING,
            ]
        )

    def _next_member(self, container: int, index: int, count: int) -> Node:
        build, shape = self._build, self._containers[container]
        if index == len(shape.members):
            return self._unlisted_members(container, count)
        name, value, is_required = shape.members[index]
        after = count + 1 if shape.most < math.inf else min(count + 1, shape.fewest)
        member = build.sequence(
            self._member(container, self._key(container, name), value),
            self._members(container, index + 1, after, self._separator(container)),
        )
        if is_required:
            return member
        return build.choice([member, self._rule(self._next_member, container, index + 1, count)])

    def _unlisted_members(self, container: int, count: int) -> Node:
        build, shape, comma = self._build, self._containers[container], self._separator(container)

        def one_of(members: tuple[Unlisted, ...]) -> Node:
            return build.choice(
                self._member(container, self._unlisted_key(container, member), member.value)
                for member in members
            )

        if count + 1 < shape.fewest:
            return NOTHING
        other, more = one_of(shape.others), shape.most - count - 1
        if shape.last:
            parts = [build.repeat(build.sequence(other, comma), 0, more), one_of(shape.last)]
        else:
            parts = [other, build.repeat(build.sequence(comma, other), 0, more)]
        return build.sequence(*parts, self._closing(container))

    def _key(self, container: int, name: str) -> Node:
        return self._shapes.literals([name])

    def _unlisted_key(self, container: int, member: Unlisted) -> Node:
        return member.text

    def _member(self, container: int, key: Node, value: Term) -> Node:
        return self._build.sequence(key, self._colon, self._value(value), self._space)

    def _separator(self, container: int) -> Node:
        return self._comma

    def _closing(self, container: int) -> Node:
        return self._build.literal(b"}")
