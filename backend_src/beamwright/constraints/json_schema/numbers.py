"""The numbers that meet a case, as JSON text. They meet it also once parsed into a float."""

import math
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

from beamwright.constraints.automata.dfa import TooManyStatesError, explore
from beamwright.constraints.automata.expressions import NOTHING, Expressions, Node
from beamwright.constraints.automata.symbols import Symbols, symbols_of
from beamwright.constraints.json_schema.case import Bound, Case

_EXACT_DIGITS = 15
"""A float holds every decimal of this many digits."""
_SMALLEST, _LARGEST = Decimal("5e-324"), Decimal(repr(sys.float_info.max))
_INFINITY = Decimal("Infinity")

_Range = tuple[Decimal, Decimal]
"""Both ends are included."""


def admits_number(case: Case, value: Any) -> bool:
    exact = Fraction(str(value))
    return (
        all(value > at if is_open else value >= at for at, is_open in case.lower)
        and all(value < at if is_open else value <= at for at, is_open in case.upper)
        and not any(exact % step for step in case.multiple_of)
        and all(exact % step for step in case.no_multiple_of)
        and value not in case.other_than
    )


def integer_range(lower: tuple[Bound, ...], upper: tuple[Bound, ...]) -> tuple[float, float]:
    return (
        max((math.floor(at) + 1 if out else math.ceil(at) for at, out in lower), default=-math.inf),
        min((math.ceil(at) - 1 if out else math.floor(at) for at, out in upper), default=math.inf),
    )


def write_numbers(build: Expressions, case: Case) -> Node:
    holes: list[Any] = sorted(case.other_than)
    edges = [(), *((Bound(hole, True),) for hole in holes), ()]
    try:
        return build.choice(
            _between(build, case, case.lower + below, case.upper + above)
            for below, above in pairwise(edges)
        )
    except TooManyStatesError as error:
        raise ValueError(f"multipleOf is too large: {error}") from None


def _between(
    build: Expressions, case: Case, lower: tuple[Bound, ...], upper: tuple[Bound, ...]
) -> Node:
    # JSON's integers are parsed exactly, so their range is not that of the floats.
    steps = _Steps.of(case)
    low, high = map(Decimal, integer_range(lower, upper))
    forms = [_signed(build, low, high, lambda within: _plain(build, within, False, steps))]
    if not case.is_integer:
        low = max((_nearest_float(bound, 1) for bound in lower), default=-_INFINITY)
        high = min((_nearest_float(bound, -1) for bound in upper), default=_INFINITY)
        forms.append(_signed(build, low, high, lambda within: _plain(build, within, True, steps)))
        if not steps.is_needed:
            forms.append(_signed(build, low, high, lambda within: _scientific(build, within)))
    return build.choice(forms)


def _nearest_float(bound: Bound, inwards: int) -> Decimal:
    value = float(max(-sys.float_info.max, min(bound.value, sys.float_info.max)))
    is_outside = value < bound.value if inwards > 0 else value > bound.value
    if is_outside or (bound.is_exclusive and value == bound.value):
        value = math.nextafter(value, inwards * math.inf)
    return Decimal(repr(value))


def _signed(
    build: Expressions, low: Decimal, high: Decimal, magnitudes: Callable[[_Range], Node]
) -> Node:
    if low > high:
        return NOTHING
    zero = Decimal(0)
    positive = magnitudes((max(zero, low), high.copy_abs())) if high >= 0 else NOTHING
    negative = NOTHING
    if low < 0:
        negative = magnitudes((max(zero, high.copy_negate()), low.copy_negate()))
    return build.choice([positive, build.sequence(build.literal(b"-"), negative)])


def _scientific(build: Expressions, within: _Range) -> Node:
    """Numbers in scientific notation, with one digit before the point."""
    low, high = max(within[0], _SMALLEST), min(within[1], _LARGEST)
    if low > high:
        return NOTHING
    first, last = low.adjusted(), high.adjusted()
    least, most, one = low.scaleb(-first), high.scaleb(-last), Decimal(1)
    nines = Decimal("9." + "9" * 17)
    parts = [(least, most, first, last)]
    if first < last:
        parts = [(least, nines, first, first), (one, nines, first + 1, last - 1)]
        parts.append((one, most, last, last))
    padding = build.repeat(build.literal(b"0"), 0, 1)

    def exponents(within: _Range) -> Node:
        return build.sequence(padding, _plain(build, within, False))

    return build.choice(
        build.sequence(
            build.choice(_plain(build, (small, large), point) for point in (False, True)),
            build.symbols(symbols_of("eE")),
            build.choice(
                [
                    _signed(build, Decimal(lowest), Decimal(highest), exponents),
                    build.sequence(
                        build.literal(b"+"),
                        _signed(build, Decimal(max(lowest, 0)), Decimal(highest), exponents),
                    ),
                ]
            ),
        )
        for small, large, lowest, highest in parts
    )


