"""The regular expressions of `pattern`, which are ECMAScript's and are searched for.

Validators in Python read some of them otherwise: there, é is in \\w. So a pattern has a narrow
reading, which both dialects match, and a wide one, which either does.
"""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import NoReturn

import numpy as np
import regex

from beamwright.constraints.automata.expressions import Expressions, Node
from beamwright.constraints.automata.symbols import EVERY_SYMBOL, Symbols, span, symbols_of

ByDialect = tuple[Symbols, Symbols]
"""The characters that match in ECMAScript, and those that match in Python."""

_CLASS = r"\[(?:\\.|[^\]\\])*\]"
_ESCAPE = (
    r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[upP]\{[^}]*\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}"
    r"|c[a-zA-Z]|.)"
)
_COUNT = r"(?:[*+?]|\{\d+(?:,\d*)?\})\??"
_OPENING = r"\((?:\?(?:P?<\w+>|<?.))?"
_TOKEN = re.compile(f"{_CLASS}|{_ESCAPE}|{_COUNT}|{_OPENING}|.", re.DOTALL)
_CLASS_PART = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_IS_COUNT = re.compile(_COUNT).fullmatch
_IS_GROUP = re.compile(r"\((\?:|\?P?<\w+>)?").fullmatch
_IS_NAMED_SET = re.compile(r"\\([dwsDWS]|[pP]\{.*)").fullmatch
_CONTROLS = dict(zip("0tnvfrb", "\0\t\n\v\f\r\b", strict=True))
_IGNORE_CASE = "(?i)"
_LETTERS = span(0, 25)
_NAMED_SETS = {
    "d": span(48, 57),
    "w": span(48, 57) | _LETTERS << 65 | _LETTERS << 97 | symbols_of("_"),
    "s": symbols_of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")
    | span(0x2000, 0x200A),
}
_DOT = (~symbols_of("\n\r\u2028\u2029"), ~symbols_of("\n"))


