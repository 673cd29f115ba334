"""The certificate and private key that the servers show."""

import contextlib
import ipaddress
import os
import ssl
from dataclasses import dataclass
from typing import Any, Self

from beamwright.errors import ConfigError

_MOST_CHARACTERS = 2**20


@dataclass(frozen=True)
class Certificate:
    """Copies, so that a restarted server has the same ones as its neighbour that trusts them."""

    chain_path: str
    key_path: str
    name: str
    """A host name that the certificate is valid for.

    The routes reach Triton by an address, which the certificate may not list.
    """

    @classmethod
    def read(cls, certfile: str, keyfile: str | None) -> Self:
        chain = _copy_into_memory("--ssl-certfile", certfile)
        key = _copy_into_memory("--ssl-keyfile", keyfile) if keyfile else chain
        try:
            name = _first_name(_shake_hands(chain, key))
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(f"--ssl-certfile {certfile}: {error.verify_message}.") from None
        except ssl.SSLError as error:
            rule = (
                "--ssl-certfile and --ssl-keyfile must hold a certificate and its own key"
                if keyfile
                else "Without --ssl-keyfile, --ssl-certfile must hold a certificate and its own key"
            )
            detail = f" OpenSSL says: {error.reason}." if error.reason else ""
            raise ConfigError(f"{rule}, as PEM with no password.{detail}") from None
        if name is None:
            raise ConfigError(f"--ssl-certfile {certfile} names no host.")
        return cls(chain, key, name)


def _copy_into_memory(flag: str, path: str) -> str:
    """The copy is on no disk, and lasts as long as this process."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise ConfigError(f"{flag} {path} cannot be read: {error.strerror}.") from None
    descriptor = os.memfd_create(flag.lstrip("-"))
    os.write(descriptor, text.encode())
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def _shake_hands(chain: str, key: str) -> dict[str, Any]:
    """Fails as a client that trusts the certificate would. Returns the certificate's fields."""
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(chain, key, password="")
    calling = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    calling.load_verify_locations(chain)
    calling.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    calling.check_hostname = False
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client, server = calling.wrap_bio(down, up), serving.wrap_bio(up, down, server_side=True)
    for side in (client, server, client, server, client):
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return client.getpeercert() or {}


def _first_name(fields: dict[str, Any]) -> str | None:
    names = dict(fields.get("subjectAltName") or (one[0] for one in fields["subject"]))
    if "IP Address" in names and "DNS" not in names:
        return str(ipaddress.ip_address(names["IP Address"].strip()))
    return names.get("DNS") or names.get("commonName")
