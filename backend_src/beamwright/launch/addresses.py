"""Where the servers listen."""

import contextlib
import http.client
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from beamwright.errors import ConfigError

LOOPBACK = "127.0.0.1"
HTTP_PORT, GRPC_PORT, METRICS_PORT, OPENAI_PORT = 8000, 8001, 8002, 9000
_EVERY_INTERFACE = "0.0.0.0"
_PROBE_SECONDS = 2


@dataclass(frozen=True, kw_only=True)
class Addresses:
    host: str
    """An IPv4 address: Triton's HTTP server binds to nothing else."""
    http_port: int
    grpc_port: int
    metrics_port: int
    openai_port: int | None = None

    @property
    def local_host(self) -> str:
        """How this machine reaches the servers."""
        return LOOPBACK if self.host == _EVERY_INTERFACE else self.host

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
        with contextlib.closing(connection):
            try:
                connection.request("GET", route)
                return connection.getresponse().status == http.HTTPStatus.OK
            except (OSError, http.client.HTTPException):
                return False


def resolve_host(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise ConfigError(f"--host {host} is not an IPv4 address or a name for one.") from None


def require_free(host: str, ports_by_flag: Mapping[str, int]) -> None:
    """Triton binds its ports last, so without this a taken one would show only after loading."""
    flags_by_port: dict[int, str] = {}
    for flag, port in ports_by_flag.items():
        if flags_by_port.setdefault(port, flag) != flag:
            raise ConfigError(f"{flags_by_port[port]} and {flag} are both {port}.")
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((host, port))
            except OSError as error:
                raise ConfigError(
                    f"Cannot listen on {host}:{port} ({flag}): {error.strerror}."
                ) from None
