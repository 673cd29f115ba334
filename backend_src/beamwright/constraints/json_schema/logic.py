"""Turns allOf, anyOf, oneOf, not, if and dependencies into a plain list of cases."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from beamwright.constraints.json_schema.case import Case
from beamwright.constraints.json_schema.document import (
    NEVER,
    TYPES,
    Document,
    LocatedError,
    Not,
    Term,
    both,
)
from beamwright.constraints.json_schema.keywords import SchemaKeywords
from beamwright.constraints.json_schema.numbers import admits_number

MAX_CASES = 512


class Logic:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._entered: set[int] = set()
        self._impossible: dict[Term, bool] = {}
        self._schema_cases = cache(self._read_schema)
        self._open_cases = cache(self._join_parts)
        self.cases = cache(self._settled_cases)

    @contextmanager
    def located(self, term: Term) -> Iterator[None]:
        try:
            yield
        except LocatedError:
            raise
        except ValueError as error:
            raise LocatedError(self._document.place(term), error) from None

    def _settled_cases(self, term: Term, type_name: str) -> list[Case]:
        """The term's cases, with every negation in `none_of` resolved."""
        settled: list[Case] = []
        with self.located(term):
            for case in self._open_cases(term, type_name):
                settled += self._settle(case, type_name)
        return settled

    def _join_parts(self, term: Term, type_name: str) -> list[Case]:
        cases = [Case()]
        for part in term:
            if isinstance(part, Not):
                options = [Case(none_of=(part.term,))] if part.term else []
            else:
                options = self._schema_cases(part, type_name)
            cases = self._product(cases, options)
        return cases

    def _read_schema(self, number: int, type_name: str) -> list[Case]:
        with self.located((number,)):
            keywords = SchemaKeywords(self._document, number)
            if number in self._entered:
                raise ValueError("$ref only leads back to itself")
            if type_name == "null" and keywords.schema.get("nullable"):
                return [Case(is_meant=True)]
            self._entered.add(number)
            cases = [Case()]
            for options in self._conjuncts(number, keywords, type_name):
                if not (cases := self._product(cases, options)):
                    break
            self._entered.remove(number)
            return [keywords.with_unevaluated(case, type_name) for case in cases]

    def _conjuncts(
        self, number: int, keywords: SchemaKeywords, type_name: str
    ) -> Iterator[list[Case]]:
        """A value must meet one case of each. Their order is that of the properties."""

        def cases(*terms: Term) -> list[Case]:
            return self._open_cases(both(*terms), type_name)

        schema = keywords.schema
        if "$ref" in schema:
            yield cases(self._document.referred(number))
        own = keywords.own_case(type_name)
        yield [own] if own else []
        if "const" in schema:
            yield keywords.value_cases([schema["const"]], type_name)
        if "enum" in schema:
            yield keywords.value_cases(schema["enum"], type_name)
        yield from map(cases, keywords.parts("allOf"))
        if "anyOf" in schema:
            yield [case for branch in keywords.parts("anyOf") for case in cases(branch)]
        if "oneOf" in schema:
            branches = [branch for branch in keywords.parts("oneOf") if cases(branch)]
            yield [
                case & Case(none_of=(*branches[:index], *branches[index + 1 :]))
                for index, branch in enumerate(branches)
                for case in cases(branch)
            ]
        if "not" in schema:
            yield cases((Not(keywords.part("not")),))
        if "if" in schema:
            test = keywords.part("if")
            then, other = (keywords.part(key) if key in schema else () for key in ("then", "else"))
            yield cases(test, then) + cases((Not(test),), other)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in schema.get(keyword, {}).items() if type_name == "object" else ():
                if isinstance(needs, list):
                    met = [Case(required=tuple(needs))]
                else:
                    met = cases(keywords.part(keyword, name))
                present = [Case(required=(name,)) & case for case in met]
                yield [Case(properties=((name, NEVER),)), *present]

    def _settle(self, case: Case, type_name: str) -> list[Case]:
        cases = [replace(case, none_of=())]
        for term in case.none_of:
            for excluded in self._open_cases(term, type_name):
                cases = _bounded(
                    new for old in cases for new in self._minus(old, excluded, type_name)
                )
        return cases

    def _minus(self, case: Case, excluded: Case, type_name: str) -> list[Case]:
        if case.values is not None and excluded.values is not None:
            if set(case.values).isdisjoint(excluded.values):
                return [case]
        elif self._are_disjoint(case, excluded):
            return [case]
        is_closed = case.lists_properties and not self._may_have_other_keys(case)
        written = {*case.listed, *case.required}
        for name in excluded.required:
            if is_closed and name not in written:
                return [case & Case(properties=((name, NEVER),))]
        ways = [
            way
            for way in excluded.opposites()
            if not (is_closed and way.required and way.required[0] not in written)
        ]
        for term in excluded.none_of:
            # Properties that are listed under a negation do not close the object.
            ways += [replace(way, lists_properties=False) for way in self.cases(term, type_name)]
        return self._product([case], ways)

    def _may_have_other_keys(self, case: Case) -> bool:
        return any(key in case.invited_keys and value != NEVER for key, value in case.every_key)

    def _product(self, cases: list[Case], options: list[Case]) -> list[Case]:
        joined = (case & option for case in cases for option in options)
        if len(cases) == len(options) == 1:
            return [case for case in joined if not _is_plainly_empty(case)]
        possible = (case for case in joined if not self._is_contradictory(case))
        return list(possible) if len(cases) == 1 else _bounded(possible)

    def _are_disjoint(self, case: Case, excluded: Case) -> bool:
        return self._is_contradictory(case & excluded)

    def _is_contradictory(self, case: Case) -> bool:
        """True only if no value meets it, in whatever form. False proves nothing."""
        if _is_plainly_empty(case):
            return True
        if self._entered:  # A property's schema may be one that is still being read.
            return any(term == NEVER and name in case.required for name, term in case.properties)
        terms: dict[str, Term] = dict.fromkeys(case.required, ())
        for name, term in case.properties:
            if name in terms:
                terms[name] = both(terms[name], term)
        first = both(*(items.term for items in case.items if not items.start))
        return any(map(self._is_impossible, [*terms.values(), *[first] * bool(case.fewest)]))

    def _is_impossible(self, term: Term) -> bool:
        if term not in self._impossible:
            self._impossible[term] = False  # For a schema that holds itself.
            denies_itself = any(
                isinstance(part, Not) and set(part.term) <= set(term) for part in term
            )
            self._impossible[term] = denies_itself or all(
                self._is_contradictory(case)
                for type_name in TYPES
                for case in self._open_cases(term, type_name)
            )
        return self._impossible[term]


def _is_plainly_empty(case: Case) -> bool:
    if case.values is not None:
        left = set(case.values).difference(case.other_than)
        is_ranged = case.lower or case.upper
        return not any(admits_number(case, value) for value in left) if is_ranged else not left
    crossed = any(low.value > high.value for low in case.lower for high in case.upper)
    return crossed or max(case.fewest, len(case.required)) > case.most


def _bounded(cases: Iterable[Case]) -> list[Case]:
    distinct: dict[Case, None] = {}
    for case in cases:
        distinct[case] = None
        if len(distinct) > MAX_CASES:
            raise ValueError(
                f"anyOf, oneOf, not, if and dependencies combine in more than {MAX_CASES} ways"
            )
    return list(distinct)
