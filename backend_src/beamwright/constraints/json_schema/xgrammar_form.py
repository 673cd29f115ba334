"""A schema's shapes as a schema for xgrammar's own converter.

That converter reads one keyword of a schema and passes over those beside it, mostly in silence,
so it is given only forms that it is known to enforce.
"""

import json
import math
from dataclasses import replace

import xgrammar

from beamwright.constraints.automata.expressions import NOTHING
from beamwright.constraints.json_schema.case import Case
from beamwright.constraints.json_schema.document import ANY, Schema, Term
from beamwright.constraints.json_schema.numbers import integer_range
from beamwright.constraints.json_schema.shapes import Array, Object, Scalars, Shape, Shapes, Values
from beamwright.constraints.json_schema.xgrammar_regex import portable_regex

_LARGEST_BOUND = 2**53
_NARROWEST_RANGE = 1e-5
"""xgrammar writes six decimals."""
_MOST_ITEMS = 100
_MOST_MEMBERS = 100
"""xgrammar's time to compile optional properties is quadratic."""


class InexactError(ValueError):
    def __init__(self, keyword: str) -> None:
        super().__init__(f"{keyword} is not supported in this form within this structural tag")


def exact_schema(shapes: Shapes) -> Schema | None:
    """The schema for xgrammar, or None unless it would enforce just these shapes, and quickly."""
    try:
        return _Writer(shapes, may_narrow=False).write()
    except InexactError:
        return None


def narrowed_schema(shapes: Shapes) -> Schema:
    """For tags that only xgrammar can enforce. It may allow less than the shapes, never more."""
    return _Writer(shapes, may_narrow=True).write()


