"""How a command reaches a running server's OpenAI routes."""

import argparse
import json
import urllib.error
import urllib.request
from http.client import HTTPException, HTTPResponse

from beamwright.commands import access_flags
from beamwright.errors import BeamwrightError
from beamwright.launch import addresses
from beamwright_client.transport import TLS_SCHEME, trusting


class RefusedError(BeamwrightError):
    """The server is there, and would not answer this."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default=f"http://{addresses.LOOPBACK}:{addresses.OPENAI_PORT}/v1",
        help="where the OpenAI routes are (default: %(default)s)",
    )
    access_flags.add_api_key(parser, "the server's key")
    access_flags.add_ca_certs(parser, "--url")
    parser.add_argument("--model", metavar="NAME", help="(default: the first the server lists)")


def call(
    arguments: argparse.Namespace,
    route: str,
    body: bytes | None = None,
    content_type: str = "application/json",
) -> HTTPResponse:
    url = f"{arguments.url.rstrip('/')}/{route}"
    if not url.startswith(("http://", "https://")):
        raise BeamwrightError(f"--url is {arguments.url}, but must start with http:// or https://.")
    request = urllib.request.Request(url, body, {"Content-Type": content_type})
    if arguments.api_key:
        request.add_unredirected_header("Authorization", f"Bearer {arguments.api_key}")
    if arguments.ssl_ca_certs and not url.startswith(TLS_SCHEME):
        raise BeamwrightError(f"--ssl-ca-certs needs a --url that starts with {TLS_SCHEME}.")
    context = trusting(arguments.ssl_ca_certs) if arguments.ssl_ca_certs else None
    try:
        return urllib.request.urlopen(request, context=context)
    except urllib.error.HTTPError as error:
        raise RefusedError(_complaint(error)) from None
    except (OSError, HTTPException, ValueError) as error:
        raise BeamwrightError(f"Cannot reach {url}: {getattr(error, 'reason', error)}") from None


def _complaint(error: urllib.error.HTTPError) -> str:
    try:
        message = json.load(error)["error"]["message"]
        return f"{error.url}: {message}" if message == "Not Found." else message
    except (ValueError, KeyError, TypeError):
        return f"{error.url} answered {error.code} {error.reason}."
