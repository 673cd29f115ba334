"""The life of `beamwright serve`: download, start, watch, restart, drain."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import psutil

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError, EngineStoppedError
from beamwright.launch import readiness
from beamwright.launch.addresses import Addresses
from beamwright.launch.service import Service
from beamwright.launch.tritonserver import TritonServer
from beamwright.launch.variables import without_flags
from beamwright.launch.workspace import Workspace, python_module

CANCEL_SECONDS = 5
"""After the drain: time for cancelled requests to get their last response, and for the exit."""
_POLL_SECONDS = 0.1
_EXPLAINING_SECONDS = 2
"""Time for Triton to log why a model's process ended while it loaded."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Supervisor:
    """Takes over the stop signals. Before the servers are ready, one raises KeyboardInterrupt."""

    def __init__(
        self, workspace: Workspace, addresses: Addresses, *, delay_seconds: int, drain_seconds: int
    ) -> None:
        self._workspace = workspace
        self._addresses = addresses
        self._delay_seconds, self._drain_seconds = delay_seconds, drain_seconds
        self._tritonserver = TritonServer(workspace)
        self._services: list[Service] = []
        """Triton is the first."""
        self._restart_at: dict[Service, float] = {}
        self._is_serving = False
        self._stop_signals: list[int] = []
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
        flags.append(f"--ranks={config.tensor_parallel_size}")
        if config.trust_remote_code:
            flags.append("--trust-remote-code")
        command = python_module("beamwright.launch.download", *flags)
        process = self._workspace.start(command, stdout=subprocess.PIPE)
        refusal, _ = process.communicate()
        if process.returncode:
            raise ConfigError(refusal.strip() or "The download failed.")

    def start_triton(
        self, repository: Path, flags: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        addresses, self._repository = self._addresses, repository
        spawn = partial(
            self._tritonserver.start,
            repository,
            addresses,
            flags=[
                "--log-info=false",
                "--disable-auto-complete-config",
                f"--exit-timeout-secs={self._drain_seconds + CANCEL_SECONDS}",
                *(readiness.watch_repository(repository) if self._delay_seconds else ()),
                *flags,
            ],
            environment=environment,
            output=subprocess.PIPE,
        )
        service = Service(
            "Triton",
            self._workspace,
            spawn,
            ports=[addresses.http_port, addresses.grpc_port, addresses.metrics_port],
            says_ready=partial(addresses.answers, addresses.http_port, "/v2/health/ready"),
            says_live=partial(addresses.answers, addresses.http_port, "/v2/health/live"),
        )
        self._services.append(service)

    def start_openai(
        self,
        port: int,
        flags: Sequence[str],
        environment: Mapping[str, str],
        keys: Mapping[str, str],
    ) -> None:
        environment = {**os.environ, **environment, "no_grpc_proxy": self._addresses.local_host}
        command = python_module(
            "beamwright.cli",
            "openai",
            f"--triton={self._addresses.local_grpc}",
            f"--triton-metrics={self._addresses.local(self._addresses.metrics_port)}",
            f"--host={self._addresses.host}",
            f"--port={port}",
            *flags,
        )
        spawn = partial(
            Workspace.start,
            command=command,
            env={**without_flags(environment), **keys},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        service = Service(
            "The OpenAI server",
            self._workspace,
            spawn,
            ports=[port],
            says_ready=partial(self._addresses.answers, port, "/health"),
            says_live=partial(self._addresses.answers, port, "/live"),
        )
        self._services.append(service)

    def wait_until_ready(self) -> None:
        for awaited in self._services:
            while not awaited.becomes_ready():
                for service in self._services:
                    if death := service.find_fault():
                        _wait_for_exit([service], _EXPLAINING_SECONDS)
                        raise ConfigError(service.log.cause_of_failure() or death)
                time.sleep(_POLL_SECONDS)
        for service in self._services:
            service.log.release()
        self._is_serving = True

    def watch(self, restart: bool = False) -> None:
        """Returns on a stop signal. Raises EngineStoppedError on a death that it does not mend."""
        while not self._stop_signals:
            for service in self._services:
                if restart:
                    self._keep_up(service)
                elif fault := service.find_fault():
                    raise self._abort(fault)
            time.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        """A second signal ends the delay, and cancels the open requests."""
        if self._delay_seconds and self._stop_signals[0] == signal.SIGTERM:
            say(f"Stopping in {self._delay_seconds} s. Readiness fails from now on.")
            self._serve_while_not_ready()
        say(f"Stopping. Open requests have {self._drain_seconds} s; Ctrl-C cancels them now.")
        self._drain()

    def _serve_while_not_ready(self) -> None:
        """A balancer goes on sending requests until it has seen that."""
        triton = self._services[0]

        def is_over() -> bool:
            return len(self._stop_signals) > 1 or triton.find_fault() is not None

        if triton.has_been_ready:
            readiness.withdraw(self._repository)
            _wait_until(lambda: is_over() or not triton.says_ready(), readiness.NOTICING_SECONDS)
            _wait_until(is_over, self._delay_seconds)

    def _drain(self) -> None:
        """Lets open requests finish, and cancels the rest when time is up."""
        triton = self._services[0]

        def is_over() -> bool:
            return len(self._stop_signals) > 1 or all(one.has_ended for one in self._services)

        # While it loads, Triton heeds no signal. With a stub dead, its requests would hang.
        if not triton.has_been_ready or triton.find_fault():
            triton.kill()
        for service in self._services:
            service.process.terminate()
        _wait_until(is_over, self._drain_seconds)
        self._cancel_open_requests()
        _wait_for_exit(self._services, CANCEL_SECONDS)

    def _on_stop_signal(self, number: int, frame: object) -> None:
        self._stop_signals.append(number)
        if len(self._stop_signals) == 1 and not self._is_serving:
            raise KeyboardInterrupt

    def _keep_up(self, service: Service) -> None:
        """Takes one step towards a ready service. It never waits, since the other one may die."""
        if service in self._restart_at:
            if time.monotonic() >= self._restart_at[service]:
                del self._restart_at[service]
                service.start()
                service.log.release()
        elif fault := service.find_fault():
            pause = service.back_off.pause_after_death(service.seconds_ready)
            if pause is None:
                deaths = service.back_off.deaths
                raise self._abort(f"{fault} Giving up after {deaths} deaths in a row.")
            service.kill()
            say(f"{fault} Restarting in {pause} s.")
            self._restart_at[service] = time.monotonic() + pause
        elif service.becomes_ready():
            say(f"{service.name} is ready again.")

    def _cancel_open_requests(self) -> None:
        """A second SIGTERM makes an engine's process cancel them. Other stubs ignore both."""
        for _ in range(2):
            for stub in self._services[0].stubs:
                with contextlib.suppress(psutil.NoSuchProcess):
                    stub.terminate()
            # Two that arrive together count as one.
            time.sleep(_POLL_SECONDS)

    def _abort(self, cause: str) -> EngineStoppedError:
        """With a stub dead, Triton stays "ready" and its requests hang. Ending it fails them."""
        triton, *others = self._services
        triton.kill()
        for service in others:
            service.process.terminate()
        _wait_for_exit(others, CANCEL_SECONDS)
        return EngineStoppedError(cause)


def say(text: str) -> None:
    # A closed terminal is one reason for stopping, and must not cut the drain short.
    with contextlib.suppress(OSError):
        print(text, flush=True)


def _wait_for_exit(services: Sequence[Service], seconds: float) -> None:
    _wait_until(lambda: all(service.has_ended for service in services), seconds)


def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not condition():
        time.sleep(_POLL_SECONDS)