def split_lookaheads(pattern: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Patterns to match and not to match. A lookahead at the very start is one of its own."""
    tokens, like, unlike = _TOKEN.findall(pattern), list[str](), list[str]()
    while tokens[:2] in (["^", "(?="], ["^", "(?!"]) and len(_branches(tokens)) == 1:
        end = next((n for n, depth in enumerate(_depths(tokens)) if n and not depth), len(tokens))
        if end == len(tokens) or _IS_COUNT("".join(tokens[end + 1 : end + 2])):
            break
        (like if tokens[1] == "(?=" else unlike).append(f"^({''.join(tokens[2:end])})")
        del tokens[1 : end + 1]
    return ("".join(tokens), *like), tuple(unlike)


class Pattern:
    """`spell` makes an expression of a set of characters."""

    def __init__(
        self, text: str, build: Expressions, spell: Callable[[Symbols], Node], is_wide: bool = False
    ) -> None:
        self._text = text
        self._build = build
        self._spell = spell
        self._is_wide = is_wide
        self._ignores_case = text.startswith(_IGNORE_CASE)
        self.has_inner_anchors = False
        tokens = _TOKEN.findall(text.removeprefix(_IGNORE_CASE))
        depths = _depths(tokens)
        if depths and (min(depths) < 0 or depths[-1]):
            self._refuse("its parentheses do not pair up")
        self.whole_strings = build.choice(map(self._searched, _branches(tokens)))

    def _searched(self, tokens: list[str]) -> Node:
        anything = self._build.repeat(self._spell(EVERY_SYMBOL))
        starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        middle = self._sequence(tokens[starts : len(tokens) - ends])
        after = self._last_newline() if ends else [anything]
        return self._build.sequence(*[anything] * (not starts), middle, *after)

    def _last_newline(self) -> list[Node]:
        """Python's $ also matches before one."""
        return [self._build.repeat(self._spell(symbols_of("\n")), 0, 1)] if self._is_wide else []

    def _sequence(self, tokens: list[str]) -> Node:
        build, parts, depths, index = self._build, list[Node](), _depths(tokens), 0
        while index < len(tokens):
            token = tokens[index]
            if _IS_GROUP(token):
                start, index = index + 1, depths.index(0, index)
                parts.append(build.choice(map(self._sequence, _branches(tokens[start:index]))))
            elif token[0] == "(":
                self._refuse(f"{token} is not supported, except for lookaheads right after ^")
            elif _IS_COUNT(token):
                if not parts or _IS_COUNT(tokens[index - 1]):
                    self._refuse(f"{token} has nothing to repeat")
                parts[-1] = build.repeat(parts[-1], *_counts(token))
            elif token in ("^", "$"):
                self.has_inner_anchors = True
                before = self._last_newline() if token == "$" else []
                parts.append(build.sequence(*before, build.anchor(token)))
            else:
                ecma, python = self._characters(token)
                parts.append(self._spell(ecma | python if self._is_wide else ecma & python))
            index += 1
        return build.sequence(*parts)

    def _characters(self, token: str) -> ByDialect:
        if token == ".":
            return _DOT
        if token in ("[", "\\", r"\b"):
            self._refuse(f"{token} is not supported here")
        is_class, is_negated = token[0] == "[", token.startswith("[^")
        parts = _CLASS_PART.findall(token[1 + is_negated : -1]) if is_class else [(token, "")]
        ecma = python = 0
        for first, last in parts:
            if last and (_IS_NAMED_SET(first) or _IS_NAMED_SET(last)):
                readings = [self._range(each, each) for each in (first, "-", last)]
            else:
                readings = [self._range(first, last or first)]
            for one, other in readings:
                ecma, python = ecma | one, python | other
        return (~ecma, ~python) if is_negated else (ecma, python)

    def _range(self, first: str, last: str) -> ByDialect:
        if _IS_NAMED_SET(first):
            try:
                ecma, python = _named_set(first[1].lower() + first[2:])
            except regex.error:
                self._refuse(f"{first} is not known")
            return (~ecma, ~python) if first[1].isupper() else (ecma, python)
        low, high = self._code(first), self._code(last)
        if not low <= high <= 0x10FFFF:
            self._refuse(f"{first}-{last} is no range of characters")
        characters = span(low, high)
        if self._ignores_case:
            letters = (characters >> 65 | characters >> 97) & _LETTERS
            characters |= letters << 65 | letters << 97
        return characters, characters

    def _code(self, token: str) -> int:
        if len(token) == 1:
            return ord(token)
        if len(token) == 2:
            if token[1].isascii() and token[1].isalnum() and token[1] not in _CONTROLS:
                self._refuse(f"{token} is not supported")
            return ord(_CONTROLS.get(token[1], token[1]))
        if token[1] == "c":
            return ord(token[2]) % 32
        if "\\" in token[1:]:
            return ord(bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be"))
        return int(token[2:].strip("{}"), 16)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"in pattern {self._text[:100]!r}, {reason}")


def _depths(tokens: list[str]) -> list[int]:
    """The depth of parentheses after each token."""
    depth = 0
    return [depth := depth + (token[0] == "(") - (token == ")") for token in tokens]


def _branches(tokens: list[str]) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    for token, depth in zip(tokens, _depths(tokens), strict=True):
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    return branches


def _counts(token: str) -> tuple[int, float]:
    if token[0] != "{":
        return int(token[0] == "+"), 1 if token[0] == "?" else math.inf
    fewest, comma, most = token.strip("{}?").partition(",")
    return int(fewest), int(most or fewest) if most or not comma else math.inf


@cache
def _named_set(name: str) -> ByDialect:
    every_character = np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32", "surrogatepass")
    runs = (re if name in _NAMED_SETS else regex).finditer(rf"\{name}+", every_character)
    found = sum(span(run.start(), run.end() - 1) for run in runs)
    return _NAMED_SETS.get(name, found), found
