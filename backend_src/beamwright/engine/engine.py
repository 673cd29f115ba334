"""The engine as other threads see it."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from beamwright.constraints.choices.catalogs import CatalogSource
from beamwright.engine.active_request import ActiveRequest, Deliver
from beamwright.engine.admission import Admission
from beamwright.engine.batch import Batch
from beamwright.engine.loop import Control, EngineLoop, Message
from beamwright.engine.watchdog import Watchdog
from beamwright.engine_config import EngineConfig
from beamwright.errors import BeamwrightError, EngineStoppedError, OverloadedError
from beamwright.models.lora.store import AdapterStore
from beamwright.outputs import EngineStats
from beamwright.request import Request

Ticket = weakref.ref[ActiveRequest]
"""Names a request for `Engine.cancel`, without keeping its memory once it has ended."""

ResultT = TypeVar("ResultT")

_JOIN_SECONDS = 2

logger = logging.getLogger(__name__)


class Engine:
    """Loads a model and serves it from one thread of its own. Every method is thread-safe."""

    _serving: ClassVar[set["Engine"]] = set()

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._lock = threading.RLock()
        self._closed_because: str | None = None
        self._maybe_waiting: weakref.WeakSet[ActiveRequest] = weakref.WeakSet()
        self._parts: tuple[EngineLoop, Admission] | None = None
        self._has_given_up = False
        loaded: Future[None] = Future()
        # Loading runs there too: a second thread's OpenMP team would slow every kernel's wake-up.
        self._thread = threading.Thread(None, self._run, "beamwright-engine", [loaded], daemon=True)
        self._thread.start()
        try:
            loaded.result()
        except BaseException:
            self._inbox.put(lambda loop: loop.shut_down(0))
            raise

    @property
    def is_alive(self) -> bool:
        return self._parts is not None

    @property
    def adapters(self) -> AdapterStore:
        return self._check_open().adapters

    def stats(self) -> EngineStats:
        if parts := self._parts:
            self._stats = parts[0].batch.stats(len(parts[0].open))
        return self._stats

    def submit(self, request: Request, deliver: Deliver) -> Ticket:
        """Refuses the request by raising, or else promises `deliver` exactly one final item.

        That is an error or a `finished` output. `deliver` runs on the engine's thread.
        """
        active = self._check_room().admit(request, deliver)
        try:
            with self._lock:
                self._check_room()
                self._maybe_waiting.add(active)
                self._inbox.put(active)
        except BeamwrightError:
            if active.guide is not None:
                active.guide.cancel()
            raise
        return weakref.ref(active)

    def cancel(self, ticket: Ticket) -> None:
        """The request ends with its tokens so far. Does nothing if it has ended already."""
        if (request := ticket()) is not None and self.is_alive:
            self._inbox.put(lambda loop: loop.end(request))

    def control(self, action: Callable[[Batch], ResultT]) -> Future[ResultT]:
        """Runs `action` alone, after every earlier request and before every later one."""
        result: Future[ResultT] = Future()
        result.set_running_or_notify_cancel()
        with self._lock:
            self._check_open()
            self._inbox.put(Control(action, result))
        return result

    def update_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        def update(batch: Batch) -> None:
            batch.worker.update_weights(state_dict)
            batch.scheduler.forget_prefixes()

        self.control(update).result()

    def load_catalog(self, name: str, items: CatalogSource) -> str:
        return self._check_open().guides.catalogs.load(name, items)

    def shutdown(self, drain_seconds: float = 0) -> None:
        """Refuses new work, lets open requests run this long, cancels the rest, frees the model."""
        deadline = time.monotonic() + drain_seconds
        with self._lock:
            self._closed_because = self._closed_because or "The engine has shut down."
            self._inbox.put(lambda loop: loop.shut_down(deadline))
        # A thread that hangs would never end.
        while threading.current_thread() is not self._thread and self._thread.is_alive():
            self._thread.join(_JOIN_SECONDS)
            if self._has_given_up:
                break

    def _check_open(self) -> Admission:
        if (parts := self._parts) is None or self._closed_because:
            raise EngineStoppedError(self._closed_because or "The engine has stopped.")
        return parts[1]

    def _check_room(self) -> Admission:
        with self._lock:
            admission, most = self._check_open(), self.config.max_queue_size
            if len(self._maybe_waiting) >= most:
                for each in list(self._maybe_waiting):
                    if each.metrics.first_scheduled_time_ns or not each.is_open:
                        self._maybe_waiting.remove(each)
            if len(self._maybe_waiting) >= most:
                raise OverloadedError(f"The request queue is full: max_queue_size is {most}.")
            return admission

    def _run(self, loaded: Future[None]) -> None:
        try:
            self._serve(loaded)
        except BaseException as error:
            if loaded.done():
                logger.exception("The engine's thread died.")
            else:
                loaded.set_exception(error)
        self._serving.discard(self)
        gc.unfreeze()
        self._collect_garbage()
        torch.cuda.empty_cache()

    def _collect_garbage(self) -> None:
        """A full collection walks every object that is not frozen: 250 ms with torch imported."""
        gc.collect()
        if self._serving:
            gc.freeze()

    def _serve(self, loaded: Future[None]) -> None:
        loop, is_clean = EngineLoop(self.config, self._inbox), False
        try:
            self._run_loop(loop, loaded)
            is_clean = not self._has_given_up
        finally:
            loop.batch.worker.close(is_clean)

    def _run_loop(self, loop: EngineLoop, loaded: Future[None]) -> None:
        admission = Admission(self.config, loop.batch.runner, loop.batch.tokenizer)
        self.tokenizer = loop.batch.tokenizer
        self.limits, self.defaults = admission.limits, admission.defaults
        self._parts, self._stats = (loop, admission), loop.batch.stats(0)
        self._serving.add(self)
        self._collect_garbage()
        watchdog = Watchdog(loop, self.config.step_timeout_seconds, partial(self._give_up, loop))
        loaded.set_result(None)
        try:
            with torch.inference_mode():
                while not (loop.is_done or self._has_given_up):
                    loop.turn()
        except BaseException as error:
            self._give_up(loop, loop.batch.worker.fault or f"{type(error).__name__}: {error}")
            raise
        finally:
            watchdog.end()
            self._parts, self._stats = None, loop.batch.stats(0)
            admission.guides.close()

    def _give_up(self, loop: EngineLoop, cause: str) -> None:
        """Called by the engine's thread, or by the watchdog's when the engine's may be stuck."""
        with self._lock:
            if self._has_given_up:
                return
            self._has_given_up, self._closed_because = True, f"The engine has stopped: {cause}"
        logger.error(self._closed_because)
        loop.abandon(self._closed_because)
        loop.batch.worker.close(is_clean=False)
        self._parts = None
        self._inbox.put(lambda _: None)  # An idle thread wakes, and ends.
