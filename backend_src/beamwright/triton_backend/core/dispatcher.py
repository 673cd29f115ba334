"""The core's threads that send responses, and the one that does the rounds between them."""

import faulthandler
import os
import threading
import time
from queue import SimpleQueue
from typing import TYPE_CHECKING

import triton_python_backend_utils as pb_utils

from beamwright.triton_backend.core.metrics import Metrics
from beamwright.triton_backend.core.request import CoreRequest
from beamwright.triton_backend.wire.open_requests import POLL_SECONDS, OpenRequests

if TYPE_CHECKING:
    from beamwright.engine.engine import Engine

_LONGEST_WAIT_SECONDS = 24 * 3600
_WATCHDOG_LEAD_SECONDS = 5

_Due = SimpleQueue[tuple[CoreRequest, int] | None]


class Dispatcher:
    def __init__(self, engine: "Engine", metrics: Metrics) -> None:
        self.requests: OpenRequests[CoreRequest] = OpenRequests()
        self._engine = engine
        self._metrics = metrics
        # Triton holds a sender while it copies a response, which for logits can take a second.
        self._due: _Due = SimpleQueue()
        self._bulky_due: _Due = SimpleQueue()
        self._closing = threading.Event()
        self._is_draining = False
        self._senders = [
            threading.Thread(target=self._send, args=[due], name="beamwright-sender", daemon=True)
            for due in (self._due, self._bulky_due)
        ]
        self._watcher = threading.Thread(target=self._watch, name="beamwright-watch", daemon=True)
        for thread in (*self._senders, self._watcher):
            thread.start()

    def start(self, request: CoreRequest) -> None:
        self.requests.add(request)
        due = self._bulky_due if request.is_bulky else self._due
        try:
            request.submit(lambda *row: due.put(row))
        except Exception:
            self._forget(request)
            raise

    def drain(self, seconds: float) -> None:
        self._is_draining = True
        self._engine.shutdown(seconds)

    def close(self) -> None:
        """Triton has waited for the requests it knows to be open. This waits for BLS calls."""
        self.drain(_LONGEST_WAIT_SECONDS)
        self._closing.set()
        self._watcher.join()
        self._stop_senders()

    def _send(self, due: _Due) -> None:
        for request, index in iter(due.get, None):
            try:
                self._send_row(request, index)
            except Exception as error:
                pb_utils.Logger.log_error(f"Could not end a request: {error!r}")
            if request.reply.is_closed:
                self._forget(request)

    def _send_row(self, request: CoreRequest, index: int) -> None:
        if not request.reply.is_closed:
            with request.reply.failing_on_error():
                if ended := request.send_row(index):
                    self._metrics.observe(ended)

    def _forget(self, request: CoreRequest) -> None:
        """Drops the request. After a failure, its other rows may still be running."""
        request.cancel()
        self.requests.discard(request)

    def _watch(self) -> None:
        patience, next_winding = self._engine.config.step_timeout_seconds, 0.0
        while not self._closing.wait(POLL_SECONDS):
            if patience and time.monotonic() > next_winding:
                # A step that hangs with the GIL held stops the engine's own watchdog too.
                faulthandler.dump_traceback_later(patience + _WATCHDOG_LEAD_SECONDS, exit=True)
                next_winding = time.monotonic() + 1
            if not self._engine.is_alive and not self._is_draining:
                self._exit_with_engine()
            try:
                self._do_round()
            except Exception as error:
                pb_utils.Logger.log_error(f"Could not check on the open requests: {error!r}")
        faulthandler.cancel_dump_traceback_later()

    def _do_round(self) -> None:
        self.requests.cancel_abandoned()
        self._metrics.report(self._engine.stats(), time.monotonic())

    def _exit_with_engine(self) -> None:
        """Triton would go on calling this model ready. A launcher notices a process that ends."""
        pb_utils.Logger.log_error("The engine has died, so its process exits.")
        time.sleep(POLL_SECONDS)  # Its thread may still be delivering errors.
        self._stop_senders()
        os._exit(1)

    def _stop_senders(self) -> None:
        self._due.put(None)
        self._bulky_due.put(None)
        for sender in self._senders:
            sender.join()
