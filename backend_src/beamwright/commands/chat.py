"""Chat in the terminal with a running server, through its OpenAI routes."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPResponse
from typing import Any

from beamwright.commands import routes
from beamwright.commands.standard_input import piped_as_utf8
from beamwright.errors import BeamwrightError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    routes.add_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--temperature", type=float, default=0.7, metavar="N", help="(default: %(default)s)"
    )
    parser.add_argument(
        "--max-tokens", type=int, default=512, metavar="N", help="in a reply (default: %(default)s)"
    )


def run(arguments: argparse.Namespace) -> None:
    with routes.call(arguments, "models") as response:
        model = arguments.model or json.load(response)["data"][0]["id"]
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    messages = opening
    for line in _user_lines(model):
        if line == "/clear":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            messages = [*asked, {"role": "assistant", "content": _reply(arguments, model, asked)}]
        except routes.RefusedError as error:
            if not sys.stdin.isatty():
                raise
            print(error, file=sys.stderr)


def _user_lines(model: str) -> Iterator[str]:
    prompt = ""
    if sys.stdin.isatty():
        import readline  # noqa: F401  Gives `input` its line editing and history.

        print(f"Chatting with {model}. Ctrl-C stops a reply, /clear starts anew, Ctrl-D leaves.")
        prompt = "> "
    with piped_as_utf8(), suppress(EOFError):
        while True:
            if line := input(prompt).strip():
                yield line
    print(end="\n" if prompt else "")


def _reply(arguments: argparse.Namespace, model: str, messages: list[dict[str, str]]) -> str:
    body = {
        "model": model,
        "messages": messages,
        "temperature": arguments.temperature,
        "max_tokens": arguments.max_tokens,
        "stream": True,
    }
    pieces = []
    try:
        with routes.call(arguments, "chat/completions", json.dumps(body).encode()) as response:
            for delta in _deltas(response):
                print(delta.get("reasoning_content") or "", end="", file=sys.stderr, flush=True)
                pieces.append(delta.get("content") or "")
                print(pieces[-1], end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    print()
    return "".join(pieces)


def _deltas(response: HTTPResponse) -> Iterator[dict[str, Any]]:
    for line in response:
        if line.startswith(b"data: [DONE]"):
            return
        if line.startswith(b"data:"):
            event = json.loads(line.removeprefix(b"data:"))
            if "error" in event:
                raise routes.RefusedError(event["error"]["message"])
            yield from (choice["delta"] for choice in event["choices"])
    raise BeamwrightError("The server hung up in the middle of a reply.")
