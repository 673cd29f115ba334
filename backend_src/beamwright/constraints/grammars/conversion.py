"""Every type of guide as EBNF and as an automaton. Only the sandbox converts: that can be slow."""

import json
import re
from typing import Any, NoReturn

import xgrammar

from beamwright.constraints.automata.automaton import DEAD, Automaton
from beamwright.constraints.automata.ebnf import UnreadableError, read_ebnf
from beamwright.constraints.automata.expressions import Expressions, Node
from beamwright.constraints.grammars.grammar import Grammar
from beamwright.constraints.grammars.limits import MAX_JSON_DEPTH, MAX_WHITESPACE
from beamwright.constraints.json_schema.markup import write_markup
from beamwright.constraints.json_schema.shapes import Shapes
from beamwright.constraints.json_schema.syntax import write_json
from beamwright.constraints.json_schema.xgrammar_form import exact_schema, narrowed_schema
from beamwright.constraints.json_schema.xgrammar_regex import portable_regex

_ANY_JSON = {"type": ["object", "array"]}
_ANY_OBJECT = {"type": "object"}
_COUNTED_CHARACTER = r"([^\"\\\r\n])"
_COUNTED_JSON_CHARACTER = r"([^\0-\x1f\"\\])"
_MISPRINTED = re.compile(r"\[\\(\^|x5[eE]|u005[eE])|\"[^\"\[\n]*\\(0|x00|u0000)")
"""xgrammar prints a class that starts with a caret as negated, and cuts a string at a NUL."""
_EBNF_WORD = re.compile(r'"(\\.|[^"\\])*"|\[(\\.|[^\]\\])*\]|#.*|[\w.-]+')
"""A string, a class, a comment or a name."""
_NO_VALUE = (
    "it allows no value: type, enum, const, minimum, maximum, pattern, required or a count "
    "contradicts another keyword, or a required property holds itself"
)


def new_compiler(pieces: list[bytes]) -> xgrammar.GrammarCompiler:
    # End ids differ by request, so the matcher deals with them and xgrammar knows of none.
    vocabulary = xgrammar.TokenizerInfo(pieces, stop_token_ids=[])
    return xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_enabled=False)


def convert(guide_type: str, guide: str, after_space: bool = False) -> Grammar:
    def opened(structure: Any) -> Any:
        space = {"type": "const_string", "value": " "}
        return {"type": "sequence", "elements": [space, structure]} if after_space else structure

    match guide_type:
        case "ebnf_grammar":
            own = _after_space(guide) if after_space else guide
            printed = str(xgrammar.Grammar.from_ebnf(own))
            return Grammar(own, None if _MISPRINTED.search(guide) else _automaton_of(printed))
        case "regex":
            ebnf = str(xgrammar.Grammar.from_regex(portable_regex(guide)))
            ebnf = _after_space(ebnf) if after_space else ebnf
            return Grammar(ebnf, _automaton_of(ebnf))
        case "structural_tag":
            structure = _tag_format(_parse_json(guide))
        case "json_schema":
            structure = {"type": "json_schema", "json_schema": _parse_json(guide)}
        case _:
            structure = {"type": "json_schema", "json_schema": _ANY_JSON}
    try:
        return _convert_tag(opened(structure))
    except ValueError:
        if (relaxed := _relaxed(structure)) == structure:
            raise
    return _convert_tag(opened(relaxed))


def _relaxed(part: Any) -> Any:
    """Puts "any object" in place of each schema that is not `strict` and cannot be enforced."""
    match part:
        case {"json_schema": _, "strict": False}:
            try:
                _convert_tag(part)
            except ValueError:
                return part | {"json_schema": _ANY_OBJECT}
        case {"json_schema": _}:
            pass
        case dict():
            return {key: _relaxed(value) for key, value in part.items()}
        case list():
            return list(map(_relaxed, part))
    return part


def _convert_tag(structure: Any) -> Grammar:
    try:
        return _Tag(only_xgrammar=False).convert(structure)
    except UnreadableError:
        return _Tag(only_xgrammar=True).convert(structure)


def _after_space(ebnf: str) -> str:
    """Renames the root in the text, since xgrammar's `concat` could only be printed."""
    xgrammar.Grammar.from_ebnf(ebnf)  # An error should name the guide's own lines.
    renamed = _EBNF_WORD.sub(
        lambda found: "beamwright_root" if found[0] == "root" else found[0], ebnf
    )
    return f'root ::= " " beamwright_root\n{renamed}'


