"""The life of `beamwright serve`: download, start, watch, drain."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError, EngineStoppedError
from beamwright.launch.addresses import Addresses
from beamwright.launch.server_log import ServerLog
from beamwright.launch.tritonserver import STUB_NAME, TritonServer
from beamwright.launch.workspace import Workspace, python_module

CANCEL_SECONDS = 5
"""After the drain: time for cancelled requests to get their last response, and for the exit."""
_POLL_SECONDS = 0.1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class _Service:
    name: str
    process: subprocess.Popen[str]
    log: ServerLog
    ports: Sequence[int]
    """The first has the health route."""
    health_route: str

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    def is_ready(self, addresses: Addresses) -> bool:
        return addresses.answers(self.ports[0], self.health_route) and self._holds_its_ports()

    def _holds_its_ports(self) -> bool:
        """Another server may have taken one, and be answering, since they were found free."""
        try:
            sockets = psutil.Process(self.process.pid).net_connections("tcp")
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            # A program with raised privileges hides its sockets.
            return not self.has_ended
        held = {one.laddr.port for one in sockets if one.laddr and one.status == psutil.CONN_LISTEN}
        return held.issuperset(self.ports)

    def describe_end(self) -> str:
        code = self.process.wait()
        how = f"exit status {code}" if code >= 0 else signal.Signals(-code).name
        return f"{self.name} ended with {how}."


class Supervisor:
    """Takes over the stop signals. Before the servers are ready, one raises KeyboardInterrupt."""

    def __init__(self, workspace: Workspace, addresses: Addresses, drain_seconds: int) -> None:
        self._workspace = workspace
        self._addresses = addresses
        self._drain_seconds = drain_seconds
        self._tritonserver = TritonServer(workspace)
        self._services: list[_Service] = []
        self._stubs: dict[psutil.Process, str] = {}
        self._is_serving = False
        self._stop_requests = 0
        for number in _STOP_SIGNALS:
            # Under nohup, a closed terminal must not stop the server.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_stop_signal)

    def download(self, config: EngineConfig) -> None:
        sources = [("model", config.model), ("draft-model", config.draft_model)]
        sources += [("adapter", path) for path in config.loras.values()]
        flags = [f"--{kind}={name}" for kind, name in sources if name and not os.path.isdir(name)]
        if not flags:
            return
        if config.revision:
            flags.append(f"--revision={config.revision}")
        if config.trust_remote_code:
            flags.append("--trust-remote-code")
        command = python_module("beamwright.launch.download", *flags)
        process = self._workspace.start(command, stdout=subprocess.PIPE)
        refusal, _ = process.communicate()
        if process.returncode:
            raise ConfigError(refusal.strip() or "The download failed.")

    def start_triton(self, repository: Path, environment: Mapping[str, str]) -> None:
        process = self._tritonserver.start(
            repository,
            self._addresses,
            flags=[
                "--log-info=false",
                "--disable-auto-complete-config",
                f"--exit-timeout-secs={self._drain_seconds + CANCEL_SECONDS}",
            ],
            environment=environment,
            output=subprocess.PIPE,
        )
        ports = self._addresses.http_port, self._addresses.grpc_port, self._addresses.metrics_port
        self._add("Triton", process, ports, "/v2/health/ready")

    def start_openai(self, port: int, flags: Sequence[str], environment: Mapping[str, str]) -> None:
        host = self._addresses.local_host
        command = python_module(
            "beamwright.cli",
            "openai",
            f"--triton={host}:{self._addresses.grpc_port}",
            f"--triton-metrics={host}:{self._addresses.metrics_port}",
            f"--host={self._addresses.host}",
            f"--port={port}",
            *flags,
        )
        process = self._workspace.start(
            command,
            env={**os.environ, **environment, "no_grpc_proxy": host},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._add("The OpenAI server", process, [port], "/health")

    def wait_until_ready(self) -> None:
        for service in self._services:
            while not service.is_ready(self._addresses):
                if ended := self._ended_service():
                    raise ConfigError(ended.log.cause_of_failure() or ended.describe_end())
                time.sleep(_POLL_SECONDS)
        for service in self._services:
            service.log.release()
        self._stubs = _find_stubs(self._services[0].process.pid)
        self._is_serving = True

    def watch(self) -> None:
        """Returns on a stop signal. Raises EngineStoppedError if a process dies before one."""
        while not self._stop_requests:
            if fault := self._find_fault():
                self._abort()
                raise EngineStoppedError(fault)
            time.sleep(_POLL_SECONDS)

    def drain(self) -> None:
        """Lets open requests finish, and cancels the rest on a second signal or when time is up."""
        for service in self._services:
            service.process.terminate()
        self._wait_for_exit(self._drain_seconds, unless=lambda: self._stop_requests > 1)
        self._cancel_open_requests()
        self._wait_for_exit(CANCEL_SECONDS)

    def _add(
        self, name: str, process: subprocess.Popen[str], ports: Sequence[int], route: str
    ) -> None:
        log = ServerLog(process.stdout or ())
        self._services.append(_Service(name, process, log, ports, route))

    def _on_stop_signal(self, number: int, frame: object) -> None:
        self._stop_requests += 1
        if self._stop_requests == 1 and not self._is_serving:
            raise KeyboardInterrupt

    def _ended_service(self) -> _Service | None:
        return next((service for service in self._services if service.has_ended), None)

    def _find_fault(self) -> str | None:
        if ended := self._ended_service():
            return ended.describe_end()
        for stub, model in self._stubs.items():
            if not is_alive(stub):
                return f"The process of model {model} died, so the server was stopped."
        return None

    def _cancel_open_requests(self) -> None:
        """A second SIGTERM makes an engine's process cancel them. Other stubs ignore both."""
        for _ in range(2):
            for stub in self._stubs:
                with contextlib.suppress(psutil.NoSuchProcess):
                    stub.terminate()
            # Two that arrive together count as one.
            time.sleep(_POLL_SECONDS)

    def _abort(self) -> None:
        """With a stub dead, Triton stays "ready" and its requests hang. Ending it fails them."""
        triton, *others = self._services
        triton.process.kill()
        for service in others:
            service.process.terminate()
        self._wait_for_exit(CANCEL_SECONDS)
        triton.log.wait_for_end()

    def _wait_for_exit(self, seconds: float, unless: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not unless():
            if all(service.has_ended for service in self._services):
                return
            time.sleep(_POLL_SECONDS)


def _find_stubs(server_pid: int) -> dict[psutil.Process, str]:
    """Each model instance's process, with the model's name, which is in the path of its code."""
    commands = {child: child.cmdline() for child in psutil.Process(server_pid).children()}
    return {
        child: Path(command[1]).parents[1].name
        for child, command in commands.items()
        if command and command[0].endswith(STUB_NAME)
    }


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
