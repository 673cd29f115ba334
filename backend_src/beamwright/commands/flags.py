"""Flags of addresses, times and the OpenAI routes, which several commands share."""

import argparse
from collections.abc import Callable

from beamwright.launch.addresses import LOOPBACK
from beamwright.triton_backend import request_log

_LONGEST_WAIT_SECONDS = 24 * 3600


def integer_from(least: int, most: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return int(text)

    return integer


def add_host(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--host", default=LOOPBACK, help="0.0.0.0 or :: for every interface (default: %(default)s)"
    )


def add_port(group: argparse._ActionsContainer, flag: str, default: int) -> None:
    group.add_argument(
        flag,
        type=integer_from(1, 65535),
        default=default,
        metavar="N",
        help=f"(default: {default})",
    )


def add_seconds(group: argparse._ActionsContainer, flag: str, default: int, purpose: str) -> None:
    group.add_argument(
        flag,
        type=integer_from(0, _LONGEST_WAIT_SECONDS),
        default=default,
        metavar="N",
        help=f"{purpose} (default: {default})",
    )


def add_shutdown_delay(group: argparse._ActionsContainer) -> None:
    purpose = "after SIGTERM, fail readiness and serve this long before stopping"
    add_seconds(group, "--shutdown-delay-seconds", 0, purpose)


def add_openai_flags(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--reasoning-end",
        type=_not_empty,
        metavar="TEXT",
        help="text that ends the model's reasoning in a chat, such as </think>; "
        "auto finds it in the chat template",
    )
    group.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja template to use in place of the model's"
    )
    group.add_argument(
        "--served-model-name",
        type=not_blank,
        metavar="NAME",
        help="the model's id on the OpenAI routes (default: its own name)",
    )


def add_request_log(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--request-log",
        choices=request_log.FORMS,
        default="text",
        help="the form of the line that each request leaves (default: %(default)s)",
    )


def _not_empty(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def not_blank(text: str) -> str:
    _not_empty(text.strip())
    return text
