"""Reads EBNF as xgrammar prints it: each rule a choice of flat sequences, or a macro."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

from beamwright.constraints.automata.expressions import EMPTY, Expressions, Node
from beamwright.constraints.automata.spelling import Speller
from beamwright.constraints.automata.symbols import span

_NAME = r"[\w.-]+"
_STRING = r'"(?:\\.|[^"\\]+)*+"'
_RULE = re.compile(rf"({_NAME}) ::= (.*)", re.DOTALL)
_PART = re.compile(
    rf"(?P<string>{_STRING})|\[(?P<negated>\^?)(?P<class>(?:\\.|[^\]\\])*)\](?P<star>\*?)"
    rf"|(?P<macro>{_NAME}\()|(?P<name>{_NAME})(?:\{{(?P<fewest>\d+), (?P<most>-?\d+)\}})?|\(=|\|"
)
_ONLY_STRINGS = re.compile(rf"\(\({_STRING}\)( \| \({_STRING}\))+\)")
_CHARACTER = r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}|\\.|."
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = dict(zip("0abefnrtv", "\0\a\b\x1b\f\n\r\t\v", strict=True))
_DISPATCH = re.compile(
    rf"TagDispatch\(\s*(?P<tags>(?:\({_STRING}, {_NAME}\),\s*)*)"
    r"loop_after_dispatch=(?P<loops>true|false),\s*excludes=\((?P<excludes>.*)\)\s*\)\s*"
)


class UnreadableError(Exception):
    """The grammar has a part that only xgrammar can enforce, such as a rule about tokens."""


def read_ebnf(ebnf: str, build: Expressions, given: Mapping[str, Node]) -> Node:
    """The root. `given` replaces the rules of those names."""
    return _Reader(build).read(ebnf, given)


class _Reader:
    def __init__(self, build: Expressions) -> None:
        self._build = build
        self._speller = Speller(build)
        self._rules: defaultdict[str, Node] = defaultdict(build.rule)

    def read(self, ebnf: str, given: Mapping[str, Node]) -> Node:
        build, productions = self._build, {}
        for text in re.split(r"\n(?=[^\s)])", ebnf.strip()):
            if not (rule := _RULE.fullmatch(text)):
                raise UnreadableError
            name, body = rule.groups()
            if name in given:
                options = [[given[name]]]
            elif dispatch := _DISPATCH.fullmatch(body):
                options = [[self._dispatch(dispatch)]]
            else:
                options = self._options(body)
            productions[self._rules[name]] = options
        recursive = _left_recursive(productions)
        for node, options in productions.items():
            if node in recursive:
                build.define(node, self._from_left_corners(node, recursive, productions))
            else:
                build.define(node, build.choice(build.sequence(*parts) for parts in options))
        return self._rules["root"]

    def _options(self, body: str) -> list[list[Node]]:
        if _ONLY_STRINGS.fullmatch(body):
            return [[self._build.literals(map(_bytes_of, re.findall(_STRING, body)))]]
        options: list[list[Node]] = [[]]
        for part in _PART.finditer(body):
            if part[0] == "(=":  # A lookahead is only a hint to xgrammar's compiler.
                break
            if part[0] == "|":
                options.append([])
            else:
                options[-1].append(self._part(part))
        return options

    def _part(self, part: re.Match[str]) -> Node:
        build = self._build
        if part["macro"]:
            raise UnreadableError
        if part["string"]:
            return build.literal(_bytes_of(part["string"]))
        if part["name"]:
            rule = self._rules[part["name"]]
            if not part["fewest"]:
                return rule
            most = int(part["most"])
            return build.repeat(rule, int(part["fewest"]), most if most >= 0 else math.inf)
        characters = 0
        for first, last in _RANGE.findall(part["class"]):
            characters |= span(_code_of(first), _code_of(last or first))
        one = self._speller.utf8(~characters if part["negated"] else characters)
        return build.repeat(one) if part["star"] else one

    def _dispatch(self, macro: re.Match[str]) -> Node:
        """Free text, with a rule for each start of a trigger or of an excluded text."""
        build = self._build
        tags = re.findall(rf"({_STRING}), ({_NAME})", macro["tags"])
        triggers = {_bytes_of(trigger): self._rules[name] for trigger, name in tags}
        excluded = tuple(map(_bytes_of, re.findall(_STRING, macro["excludes"])))
        words = (*triggers, *excluded)
        starts = {b""} | {word[:size] for word in words for size in range(len(word))}
        rules = {start: build.rule() for start in sorted(starts)}
        after_tag = rules[b""] if macro["loops"] == "true" else EMPTY
        letters = set(b"".join(words))
        others = build.symbols(span(0, 255) & ~sum(1 << letter for letter in letters))
        for start, rule in rules.items():
            options = [EMPTY, build.sequence(others, rules[b""])]
            for letter in letters:
                text = start + bytes([letter])
                if not text.endswith(excluded):
                    ends = [text[cut:] for cut in range(len(text) + 1)]
                    tag = next((triggers[end] for end in ends if end in triggers), None)
                    goes_on = next(rules[end] for end in ends if end in rules)
                    rest = goes_on if tag is None else build.sequence(tag, after_tag)
                    options.append(build.sequence(build.literal(text[-1:]), rest))
            build.define(rule, build.choice(options))
        return rules[b""]

    def _from_left_corners(
        self, goal: Node, recursive: set[Node], productions: dict[Node, list[list[Node]]]
    ) -> Node:
        """Removes left recursion from `goal` by the left-corner transform."""
        build, starts = self._build, []
        after, ways_up, reached = {goal: build.rule()}, {goal: [EMPTY]}, [goal]
        for rule in reached:
            for first, *rest in productions[rule]:
                if first not in recursive:
                    starts.append(build.sequence(first, *rest, after[rule]))
                    continue
                if first not in after:
                    after[first], ways_up[first] = build.rule(), []
                    reached.append(first)
                ways_up[first].append(build.sequence(*rest, after[rule]))
        for rule, ways in ways_up.items():
            build.define(after[rule], build.choice(ways))
        return build.choice(starts)


def _left_recursive(productions: dict[Node, list[list[Node]]]) -> set[Node]:
    """The rules whose first parts lead into a cycle."""
    firsts = {
        rule: {parts[0] for parts in options if parts[0] in productions}
        for rule, options in productions.items()
    }
    users = defaultdict(list)
    for rule, parts in firsts.items():
        for part in parts:
            users[part].append(rule)
    cleared = [rule for rule, parts in firsts.items() if not parts]
    for rule in cleared:
        for user in users[rule]:
            firsts[user].remove(rule)
            if not firsts[user]:
                cleared.append(user)
    return firsts.keys() - cleared


def _bytes_of(string: str) -> bytes:
    if "\\" not in string:
        return string[1:-1].encode()
    characters = re.findall(_CHARACTER, string[1:-1], re.DOTALL)
    return "".join(chr(_code_of(each)) for each in characters).encode(errors="surrogatepass")


def _code_of(character: str) -> int:
    if len(character) > 2:
        return int(character[2:], 16)
    return ord(_ESCAPES.get(character[1:], character[-1]))
