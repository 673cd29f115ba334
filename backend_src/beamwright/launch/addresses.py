"""Where the servers listen."""

import contextlib
import http.client
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass

from beamwright.errors import ConfigError

LOOPBACK = "127.0.0.1"
HTTP_PORT, GRPC_PORT, METRICS_PORT, OPENAI_PORT = 8000, 8001, 8002, 9000
_LOOPBACKS_BY_WILDCARD = {"0.0.0.0": LOOPBACK, "::": "::1"}
_PROBE_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class Addresses:
    host: str
    """An IP address, and no name."""
    http_port: int
    grpc_port: int
    metrics_port: int
    openai_port: int | None = None
    has_tls: bool = False
    """Whether the gRPC and OpenAI ports use TLS. Triton has none for its other two."""

    @property
    def local_host(self) -> str:
        """How this machine reaches the servers."""
        return _LOOPBACKS_BY_WILDCARD.get(self.host, self.host)

    def local(self, port: int) -> str:
        return f"{bracketed(self.local_host)}:{port}"

    @property
    def local_grpc(self) -> str:
        return ("https://" if self.has_tls else "") + self.local(self.grpc_port)

    @property
    def local_openai(self) -> str:
        return f"{'https' if self.has_tls else 'http'}://{self.local(self.openai_port or 0)}/v1"

    def require_free(self) -> None:
        ports = {
            "--http-port": self.http_port,
            "--grpc-port": self.grpc_port,
            "--metrics-port": self.metrics_port,
        }
        if self.openai_port is not None:
            ports["--openai-port"] = self.openai_port
        require_free(self.host, ports)

    def answers(self, port: int, route: str, seconds: float = _PROBE_SECONDS) -> bool:
        connection = http.client.HTTPConnection(self.local_host, port, timeout=seconds)
        if self.has_tls and port == self.openai_port:
            # Nothing secret is sent, and the launcher knows which process holds the port.
            trustful = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            trustful.check_hostname, trustful.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(
                self.local_host, port, timeout=seconds, context=trustful
            )
        with contextlib.closing(connection):
            try:
                connection.request("GET", route)
                return connection.getresponse().status == http.HTTPStatus.OK
            except (OSError, http.client.HTTPException):
                return False


def bracketed(host: str) -> str:
    """The host as a URL writes it, with an IPv6 address in brackets."""
    return f"[{host}]" if ":" in host else host


def resolve_host(host: str) -> str:
    """A name that has both kinds of address gives its IPv4 one."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(f"--host {host} is not an IP address or a name for one.") from None
    *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    return str(address[0])


def require_free(host: str, ports_by_flag: Mapping[str, int]) -> None:
    """Triton binds its ports last, so without this a taken one would show only after loading."""
    flags_by_port: dict[int, str] = {}
    for flag, port in ports_by_flag.items():
        if flags_by_port.setdefault(port, flag) != flag:
            raise ConfigError(f"{flags_by_port[port]} and {flag} are both {port}.")
    for flag, port in ports_by_flag.items():
        try:
            with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {bracketed(host)}:{port} ({flag}): {error.strerror}."
            ) from None