def _automaton_of(ebnf: str) -> Automaton | None:
    build = Expressions()
    try:
        return Automaton(build, read_ebnf(ebnf, build, {}))
    except UnreadableError:
        return None


def _ebnf_of(structure: Any) -> str:
    tag = json.dumps({"type": "structural_tag", "format": structure}, ensure_ascii=False)
    ebnf = str(xgrammar.Grammar.from_structural_tag(tag))
    # In a string of limited length xgrammar allows raw control characters, which JSON forbids.
    return ebnf.replace(_COUNTED_CHARACTER, _COUNTED_JSON_CHARACTER)


class _Tag:
    """Gives the schemas and regexes inside a structural tag the care that they get alone."""

    def __init__(self, only_xgrammar: bool) -> None:
        self._only_xgrammar = only_xgrammar
        self._build = Expressions()
        self._own_rules: dict[str, Node] = {}

    def convert(self, structure: Any) -> Grammar:
        ebnf, build = _ebnf_of(self._enforceable(structure)), self._build
        if self._only_xgrammar:
            return Grammar(ebnf, None)
        automaton = Automaton(build, read_ebnf(ebnf, build, self._own_rules))
        if automaton.start == DEAD:
            raise ValueError(_NO_VALUE)
        # xgrammar would let a text enter a rule that it can never leave.
        return Grammar(None if self._own_rules or build.has_endless_rule else ebnf, automaton)

    def _enforceable(self, part: Any) -> Any:
        match part:
            case {"json_schema": _, "any_order": True}:
                raise ValueError("any_order is not supported: required properties could go missing")
            case {"json_schema": _}:
                return self._enforceable_schema(part)
            case {"type": "regex", "pattern": str(pattern)}:
                return part | {"pattern": portable_regex(pattern)}
            case dict():
                return {key: self._enforceable(value) for key, value in part.items()}
            case list():
                return list(map(self._enforceable, part))
        return part

    def _enforceable_schema(self, part: dict[str, Any]) -> dict[str, Any]:
        shapes = Shapes(part["json_schema"], self._build)
        if not shapes.of(shapes.root):
            raise ValueError(_NO_VALUE)
        whitespace = int(part.get("max_whitespace_cnt") or MAX_WHITESPACE)
        is_json = part["type"] == "json_schema" and part.get("style", "json") == "json"
        if markup := part.get("markup"):
            if self._only_xgrammar:
                raise ValueError("markup is not supported beside what only xgrammar can enforce")
            return self._own_rule(write_markup(shapes, whitespace, markup))
        if self._only_xgrammar or not is_json or part.get("excludes"):
            schema = narrowed_schema(shapes)
        elif exact := exact_schema(shapes):
            schema = exact
        else:
            return self._own_rule(write_json(shapes, whitespace))
        return part | {"json_schema": schema, "max_whitespace_cnt": whitespace}

    def _own_rule(self, rule: Node) -> dict[str, Any]:
        name = f"beamwright_schema_{len(self._own_rules)}"
        self._own_rules[name] = rule
        return {"type": "grammar", "grammar": f'root ::= {name}\n{name} ::= "?"'}


def _parse_json(text: str) -> Any:
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
        _check_depth(value, MAX_JSON_DEPTH)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    except RecursionError:
        raise ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH} levels") from None
    return value


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it is not JSON, which has no {name}")


def _check_depth(value: Any, levels_left: int) -> None:
    if isinstance(value, dict | list):
        if not levels_left:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels_left - 1)


def _tag_format(tag: Any) -> Any:
    """Takes xgrammar's form, or the older one of OpenAI-style servers."""
    match tag:
        case {"format": structure}:
            return structure
        case {"structures": list(structures), "triggers": triggers}:
            tags = [_older_tag(structure) for structure in structures]
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
    raise ValueError('it must be an object with "format", or with "structures" and "triggers"')


def _older_tag(structure: Any) -> dict[str, Any]:
    match structure:
        case {"begin": begin, "schema": schema, "end": end}:
            content = {"type": "json_schema", "json_schema": schema}
            return {"type": "tag", "begin": begin, "content": content, "end": end}
    raise ValueError('each of "structures" must have "begin", "schema" and "end"')
