"""The examples in the README and in docs/."""

import json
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


def curl_request(page, model):
    """The route after /v2/, and the body, of the page's example for a Triton model."""
    pattern = rf"/v2/(models/{model}/\w+).*-d '(.*)'"
    route, body = next(
        filter(None, (re.search(pattern, b, re.S) for b in blocks(page, "bash")))
    ).groups()
    return route, json.loads(body)
