"""What the engine's thread does: take what was sent to it, start what may start, and step."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from beamwright.engine.active_request import ActiveRequest
from beamwright.engine.batch import Batch
from beamwright.engine_config import EngineConfig
from beamwright.errors import BeamwrightError, EngineStoppedError, RequestTimeoutError


class Control(NamedTuple):
    """Runs alone, once earlier requests have drained. Later ones wait behind it."""

    action: Callable[[Batch], Any]
    result: Future


Message = ActiveRequest | Control | Callable[["EngineLoop"], object]
"""A callable acts before the next step, without waiting in line."""


class EngineLoop:
    def __init__(self, config: EngineConfig, inbox: SimpleQueue[Message]) -> None:
        self.open: dict[ActiveRequest, None] = {}
        self.batch = Batch(config, self._forget)
        self._inbox = inbox
        self._line: deque[ActiveRequest | Control] = deque()
        self._compiling: set[ActiveRequest] = set()
        self._next_deadline = self._shutdown_deadline = float("inf")
        self.running_step: int | None = None
        """Names the step that the thread is in, for the watchdog."""
        self._step_numbers = count()

    @property
    def is_done(self) -> bool:
        return self._shutdown_deadline < float("inf") and not (self.open or self._line)

    def turn(self, may_wait: bool = True) -> None:
        if may_wait and not self.batch.has_work:
            patience = min(self._next_deadline - time.monotonic(), threading.TIMEOUT_MAX)
            with suppress(Empty):
                self._handle(self._inbox.get(timeout=max(patience, 0)))
        for _ in range(self._inbox.qsize()):
            self._handle(self._inbox.get())
        if self._next_deadline <= time.monotonic():
            self._enforce_deadlines()
        self._advance_line()
        if self.batch.has_work:
            self.running_step = next(self._step_numbers)
            self.batch.step()
            self.running_step = None
            self._advance_line()

    def end(self, request: ActiveRequest, error: BeamwrightError | None = None) -> None:
        if request in self.open:
            if request in self._line:
                self._line.remove(request)
            self.batch.end(request, error)

    def shut_down(self, deadline: float) -> None:
        """What is already open may run until the deadline, and is then cancelled."""
        self._shutdown_deadline = min(deadline, self._shutdown_deadline)
        self._next_deadline = min(deadline, self._next_deadline)

    def abandon(self, reason: str) -> None:
        """Answers everything still open with an error. Nothing more may be sent.

        The watchdog calls it too, when the engine's thread cannot.
        """
        unread = []
        with suppress(Empty):
            while True:
                unread.append(self._inbox.get_nowait())
        for item in (*self.open, *self._line, *unread):
            if isinstance(item, ActiveRequest):
                item.send(EngineStoppedError(reason))
            elif isinstance(item, Control):
                with suppress(InvalidStateError):
                    item.result.set_exception(EngineStoppedError(reason))

    def _handle(self, message: Message) -> None:
        if not isinstance(message, ActiveRequest | Control):
            message(self)
            return
        self._line.append(message)
        if isinstance(message, ActiveRequest):
            self.open[message] = None
            self._next_deadline = min(message.request.deadline, self._next_deadline)
            if message.request.is_cancelled:
                self.end(message)

    def _advance_line(self) -> None:
        while self._line:
            if isinstance(self._line[0], Control) and (self._compiling or self.batch.has_work):
                return
            item = self._line.popleft()
            if isinstance(item, Control):
                try:
                    item.result.set_result(item.action(self.batch))
                except Exception as error:
                    item.result.set_exception(error)
            elif item.guide is None or item.guide.done():
                self.batch.add(item)
            else:
                self._compiling.add(item)
                start = partial(EngineLoop._start_compiled, request=item)
                item.guide.add_done_callback(partial(lambda send, _: self._inbox.put(send), start))

    def _start_compiled(self, request: ActiveRequest) -> None:
        if request in self._compiling:
            self._compiling.remove(request)
            self.batch.add(request)

    def _enforce_deadlines(self) -> None:
        now = time.monotonic()
        for each in list(self.open):
            if each.request.deadline <= now:
                self.end(each, RequestTimeoutError("The request's timeout expired."))
            elif self._shutdown_deadline <= now:
                self.end(each)
        deadlines = (each.request.deadline for each in self.open)
        self._next_deadline = min([self._shutdown_deadline, *deadlines])

    def _forget(self, request: ActiveRequest) -> None:
        self.open.pop(request, None)
        self._compiling.discard(request)
        if request.guide is not None:
            request.guide.cancel()
            # Its callback names the request, and a cycle would wait for the garbage collector.
            request.guide = None
