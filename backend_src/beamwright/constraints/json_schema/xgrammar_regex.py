"""Regular expressions, respelt where xgrammar reads them otherwise than Python and JavaScript."""

import re

_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\$\|\^|\.", re.DOTALL)
_REPLACEMENTS = {
    ".": r"[^\n\r]",
    "$|^": "|",  # A guide always matches the whole text, and xgrammar warns of inner anchors.
}
_CARET_FIRST = re.compile(r"\[(?:\\\^|\\x5[eE]|\\u005[eE]|\^(?<!\[\^))+(.*)\]", re.DOTALL)
_ESCAPE_OR_UNUSUAL = re.compile(r"\\.|[^ -~]", re.DOTALL)
_SYNTAX = frozenset(r"\^$.|?*+()[]{}-")


def portable_regex(pattern: str) -> str:
    return _ESCAPE_OR_UNUSUAL.sub(_plain_character, _PART.sub(_respelt_part, pattern))


def _respelt_part(part: re.Match[str]) -> str:
    """xgrammar prints a class that starts with a caret as a negated one."""
    if caret := _CARET_FIRST.fullmatch(part[0]):
        rest = caret[1]
        if rest.startswith("-") and rest != "-":
            rest = "" if rest == r"-\^" else f"_{rest}"
        return rf"(\^|[{rest}])" if rest else r"\^"
    return _REPLACEMENTS.get(part[0], part[0])


def _plain_character(match: re.Match[str]) -> str:
    """xgrammar warns of needless escapes, and keeps only ASCII patterns within a JSON string."""
    character = match[0][-1]
    if character in _SYNTAX or (character.isascii() and character.isalnum()):
        return match[0]
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\u{{{code:x}}}"
