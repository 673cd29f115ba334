"""What a guide writes for a schema: its cases in the documented form, less the impossible ones."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from beamwright.constraints.automata.expressions import NOTHING, Expressions, Node
from beamwright.constraints.json_schema.case import Case, Contains, Keyed, Scalar
from beamwright.constraints.json_schema.document import ANY, TYPES, Document, Term, both, negated
from beamwright.constraints.json_schema.logic import MAX_CASES, Logic
from beamwright.constraints.json_schema.numbers import admits_number, write_numbers
from beamwright.constraints.json_schema.strings import Strings

MAX_UNIQUE_VALUES = 10
_EVERY_VALUE: dict[str, tuple[Scalar, ...]] = {"null": (None,), "boolean": (True, False)}


class Values(NamedTuple):
    values: tuple[Scalar, ...]


class Scalars(NamedTuple):
    type_name: str
    case: Case
    text: Node


class Array(NamedTuple):
    first: tuple[Term, ...]
    rest: Term
    fewest: int
    most: float
    contains: tuple[Contains, ...]
    is_unique: bool


class Member(NamedTuple):
    name: str
    value: Term
    is_required: bool


class Unlisted(NamedTuple):
    key: Case
    text: Node
    value: Term


@dataclass(frozen=True)
class Object:
    members: tuple[Member, ...]
    others: tuple[Unlisted, ...]
    last: tuple[Unlisted, ...]
    """If there are any, one of them ends the object. No later key can then replace its value."""
    fewest: int
    most: float

    @cached_property
    def last_required(self) -> int:
        return max((n for n, member in enumerate(self.members) if member.is_required), default=-1)


Shape = Values | Scalars | Array | Object


class Shapes:
    """Strings and numbers are written into `build` at once, which shows whether there are any."""

    def __init__(self, schema: Any, build: Expressions) -> None:
        document = Document(schema)
        self.build = build
        self.root = document.root
        self._logic = Logic(document)
        self.located = self._logic.located
        self.strings = Strings(build)
        self._numbers = cache(lambda case: write_numbers(build, case))
        self._shapes: dict[Term, list[Shape] | None] = {}

    def of(self, term: Term) -> list[Shape]:
        if term not in self._shapes:
            self._shapes[term] = None
            with self.located(term):
                # As keys alone, the values (1,) and (True,) would be one.
                distinct = {(shape, name): shape for name, shape in self._find(term)}
                self._shapes[term] = list(distinct.values())
        return self._shapes[term] or []

    def is_possible(self, term: Term) -> bool:
        """A schema that holds itself counts as possible here."""
        return bool(self.of(term)) or self._shapes[term] is None

    def finite_values(self, term: Term) -> list[Scalar]:
        """Every value that the term allows, which `uniqueItems` needs to know."""
        values: list[Scalar] = []
        for shape in self.of(term):
            if isinstance(shape, Values):
                values += shape.values
            if not isinstance(shape, Values) or len(values) > MAX_UNIQUE_VALUES:
                raise ValueError(
                    f"uniqueItems is supported only for up to {MAX_UNIQUE_VALUES} possible scalars"
                )
        return values

    def _find(self, term: Term) -> Iterator[tuple[str, Shape]]:
        for type_name in TYPES:
            for case in self._logic.cases(term, type_name):
                if case.is_meant or not case.means_another:
                    yield from ((type_name, shape) for shape in self._of_case(type_name, case))

    def _of_case(self, type_name: str, case: Case) -> Iterator[Shape]:
        if type_name == "object":
            return self._objects(case, case.some_key, ())
        return self._arrays(case) if type_name == "array" else self._scalars(type_name, case)

    def _scalars(self, type_name: str, case: Case) -> Iterator[Shape]:
        values = _EVERY_VALUE.get(type_name) if case.values is None else case.values
        if values is not None:
            if allowed := tuple(value for value in values if self._admits(case, value)):
                yield Values(allowed)
            return
        case = replace(case, is_meant=False, means_another=False)
        text = self.strings.quoted(case) if type_name == "string" else self._numbers(case)
        if self.build.lengths[text] < math.inf:
            yield Scalars(type_name, case, text)

    def _admits(self, case: Case, value: Scalar) -> bool:
        if isinstance(value, str):
            return self.strings.admits(case, value)
        if value is None or isinstance(value, bool):
            return value not in case.other_than
        return admits_number(case, value)

    def _arrays(self, case: Case) -> Iterator[Array]:
        starts = [items.start + (items.stop < math.inf) for items in case.items]
        size = max([0, *starts, *(contains.start for contains in case.contains)])
        *first, rest = (
            both(*(term for start, stop, term in case.items if start <= index < stop))
            for index in range(size + 1)
        )
        most = case.most
        for index, term in enumerate([*first, rest]):
            if index < most and not self.is_possible(term):
                most = index
        if case.fewest <= most:
            is_unique = case.is_unique and most > 1
            yield Array(tuple(first), rest, case.fewest, most, case.contains, is_unique)

    def _objects(
        self, case: Case, wanted: tuple[Keyed, ...], unlisted: tuple[Keyed, ...]
    ) -> Iterator[Object]:
        """Each wanted key is a listed one, or else the object's last."""
        if not wanted:
            yield from self._object(case, unlisted)
            return
        (key, value), later = wanted[0], wanted[1:]
        for name in dict.fromkeys((*case.listed, *case.required)):
            if self._is_named(name, key):
                more = Case(required=(name,), properties=((name, value),))
                yield from self._objects(case & more, later, unlisted)
        yield from self._objects(case, later, (*unlisted, wanted[0]))

    def _object(self, case: Case, wanted: tuple[Keyed, ...]) -> Iterator[Object]:
        terms = defaultdict(list)
        for name, term in case.properties:
            terms[name].append(term)
        members, required = [], set(case.required)
        written = () if case.lists_properties and not case.invited_keys else terms
        for name in dict.fromkeys((*case.listed, *case.required, *written)):
            # A name that the dialects of patterns disagree on gets the stricter reading.
            by_key = [
                term for key, term in case.every_key if not self._is_named(name, negated(key))
            ]
            member = Member(name, both(*terms[name], *by_key), name in required)
            if member.is_required and not self.is_possible(member.value):
                return
            members.append(member)
        others = self._unlisted(case, tuple(terms), Keyed(ANY, ANY))
        last: tuple[Unlisted, ...] = ()
        if wanted:
            keys, values = zip(*wanted, strict=True)
            if not (last := self._unlisted(case, tuple(terms), Keyed(both(*keys), both(*values)))):
                return
        if others and case.fewest > len(required) + 1:
            raise ValueError("minProperties is not supported where a key could be written twice")
        if case.fewest <= len(members) + bool(others):
            yield Object(tuple(members), others, last, case.fewest, case.most)

    def _is_named(self, name: str, key: Term) -> bool:
        return any(
            (case.values is None or name in case.values) and self.strings.admits(case, name)
            for case in self._logic.cases(key, "string")
        )

    def _unlisted(self, case: Case, names: tuple[str, ...], asked: Keyed) -> tuple[Unlisted, ...]:
        """Splits the other keys into sets that have one schema each."""
        if case.lists_properties and not case.invited_keys:
            return ()
        unnamed = Case(other_than=names)

        def keys_of(term: Term) -> list[tuple[Case, Node]]:
            keys = [key & unnamed for key in self._logic.cases(term, "string")]
            shapes = [shape for key in keys for shape in self._scalars("string", key)]
            return [key for shape in shapes if (key := self._as_key(shape))[1] != NOTHING]

        parts = [(asked, not case.lists_properties)]
        for key, value in case.every_key:
            split = []
            for (keys, values), is_invited in parts:
                inside = Keyed(both(keys, key), both(values, value))
                split.append((inside, is_invited or key in case.invited_keys))
                split.append((Keyed(both(keys, negated(key)), values), is_invited))
            parts = [part for part in split if self.is_possible(part[0].value)]
            parts = [part for part in parts if keys_of(part[0].key)]
            if len(parts) > MAX_CASES:
                raise ValueError(f"patternProperties overlap in more than {MAX_CASES} ways")
        return tuple(
            Unlisted(key, text, value)
            for (term, value), is_invited in parts
            if is_invited and self.is_possible(value)
            for key, text in keys_of(term)
        )

    def _as_key(self, shape: Shape) -> tuple[Case, Node]:
        if isinstance(shape, Scalars):
            return shape.case, shape.text
        values = shape.values if isinstance(shape, Values) else ()
        return Case(values=values), self.literals(values)

    def literals(self, values: Iterable[Scalar]) -> Node:
        """A choice of the values as `json.dumps` writes them.

        A whole float may also be an integer.
        """
        values = list(values)
        values += [int(value) for value in values if isinstance(value, float) and not value % 1]
        texts = (json.dumps(value, ensure_ascii=False) for value in values)
        return self.build.literals(text.encode(errors="backslashreplace") for text in texts)
