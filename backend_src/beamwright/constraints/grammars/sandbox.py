"""Trying a guide in another process, where a hang, a crash or a flood of memory harms nothing."""

import os
import pickle
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe

from beamwright.constraints.grammars.grammar import Grammar
from beamwright.errors import BeamwrightError, GenerationError
from beamwright.processes import start_module

NICENESS = 10
"""Compiling gets about a tenth of a core that the engine also wants."""
_POLL_SECONDS = 0.05
_LONGEST_WAIT_SECONDS = 300
"""A trial stops itself by processor time. This is for one that gets none."""


class Sandbox:
    """Thread-safe. The helper process starts with the first guide, and forks once for each."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._lock = threading.Lock()
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def convert(
        self, source: tuple[str, str, bool], seconds: float, is_wanted: Callable[[], bool]
    ) -> Grammar | None:
        """The guide, whose EBNF has compiled. None if the trial died or is no longer wanted."""
        if not is_wanted():
            return None
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        with self._start_trial() as trial:  # Closing the connection ends the trial.
            try:
                trial.send((source, seconds))
                while not trial.poll(_POLL_SECONDS):
                    if not is_wanted() or time.monotonic() > deadline:
                        return None
                # Each read lets go of the GIL, which one `loads` of a large automaton would keep.
                with open(trial.fileno(), "rb", closefd=False) as stream:
                    outcome = pickle.load(stream)
            except (EOFError, OSError, pickle.UnpicklingError):
                return None
        if isinstance(outcome, BeamwrightError):
            raise outcome
        return outcome

    def close(self) -> None:
        with self._lock:
            self._stop_helper()

    def _start_trial(self) -> Connection:
        with self._lock:
            if self._helper is None or self._helper[0].poll() is not None:
                self._stop_helper()
                self._helper = _start_helper(self._pieces)
            ours, theirs = Pipe()
            with theirs:
                socket.send_fds(self._helper[1], [b"\0"], [theirs.fileno()])
        return ours

    def _stop_helper(self) -> None:
        if self._helper is not None:
            process, control = self._helper
            self._helper = None
            control.close()
            process.kill()
            process.wait()


def _start_helper(pieces: list[bytes]) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    environment = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    ours, theirs = Pipe()
    with ours:
        with theirs:
            process = start_module(
                "beamwright.constraints.grammars.helper",
                stdin=theirs.fileno(),
                environment=environment,
            )
        try:
            ours.send(pieces)
            ours.recv()
        except (EOFError, OSError):
            raise GenerationError(
                f"The guide compiler did not start (exit code {process.wait()}); see the log."
            ) from None
        return process, socket.socket(fileno=os.dup(ours.fileno()))
