"""The examples in the README and in docs/."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(
    r"^(?:<!-- tested in (\S+) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL
)


class Example(NamedTuple):
    tested_in: str
    """Empty for one that runs against the default server."""
    language: str
    code: str


def examples(page):
    return [Example(*match) for match in _BLOCK.findall((ROOT / page).read_text())]


def blocks(page, language):
    return [example.code for example in examples(page) if example.language == language]
