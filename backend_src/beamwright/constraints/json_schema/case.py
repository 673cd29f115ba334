"""A case is a conjunction of constraints on a value of one type.

A schema becomes a list of cases, of which a value must meet one: its disjunctive normal form.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from fractions import Fraction
from operator import add, or_
from typing import Any, NamedTuple

from beamwright.constraints.json_schema.document import NEVER, Term, both, negated

Scalar = str | int | float | bool | None


class Bound(NamedTuple):
    value: int | float
    is_exclusive: bool


class ItemRange(NamedTuple):
    """The items from `start` on, and before `stop`, meet the term."""

    start: int
    stop: float
    term: Term


class Contains(NamedTuple):
    start: int
    term: Term
    times: int


class Keyed(NamedTuple):
    key: Term
    value: Term


def _common(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    allowed = set(second)
    return tuple(value for value in first if value in allowed)


def _joined(join: Any, default: Any) -> Any:
    return field(default=default, metadata={"join": join})


def _all() -> Any:
    return _joined(both, ())


@dataclass(frozen=True)
class Case:
    """A value meets all its fields. `a & b` asks for both."""

    values: tuple[Scalar, ...] | None = _joined(_common, None)
    other_than: tuple[Scalar, ...] = _all()
    fewest: int = _joined(max, 0)
    """Characters, items or properties."""
    most: float = _joined(min, math.inf)

    lower: tuple[Bound, ...] = _all()
    upper: tuple[Bound, ...] = _all()
    multiple_of: tuple[Fraction, ...] = _all()
    no_multiple_of: tuple[Fraction, ...] = _all()
    is_integer: bool = _joined(or_, False)

    patterns: tuple[str, ...] = _all()
    unlike_patterns: tuple[str, ...] = _all()

    items: tuple[ItemRange, ...] = _all()
    contains: tuple[Contains, ...] = _all()
    is_unique: bool = _joined(or_, False)

    properties: tuple[tuple[str, Term], ...] = _all()
    required: tuple[str, ...] = _all()
    every_key: tuple[Keyed, ...] = _all()
    some_key: tuple[Keyed, ...] = _all()

    none_of: tuple[Term, ...] = _all()
    """Negations, which wait until all else is known, as most then turn out to be needless."""
    cannot_negate: tuple[str, ...] = _joined(add, ())
    """Keywords that this case meets by allowing less than they do."""

    # These decide what is written, and have no say in what is valid.
    listed: tuple[str, ...] = _all()
    lists_properties: bool = _joined(or_, False)
    invited_keys: tuple[Term, ...] = _all()
    is_meant: bool = _joined(or_, False)
    """The schema names this type, or has one of its keywords."""
    means_another: bool = _joined(or_, False)

    def __and__(self, other: "Case") -> "Case":
        joined = vars(self).copy()
        for name, value in vars(other).items():
            join, default = _JOINS[name]
            if value != default:
                joined[name] = join(joined[name], value)
        return Case(**joined)

    def opposites(self) -> Iterator["Case"]:
        """A value fails this case if it meets one of these, or one term of `none_of`."""
        if self.cannot_negate or self.is_unique:
            keyword = (*self.cannot_negate, "uniqueItems")[0]
            raise ValueError(f"{keyword} under not, if or an overlapping oneOf is not supported")
        if self.values is not None:
            yield Case(other_than=self.values)
        if self.other_than:
            yield Case(values=self.other_than)
        if self.fewest:
            yield Case(most=self.fewest - 1)
        if self.most < math.inf:
            yield Case(fewest=int(self.most) + 1)
        yield from (Case(upper=(Bound(at, not is_open),)) for at, is_open in self.lower)
        yield from (Case(lower=(Bound(at, not is_open),)) for at, is_open in self.upper)
        yield from (Case(no_multiple_of=(step,)) for step in self.multiple_of)
        yield from (Case(patterns=(pattern,)) for pattern in self.unlike_patterns)
        yield from (Case(unlike_patterns=(pattern,)) for pattern in self.patterns)
        for start, stop, term in self.items:
            if stop == math.inf:
                yield Case(contains=(Contains(start, negated(term), 1),))
            else:
                yield Case(fewest=start + 1, items=(ItemRange(start, stop, negated(term)),))
        for start, term, _ in self.contains:
            yield Case(items=(ItemRange(start, math.inf, negated(term)),))
        yield from (Case(properties=((name, NEVER),)) for name in self.required)
        for name, term in self.properties:
            yield Case(required=(name,), properties=((name, negated(term)),))
        yield from (Case(some_key=(Keyed(key, negated(value)),)) for key, value in self.every_key)


_JOINS = {each.name: (each.metadata["join"], each.default) for each in fields(Case)}
