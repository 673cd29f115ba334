"""What each keyword of one schema asks of a value of one type."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

from beamwright.constraints.json_schema.case import Bound, Case, Contains, ItemRange, Keyed
from beamwright.constraints.json_schema.document import (
    NEVER,
    Document,
    Schema,
    Term,
    both,
    negated,
)
from beamwright.constraints.json_schema.formats import format_of
from beamwright.constraints.json_schema.patterns import split_lookaheads

_KEYWORDS_OF_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "array": {"items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "contains"},
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties"),
        *("required", "propertyNames", "minProperties", "maxProperties"),
    },
}
_TYPE_OF_CLASS = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class SchemaKeywords:
    def __init__(self, document: Document, number: int) -> None:
        self._document = document
        self._number = number
        self.schema = document.keywords(number)

    def part(self, *path: str | int) -> Term:
        return self._document.part(self._number, *path)

    def parts(self, keyword: str) -> list[Term]:
        return [self.part(keyword, index) for index in range(len(self.schema.get(keyword, ())))]

    def derived(self, schema: Schema) -> Term:
        return self._document.derived(self._number, schema)

    def own_case(self, type_name: str) -> Case | None:
        """The case that the plain keywords make, without `anyOf` and the like.

        None if the schema rules out this type.
        """
        schema = self.schema
        declared = schema.get("type", type_name)
        types = [declared] if isinstance(declared, str) else declared
        is_integer = type_name == "number" and "number" not in types and "integer" in types
        if type_name not in types and not is_integer:
            return None
        hinted = [name for name, keywords in _KEYWORDS_OF_TYPE.items() if schema.keys() & keywords]
        case = Case(
            is_integer=is_integer,
            multiple_of=(Fraction(1),) * is_integer,
            is_meant=type_name in hinted or bool(schema.keys() & {"type", "enum", "const"}),
            means_another=bool(hinted),
        )
        match type_name:
            case "number":
                return case & self._number_case()
            case "string":
                return case & self._string_case()
            case "array":
                return case & self._array_case()
            case "object":
                return case & self._object_case()
        return case

    def value_cases(self, values: list[Any], type_name: str) -> list[Case]:
        values = [value for value in values if _TYPE_OF_CLASS[type(value)] == type_name]
        if type_name == "array":
            return [self._exact_array(value) for value in values]
        if type_name == "object":
            return [self._exact_object(value) for value in values]
        return [Case(values=tuple(dict.fromkeys(values)))] if values else []

    def with_unevaluated(self, case: Case, type_name: str) -> Case:
        """`case` holds all else that the schema and its branches ask, so all that they evaluate."""
        keyword = {"array": "unevaluatedItems", "object": "unevaluatedProperties"}.get(type_name)
        if keyword not in self.schema:
            return case
        term = self.part(keyword)
        if type_name == "object":
            rest = self._rest_of_keys(case.listed, case.invited_keys, term)
        elif any(items.stop == math.inf for items in case.items):
            rest = Case()
        else:
            start = max((items.start + 1 for items in case.items), default=0)
            rest = Case(items=(ItemRange(start, math.inf, term),))
        # A branch that this case does not take may pass too, and evaluate more.
        has_branches = self.schema.keys() & {"$ref", "allOf", "anyOf", "if", "contains"}
        return case & replace(rest, cannot_negate=(keyword,) if has_branches else ())

    def _counts(self, counted: str) -> Case:
        most = self.schema.get(f"max{counted}")
        fewest = int(self.schema.get(f"min{counted}", 0))
        return Case(fewest=fewest, most=math.inf if most is None else int(most))

    def _number_case(self) -> Case:
        step = self.schema.get("multipleOf")
        return Case(
            lower=self._bounds("minimum", "exclusiveMinimum"),
            upper=self._bounds("maximum", "exclusiveMaximum"),
            multiple_of=() if step is None else (Fraction(str(step)),),
        )

    def _bounds(self, inclusive: str, exclusive: str) -> tuple[Bound, ...]:
        other = self.schema.get(exclusive, False)  # In draft 4, a flag on the first keyword.
        bounds = () if isinstance(other, bool) else (Bound(other, True),)
        if inclusive in self.schema:
            return (*bounds, Bound(self.schema[inclusive], other is True))
        return bounds

    def _string_case(self) -> Case:
        case = self._counts("Length") & format_of(self.schema)
        if "pattern" not in self.schema:
            return case
        like, unlike = split_lookaheads(self.schema["pattern"])
        return case & Case(patterns=like, unlike_patterns=unlike)

    def _array_case(self) -> Case:
        schema = self.schema
        is_older = isinstance(schema.get("items"), list)
        first, rest = ("items", "additionalItems") if is_older else ("prefixItems", "items")
        items = [ItemRange(index, index + 1, term) for index, term in enumerate(self.parts(first))]
        if rest in schema:
            items.append(ItemRange(len(items), math.inf, self.part(rest)))
        case = Case(items=tuple(items), is_unique=schema.get("uniqueItems", False))
        if "contains" in schema:
            if "maxContains" in schema:
                raise ValueError("maxContains is not supported")
            if times := int(schema.get("minContains", 1)):
                contains = (Contains(0, self.part("contains"), times),)
                case &= Case(contains=contains, cannot_negate=("minContains",) * (times > 1))
        return case & self._counts("Items")

    def _object_case(self) -> Case:
        schema = self.schema
        names = tuple(schema.get("properties", ()))
        patterns = tuple(
            Keyed(self.derived({"pattern": pattern}), self.part("patternProperties", pattern))
            for pattern in schema.get("patternProperties", ())
        )
        case = self._counts("Properties") & Case(
            properties=tuple((name, self.part("properties", name)) for name in names),
            required=tuple(dict.fromkeys(schema.get("required", ()))),
            every_key=patterns,
            listed=names,
            lists_properties="properties" in schema,
            invited_keys=tuple(pattern.key for pattern in patterns),
        )
        if "additionalProperties" in schema:
            case &= self._rest_of_keys(names, case.invited_keys, self.part("additionalProperties"))
        match schema:
            case {"discriminator": {"propertyName": tag}}:  # Pydantic cannot read one without it.
                case &= Case(required=(tag,))
        if "propertyNames" in schema:
            case &= Case(every_key=(Keyed(negated(self.part("propertyNames")), NEVER),))
        return case

    def _rest_of_keys(self, names: tuple[str, ...], others: tuple[Term, ...], value: Term) -> Case:
        key = both(*map(negated, (self.derived({"enum": list(names)}), *others)))
        return Case(every_key=(Keyed(key, value),), invited_keys=(key,))

    def _exact_array(self, value: list[Any]) -> Case:
        items = (ItemRange(n, n + 1, self.derived({"const": item})) for n, item in enumerate(value))
        return Case(items=tuple(items), fewest=len(value), most=len(value))

    def _exact_object(self, value: dict[str, Any]) -> Case:
        names = tuple(value)
        properties = tuple((name, self.derived({"const": value[name]})) for name in names)
        return Case(properties=properties, required=names, listed=names, most=len(names))
