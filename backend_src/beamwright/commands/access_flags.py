"""Flags of keys, TLS and origins, for the commands that serve and for those that call."""

import argparse
import ipaddress
import json
import re
import sys
from collections.abc import Mapping

from beamwright.commands.flags import not_blank
from beamwright.errors import ConfigError
from beamwright.launch.addresses import GRPC_PORT, LOOPBACK
from beamwright.launch.certificate import Certificate
from beamwright_client.transport import KEY_FORM, is_valid_key

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", re.ASCII)


def add_api_key(group: argparse._ActionsContainer, purpose: str) -> None:
    group.add_argument("--api-key", type=not_blank, metavar="KEY", help=purpose)


def add_triton_api_key(group: argparse._ActionsContainer, purpose: str) -> None:
    group.add_argument("--triton-api-key", type=_triton_key, metavar="KEY", help=purpose)


def add_ca_certs(group: argparse._ActionsContainer, address_flag: str) -> None:
    group.add_argument(
        "--ssl-ca-certs",
        type=not_blank,
        metavar="FILE",
        help=f"the certificates to trust when {address_flag} is https:// (default: public ones)",
    )


def add_triton_connection(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--triton",
        default=f"{LOOPBACK}:{GRPC_PORT}",
        metavar="HOST:PORT",
        help="Triton's gRPC address, after https:// for TLS (default: %(default)s)",
    )
    add_triton_api_key(group, "the key that Triton asks for")
    add_ca_certs(group, "--triton")
    group.add_argument(
        "--triton-server-name",
        type=not_blank,
        metavar="NAME",
        help="the name in Triton's certificate (default: the host in --triton)",
    )


def add_server_flags(group: argparse._ActionsContainer, ports: str) -> None:
    add_api_key(group, "the key that the OpenAI routes ask for; it does not guard Triton's ports")
    group.add_argument(
        "--ssl-certfile",
        type=not_blank,
        metavar="FILE",
        help=f"a PEM certificate and its chain, for TLS on {ports}",
    )
    group.add_argument(
        "--ssl-keyfile", type=not_blank, metavar="FILE", help="its key (default: in the same file)"
    )
    group.add_argument(
        "--allowed-origins",
        type=_origins,
        action="extend",
        default=[],
        metavar="ORIGIN",
        help="a site whose pages may call the OpenAI routes, or * for all; may be repeated",
    )


def certificate_from(arguments: argparse.Namespace) -> Certificate | None:
    if arguments.ssl_certfile:
        return Certificate.read(arguments.ssl_certfile, arguments.ssl_keyfile)
    if arguments.ssl_keyfile:
        raise ConfigError("--ssl-keyfile needs --ssl-certfile.")
    return None


def warn_of_open_ports(host: str, keys: Mapping[tuple[str, str], str | None]) -> None:
    """`keys` has the value of each key, by its flag and what it guards."""
    for (flag, guarded), key in keys.items():
        if key is None and not ipaddress.ip_address(host).is_loopback:
            warning = f"--host {host} opens {guarded} to the network with no key. Give {flag}."
            print(f"Warning: {warning}", file=sys.stderr)


def _triton_key(text: str) -> str:
    if not is_valid_key(text):
        raise argparse.ArgumentTypeError(f"must be {KEY_FORM}")
    return text


def _origins(text: str) -> list[str]:
    """One, several with commas between them, or a JSON list as vLLM takes."""
    try:
        origins = map(str, json.loads(text)) if text.startswith("[") else text.split(",")
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"{text!r} is no JSON list") from None
    return [_origin(one.strip().lower()) for one in origins]


def _origin(text: str) -> str:
    """Normalizes an origin to the form that a browser sends."""
    origin = re.sub(r"^(https://.*):443$|^(http://.*):80$", r"\1\2", text.removesuffix("/"))
    if not _ORIGIN.fullmatch(origin):
        raise argparse.ArgumentTypeError(f"{text!r} must be * or SCHEME://HOST[:PORT]")
    return origin
