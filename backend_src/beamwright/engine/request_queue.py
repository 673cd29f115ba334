"""The one way into the engine's thread, and the four kinds of item that take it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

from beamwright.engine.batch import Batch
from beamwright.engine.generation import Generation
from beamwright.errors import EngineStoppedError, OverloadedError


@dataclass(frozen=True)
class Cancel:
    """Acts before the next step, wherever its target stands."""

    target: Generation


@dataclass(frozen=True)
class Shutdown:
    """What is already open may run until the deadline, and is then cancelled."""

    deadline: float


@dataclass(frozen=True)
class Control:
    """Runs alone, once earlier requests have drained. Later ones wait behind it."""

    action: Callable[[Batch], Any]
    result: Future = field(default_factory=Future)


Item = Generation | Cancel | Shutdown | Control


class RequestQueue:
    def __init__(self, max_waiting: int) -> None:
        self._max_waiting = max_waiting
        self._changed = threading.Condition()
        self._items: list[Item] = []
        self._is_woken = False
        self._maybe_waiting: WeakSet[Generation] = WeakSet()
        self._closed_because: str | None = None

    def check_room(self) -> None:
        """Raises what `put` would raise for a request, before any work is spent on one."""
        with self._changed:
            self._check_open()
            if len(self._maybe_waiting) >= self._max_waiting:
                self._maybe_waiting = WeakSet(g for g in self._maybe_waiting if g.is_waiting)
            if len(self._maybe_waiting) >= self._max_waiting:
                raise OverloadedError(
                    f"The request queue is full: max_queue_size is {self._max_waiting}."
                )

    def put(self, item: Item) -> None:
        with self._changed:
            match item:
                case Generation():
                    self.check_room()
                    self._maybe_waiting.add(item)
                case Control():
                    self._check_open()
                case Shutdown():
                    self._closed_because = self._closed_because or "The engine has shut down."
            self._items.append(item)
            self._changed.notify()

    def wake(self) -> None:
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    def take(self, timeout: float | None) -> list[Item]:
        with self._changed:
            self._changed.wait_for(lambda: self._items or self._is_woken, timeout)
            items, self._items, self._is_woken = self._items, [], False
            return items

    def close(self, reason: str) -> list[Item]:
        """For an engine that cannot go on. Returns the items that it will now never take."""
        with self._changed:
            self._closed_because = reason
            return self.take(timeout=0)

    def _check_open(self) -> None:
        if self._closed_because is not None:
            raise EngineStoppedError(self._closed_because)
