"""One of the servers that the launcher runs: how it starts, and how its faults show."""

import contextlib
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from beamwright.launch.server_log import ServerLog
from beamwright.launch.tritonserver import STUB_NAME
from beamwright.launch.workspace import Workspace, is_alive

PAUSES_SECONDS = (0, 1, 2, 4)
"""The pause before each consecutive restart. One more death counts as a crash loop."""
STEADY_SECONDS = 10
"""A service that has been ready for this long has ended its row of deaths."""
_PROBE_SECONDS = 20
"""The interval between liveness probes, and each one's timeout.

It is long, so that a busy server does not count as dead.
"""
_MOST_MISSED_PROBES = 3
_NOTING_SECONDS = 0.5
"""Finding a process's children reads all of /proc."""
_KERNEL_NAME_LENGTH = 15


class BackOff:
    def __init__(self) -> None:
        self.deaths = 0

    def pause_after_death(self, seconds_ready: float) -> int | None:
        """Seconds to wait before the restart, or None in a crash loop."""
        self.deaths = 1 if seconds_ready >= STEADY_SECONDS else self.deaths + 1
        return PAUSES_SECONDS[self.deaths - 1] if self.deaths <= len(PAUSES_SECONDS) else None


class Service:
    """Starts at once. Each run has a workspace of its own, so that it leaves the next nothing."""

    def __init__(
        self,
        name: str,
        workspace: Workspace,
        spawn: Callable[[Workspace], subprocess.Popen[str]],
        *,
        ports: Sequence[int],
        says_ready: Callable[[], bool],
        says_live: Callable[[float], bool],
    ) -> None:
        self.name = name
        self.back_off = BackOff()
        self._outer, self._spawn, self._ports = workspace, spawn, ports
        self.says_ready, self._says_live = says_ready, says_live
        self.start()

    def start(self) -> None:
        self._workspace = Workspace(inside=self._outer)
        self.process = self._spawn(self._workspace)
        self.log = ServerLog(self.process.stdout or ())
        self.stubs: dict[psutil.Process, str] = {}
        """Each model instance's process, with the model's name."""
        self._noted_at = 0.0
        self._ready_at: float | None = None
        self._killed, self._silent = threading.Event(), threading.Event()

    def kill(self) -> None:
        """Returns when its processes and shared memory are gone."""
        self._killed.set()
        self._workspace.close()
        self.log.wait_for_end()

    @property
    def has_ended(self) -> bool:
        return self.process.poll() is not None

    @property
    def has_been_ready(self) -> bool:
        return self._ready_at is not None

    @property
    def seconds_ready(self) -> float:
        return 0 if self._ready_at is None else time.monotonic() - self._ready_at

    def becomes_ready(self) -> bool:
        """True once in a run."""
        if self.has_been_ready or not (self.says_ready() and self._holds_its_ports()):
            return False
        self._note_stubs()
        self._ready_at = time.monotonic()
        threading.Thread(target=self._probe, args=(self._killed, self._silent), daemon=True).start()
        return True

    def find_fault(self) -> str | None:
        if self.has_ended:
            code = self.process.returncode
            how = f"exit status {code}" if code >= 0 else signal.Signals(-code).name
            return f"{self.name} ended with {how}."
        if not self.has_been_ready and time.monotonic() > self._noted_at + _NOTING_SECONDS:
            self._note_stubs()
        for stub, model in self.stubs.items():
            if not is_alive(stub):
                return f"The process of model {model} died, so the server was stopped."
        if self._silent.is_set():
            return f"{self.name} has not answered for {_MOST_MISSED_PROBES * _PROBE_SECONDS} s."
        return None

    def _probe(self, killed: threading.Event, silent: threading.Event) -> None:
        """Counts probes, not time, since the launcher may have been frozen with the rest."""
        missed = 0
        while missed < _MOST_MISSED_PROBES:
            due = time.monotonic() + _PROBE_SECONDS
            # Triton answers for a stopped stub, whose own watchdog is stopped too.
            is_live = not any(map(_is_stopped, list(self.stubs))) and self._says_live(
                _PROBE_SECONDS
            )
            missed = 0 if is_live else missed + 1
            if killed.wait(due - time.monotonic()):
                return
        silent.set()

    def _holds_its_ports(self) -> bool:
        """Another server may have taken one, and be answering, since they were found free."""
        try:
            sockets = psutil.Process(self.process.pid).net_connections("tcp")
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            # A program with raised privileges hides its sockets.
            return not self.has_ended
        held = {one.laddr.port for one in sockets if one.laddr and one.status == psutil.CONN_LISTEN}
        return held.issuperset(self._ports)

    def _note_stubs(self) -> None:
        self._noted_at = time.monotonic()
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child not in self.stubs and (model := _model_of(child)):
                    self.stubs[child] = model


def _is_stopped(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def _model_of(process: psutil.Process) -> str | None:
    """A stub's model is named in the path of its code, which a dead one no longer shows."""
    if not process.name().startswith(STUB_NAME[:_KERNEL_NAME_LENGTH]):
        return None
    if not is_alive(process):
        return "(unknown)"
    command = process.cmdline()
    return Path(command[1]).parents[1].name if command else None
