"""The requests that a model has accepted and not yet ended."""

import threading
from collections import OrderedDict
from collections.abc import Collection
from itertools import islice
from typing import Generic, Protocol, TypeVar

POLL_SECONDS = 0.1
_LEAST_POLLED = 4
_MOST_POLLED = 64
_POLLS_PER_ROUND = 10


class Cancellable(Protocol):
    @property
    def ids(self) -> Collection[str]:
        """The request ids by which `stop` finds it."""

    def is_abandoned(self) -> bool:
        """Whether its client has cancelled it through Triton."""

    def cancel(self) -> None: ...


Open = TypeVar("Open", bound=Cancellable)


class OpenRequests(Generic[Open]):
    def __init__(self) -> None:
        self._requests: OrderedDict[Open, None] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: Open) -> None:
        with self._lock:
            self._requests[request] = None

    def discard(self, request: Open) -> None:
        with self._lock:
            self._requests.pop(request, None)

    def all(self) -> list[Open]:
        with self._lock:
            return list(self._requests)

    def cancel(self, request_id: str) -> None:
        for request in self.all():
            if request_id in request.ids:
                request.cancel()

    def cancel_abandoned(self) -> None:
        """Checks only the next few requests, since each check is a call to Triton's process."""
        with self._lock:
            share = len(self._requests) // _POLLS_PER_ROUND
            turn = list(islice(self._requests, min(_LEAST_POLLED + share, _MOST_POLLED)))
            for request in turn:
                self._requests.move_to_end(request)
        for request in turn:
            if request.is_abandoned():
                request.cancel()