class _Steps(NamedTuple):
    """`multipleOf` and its negations, in units of 10 ** -places."""

    places: int = 0
    wanted: int = 0
    """0 for none."""
    unwanted: tuple[int, ...] = ()

    @classmethod
    def of(cls, case: Case) -> "_Steps":
        steps, places = (*case.multiple_of, *case.no_multiple_of), 0
        while any(step * 10**places % 1 for step in steps):
            places += 1
        wanted = [int(step * 10**places) for step in case.multiple_of]
        unwanted = tuple(int(step * 10**places) for step in case.no_multiple_of)
        return cls(places, math.lcm(*wanted) if wanted else 0, unwanted)

    @property
    def is_needed(self) -> bool:
        return bool(self.wanted or self.unwanted)

    @property
    def modulus(self) -> int:
        return math.lcm(self.wanted or 1, *self.unwanted)

    def allow(self, units: int | None) -> bool:
        """Whether a number of so many units is allowed. `units` is None if it is no whole count."""
        if units is None:
            return not self.wanted
        return not units % (self.wanted or 1) and all(units % step for step in self.unwanted)


class _Comparison(NamedTuple):
    """How the digits so far stand to a bound's."""

    place: int = 0
    order: int = 0
    """-1 or 1 by the first digit that differed, and 0 while all are equal."""

    def after(self, character: str, bound: tuple[str, str], in_fraction: bool) -> "_Comparison":
        whole, fraction = bound
        if character == ".":
            return _Comparison(0, -1 if self.place < len(whole) else self.order)
        digits = fraction if in_fraction else whole
        if in_fraction and self.order:
            return self
        if self.place == len(digits):
            return _Comparison(self.place, 0 if in_fraction and character == "0" else 1)
        other = digits[self.place]
        order = self.order or (character > other) - (character < other)
        return _Comparison(0 if in_fraction and order else self.place + 1, order)

    def verdict(self, bound: tuple[str, str], in_fraction: bool) -> int:
        last = self if in_fraction else self.after(".", bound, False)
        return last.order or -(last.place < len(bound[1]))


class _NumberState(NamedTuple):
    syntax: str = "start"
    low: _Comparison = _Comparison()
    high: _Comparison = _Comparison()
    units: int | None = 0
    decimals: int = 0
    digits: int = 0


_SYNTAX = {
    "start": {"0": "zero", **dict.fromkeys("123456789", "whole")},
    "zero": {".": "point"},
    "whole": {".": "point", **dict.fromkeys("0123456789", "whole")},
    **{after: dict.fromkeys("0123456789", "fraction") for after in ("point", "fraction")},
}
_NO_STEPS = _Steps()


def _plain(build: Expressions, within: _Range, has_point: bool, steps: _Steps = _NO_STEPS) -> Node:
    """Numbers with no sign and no exponent."""
    low, high = (_digits_of(end) for end in within)
    has_high = within[1].is_finite()
    # A float would round a longer number to one that is another multiple.
    counts_digits = has_point and steps.is_needed

    def moves(state: _NumberState) -> Iterator[tuple[Symbols, _NumberState]]:
        in_fraction = state.syntax in ("point", "fraction")
        for character, syntax in _SYNTAX[state.syntax].items():
            units, decimals, digits = state.units, state.decimals, state.digits
            if character != ".":
                digits += counts_digits and syntax != "zero"
                if in_fraction and decimals >= steps.places:
                    units = units if character == "0" or not steps.is_needed else None
                elif units is not None:
                    units = (units * 10 + int(character)) % steps.modulus
                decimals += in_fraction and counts_digits
            has_spare_decimals = steps.wanted and decimals > max(steps.places, 1)
            if has_spare_decimals or digits > _EXACT_DIGITS:
                continue
            if has_point or character != ".":
                below = state.low.after(character, low, in_fraction)
                above = state.high.after(character, high, in_fraction) if has_high else state.high
                yield (
                    symbols_of(character),
                    _NumberState(syntax, below, above, units, decimals, digits),
                )

    def is_final(state: _NumberState) -> bool:
        if state.syntax not in (("fraction",) if has_point else ("zero", "whole")):
            return False
        units = state.units and state.units * 10 ** max(steps.places - state.decimals, 0)
        return (
            state.low.verdict(low, has_point) >= 0
            and not (has_high and state.high.verdict(high, has_point) > 0)
            and steps.allow(units)
        )

    return build.dfa(explore(_NumberState(), moves, is_final), build.symbols)


def _digits_of(number: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{number:f}".partition(".")
    return whole, fraction.rstrip("0")