class _Writer:
    def __init__(self, shapes: Shapes, may_narrow: bool) -> None:
        self._shapes = shapes
        self._may_narrow = may_narrow
        self._numbers: dict[Term, int] = {}
        self._terms: list[Term] = []

    def write(self) -> Schema:
        root, definitions = self._reference(self._shapes.root), {}
        for number, term in enumerate(self._terms):
            options = [] if term == ANY else list(map(self._shape, self._shapes.of(term)))
            definitions[f"d{number}"] = {"anyOf": options} if options else {}
        return root | {"$defs": definitions}

    def _reference(self, term: Term) -> Schema:
        if not self._shapes.is_possible(term):
            raise InexactError("$ref")
        if term not in self._numbers:
            self._numbers[term] = len(self._terms)
            self._terms.append(term)
        return {"$ref": f"#/$defs/d{self._numbers[term]}"}

    def _narrow(self, keyword: str, is_needed: object = True) -> None:
        if is_needed and not self._may_narrow:
            raise InexactError(keyword)

    def _shape(self, shape: Shape) -> Schema:
        match shape:
            case Values(values):
                self._narrow("enum", not all(map(_is_spelt_alike, values)))
                return {"enum": list(values)}
            case Scalars("string", case):
                return self._string(case)
            case Scalars(_, case):
                return self._number(case)
            case Array():
                return self._array(shape)
        return self._object(shape)

    def _string(self, case: Case) -> Schema:
        if case.values is not None:
            return {"enum": list(case.values)}
        self._narrow("string", case != Case())
        if case.unlike_patterns or case.other_than:
            raise InexactError("not")
        if not case.patterns:
            return {"type": "string"} | _counts("Length", case.fewest, case.most)
        # Of several, the last is the narrowest where one is.
        alone = Case(patterns=case.patterns[-1:])
        breaches = [alone & way for way in replace(case, patterns=case.patterns[:-1]).opposites()]
        if any(self._shapes.strings.quoted(breach) != NOTHING for breach in breaches):
            raise InexactError("pattern or format beside the other, or beside a length,")
        return {"type": "string", "pattern": _whole_pattern(case.patterns[-1])}

    def _number(self, case: Case) -> Schema:
        if case.no_multiple_of or case.other_than:
            raise InexactError("not")
        steps = [step for step in case.multiple_of if step != 1]
        if any(step.denominator > 1 for step in steps):
            raise InexactError("multipleOf")
        self._narrow("multipleOf", steps or (case.multiple_of and not case.is_integer))
        if case.multiple_of:
            low, high = integer_range(case.lower, case.upper)
            self._narrow("minimum", any(_LARGEST_BOUND < abs(at) < math.inf for at in (low, high)))
            step = {"multipleOf": math.lcm(*map(int, steps))} if steps else {}
            return {"type": "integer"} | _finite(minimum=low, maximum=high) | step
        self._narrow("minimum", case.lower or case.upper)
        low = max((at + is_open * 1e-6 for at, is_open in case.lower), default=-math.inf)
        high = min((at - is_open * 1e-6 for at, is_open in case.upper), default=math.inf)
        if high - low < _NARROWEST_RANGE:
            raise InexactError("minimum so near maximum")
        return {"type": "number"} | _finite(minimum=low, maximum=high)

    def _array(self, array: Array) -> Schema:
        if array.contains or array.is_unique:
            raise InexactError("contains" if array.contains else "uniqueItems")
        first = array.first[: int(min(array.most, len(array.first)))]
        self._narrow("prefixItems", array.fewest < len(first))
        counts = _counts("Items", array.fewest, array.most)
        self._narrow("maxItems", max(counts.values(), default=0) > _MOST_ITEMS)
        return counts | {
            "type": "array",
            "prefixItems": list(map(self._reference, first)),
            "items": array.most > len(first) and self._reference(array.rest),
        }

    def _object(self, shape: Object) -> Schema:
        if shape.last:
            raise InexactError("not")
        members = [member for member in shape.members if self._shapes.is_possible(member.value)]
        self._narrow("minProperties", shape.fewest or shape.most < math.inf)
        self._narrow("properties", sum(not one.is_required for one in members) > _MOST_MEMBERS)
        self._narrow("properties", not all(_is_spelt_alike(one.name) for one in members))
        written = _counts("Properties", shape.fewest, shape.most) | {
            "type": "object",
            "properties": {member.name: self._reference(member.value) for member in members},
            "required": [member.name for member in members if member.is_required],
            "additionalProperties": False,
        }
        # Beside named properties, xgrammar could write a name again, with an escape in it.
        self._narrow("additionalProperties", len(shape.others) > (not shape.members))
        if shape.members or not shape.others:
            return written
        key, _, value = shape.others[0]
        self._narrow("propertyNames", key != Case())
        names = {} if key == Case() else {"propertyNames": self._string(key)}
        return written | names | {"additionalProperties": self._reference(value)}


def _is_spelt_alike(value: object) -> bool:
    """Whether xgrammar and `json.dumps` write the value in the same way."""
    if isinstance(value, str):
        return value.isprintable()
    return value is None or (isinstance(value, int) and abs(value) <= _LARGEST_BOUND)


def _counts(counted: str, fewest: int, most: float) -> Schema:
    return _finite(**{f"min{counted}": fewest or math.inf, f"max{counted}": most})


def _finite(**keywords: float) -> Schema:
    return {keyword: value for keyword, value in keywords.items() if abs(value) < math.inf}


def _whole_pattern(pattern: str) -> str:
    """xgrammar matches the whole string. A pattern anchored at one end leaves the other free."""
    starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith(r"\$")
    whole = pattern
    if starts != ends and "|" not in pattern:
        whole = f"{pattern}.*" if starts else f".*{pattern}"
    whole = portable_regex(whole)
    grammar = xgrammar.Grammar.from_json_schema(json.dumps({"type": "string", "pattern": whole}))
    # Otherwise xgrammar fell back to writing the pattern's characters unescaped.
    if "json_string=true" not in str(grammar):
        raise InexactError("pattern that needs a quote, a backslash or a control character")
    return whole
