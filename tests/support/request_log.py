"""Reads the request log, in either form."""

import json
import re
from contextlib import suppress

from tests.support.server import wait_until

_PAIR = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|\S+)')


def parse(text):
    lines = []
    for line in text.splitlines():
        if line.startswith('{"time"'):
            lines.append(json.loads(line))
        elif line.startswith("time="):
            lines.append({key: _value(word) for key, word in _PAIR.findall(line)})
    return lines


def logged(server, request_id):
    """The only line with this id. It is written a moment after the answer."""

    def found():
        return [line for line in parse(server.log()) if line.get("id") == request_id]

    wait_until(found)
    (line,) = found()
    return line


def summary(line):
    keys = "entry", "status", "finish_reason", "prompt_tokens", "output_tokens"
    return tuple(line.get(key) for key in keys)


def _value(word):
    with suppress(ValueError):
        return json.loads(word)
    return word
