"""xgrammar cannot be interrupted, so its masks are made on a thread that can be left behind."""

import contextlib
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

_POLL_SECONDS = 0.01
_LOWEST_PRIORITY = 19


class Task(NamedTuple):
    run: Callable[[], None]
    owner: Hashable
    seconds: float
    """The processor time allowed for all the owner's tasks together."""


class _Round:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.lock = threading.Lock()
        self.running = threading.Lock()
        self.running.acquire()
        self.is_abandoned = False
        self.finished = 0
        self.deadline = math.inf
        self.error: Exception | None = None

    def work(self) -> None:
        spent: defaultdict[Hashable, float] = defaultdict(float)
        now = time.thread_time()
        for run, owner, seconds in self.tasks:
            start, self.deadline = now, now + seconds - spent[owner]
            run()
            now = time.thread_time()
            spent[owner] += now - start
            with self.lock:
                if self.is_abandoned or now > self.deadline:
                    return
                self.finished, self.deadline = self.finished + 1, math.inf


class Watchdog:
    """Runs tasks under time limits, for one caller at a time. Its thread starts on first use."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._rounds: SimpleQueue[_Round | None] = SimpleQueue()

    def run(self, tasks: Sequence[Task]) -> int:
        """How many ran in time. The one after those was too slow, and may still be running."""
        if self._thread is None:
            self._thread = threading.Thread(None, _serve, "masks", (self._rounds,), daemon=True)
            self._thread.start()
        thread, this = self._thread, _Round(tasks)
        self._rounds.put(this)
        while not this.running.acquire(timeout=_POLL_SECONDS):
            with this.lock:
                clock = time.pthread_getcpuclockid(thread.ident or 0)
                this.is_abandoned = time.clock_gettime(clock) > this.deadline
            if this.is_abandoned:
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, thread.native_id or 0, _LOWEST_PRIORITY)
                self.close()
                break
        if this.error:
            raise this.error
        return this.finished

    def close(self) -> None:
        self._rounds.put(None)
        self._thread, self._rounds = None, SimpleQueue()


def _serve(rounds: "SimpleQueue[_Round | None]") -> None:
    while this := rounds.get():
        try:
            this.work()
        except Exception as error:
            this.error = error
        this.tasks = ()  # They hold their requests' matchers.
        this.running.release()
