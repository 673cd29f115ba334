"""What the engine's thread does: take queue items, start what may start, and step the batch."""

import threading
import time
from collections import deque

from beamwright.engine.batch import Batch
from beamwright.engine.generation import Generation
from beamwright.engine.request_queue import Cancel, Control, Item, RequestQueue, Shutdown
from beamwright.errors import BeamwrightError, EngineStoppedError, RequestTimeoutError


class EngineLoop:
    def __init__(self, batch: Batch, queue: RequestQueue) -> None:
        self.batch = batch
        self.stats = batch.stats(0)
        self._queue = queue
        self._line: deque[Generation | Control] = deque()
        self._compiling: list[Generation] = []
        self._open: dict[Generation, None] = {}
        self._deadlines: dict[Generation, float] = {}
        self._shutdown_deadline: float | None = None

    @property
    def is_done(self) -> bool:
        return self._shutdown_deadline is not None and not self._open and not self._line

    def turn(self, may_wait: bool = True) -> None:
        timeout = self._time_to_spare() if may_wait else 0
        for item in self._queue.take(timeout):
            self._handle(item)
        self._enforce_deadlines()
        self._advance_line()
        if self.batch.scheduler.has_work:
            for generation in self.batch.step():
                self._forget(generation)
            self._advance_line()
        self.stats = self.batch.stats(len(self._open))

    def abandon(self, reason: str) -> None:
        """Answers everything still open with an error."""
        for item in (*self._open, *self._line, *self._queue.close(reason)):
            if isinstance(item, Generation):
                item.fail(EngineStoppedError(reason))
            elif isinstance(item, Control):
                item.result.set_exception(EngineStoppedError(reason))

    def _handle(self, item: Item) -> None:
        match item:
            case Generation():
                self._open[item] = None
                self._line.append(item)
                if item.deadline is not None:
                    self._deadlines[item] = item.deadline
                if item.request.is_cancelled:
                    self._end(item)
            case Control():
                self._line.append(item)
            case Cancel(target):
                self._end(target)
            case Shutdown(deadline):
                self._shutdown_deadline = min(deadline, self._shutdown_deadline or deadline)

    def _advance_line(self) -> None:
        self._start_compiled()
        while self._line:
            item = self._line[0]
            if isinstance(item, Control) and (self._compiling or self.batch.scheduler.has_work):
                return
            self._line.popleft()
            if isinstance(item, Control):
                self._run_control(item)
            elif item.guide is not None and not item.guide.done():
                self._compiling.append(item)
            else:
                self._start(item)

    def _start_compiled(self) -> None:
        compiling, self._compiling = self._compiling, []
        for generation in compiling:
            if generation.guide is not None and generation.guide.done():
                self._start(generation)
            else:
                self._compiling.append(generation)

    def _start(self, generation: Generation) -> None:
        self.batch.add(generation)
        if not generation.is_open:
            self._forget(generation)

    def _run_control(self, control: Control) -> None:
        try:
            control.result.set_result(control.action(self.batch))
        except Exception as error:
            control.result.set_exception(error)

    def _enforce_deadlines(self) -> None:
        now = time.monotonic()
        for generation in [each for each, deadline in self._deadlines.items() if deadline <= now]:
            self._end(generation, RequestTimeoutError("The request's timeout expired."))
        if self._shutdown_deadline is not None and self._shutdown_deadline <= now:
            for generation in list(self._open):
                self._end(generation)

    def _time_to_spare(self) -> float | None:
        if self.batch.scheduler.has_work:
            return 0
        deadlines = [*self._deadlines.values(), *filter(None, [self._shutdown_deadline])]
        if not deadlines:
            return None
        return min(max(min(deadlines) - time.monotonic(), 0), threading.TIMEOUT_MAX)

    def _end(self, generation: Generation, error: BeamwrightError | None = None) -> None:
        if generation not in self._open:
            return
        if generation.guide is not None:
            generation.guide.cancel()
        for waiting_room in (self._line, self._compiling):
            if generation in waiting_room:
                waiting_room.remove(generation)
        self.batch.end(generation, error)
        self._forget(generation)

    def _forget(self, generation: Generation) -> None:
        del self._open[generation]
        self._deadlines.pop(generation, None)
