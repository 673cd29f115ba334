"""Notices what the engine's thread cannot: that its step hangs, or that a rank is lost."""

import threading
from collections.abc import Callable

from beamwright.engine.loop import EngineLoop

_POLL_SECONDS = 0.25


class Watchdog(threading.Thread):
    def __init__(self, loop: EngineLoop, seconds: int, give_up: Callable[[str], None]) -> None:
        super().__init__(name="beamwright-watchdog", daemon=True)
        self._loop, self._seconds, self._give_up = loop, seconds, give_up
        self._is_ending = threading.Event()
        self.start()

    def end(self) -> None:
        self._is_ending.set()
        self.join()

    def run(self) -> None:
        if fault := self._wait_for_fault():
            self._give_up(fault)

    def _wait_for_fault(self) -> str | None:
        """It counts its own polls, so time that the whole process spent suspended is left out."""
        watched, waited = None, 0.0
        while not self._is_ending.wait(_POLL_SECONDS):
            if fault := self._loop.batch.worker.fault:
                return fault
            step = self._loop.running_step
            waited = waited + _POLL_SECONDS if step is not None and step == watched else 0
            watched = step
            if 0 < self._seconds <= waited:
                return f"A step has hung for {self._seconds} s, its step_timeout_seconds"
        return None
