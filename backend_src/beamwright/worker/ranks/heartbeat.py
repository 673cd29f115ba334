"""Tells every rank when another is lost, even while they are idle or wait inside NCCL."""

import threading
from collections.abc import Callable
from datetime import timedelta
from enum import IntEnum

import torch

from beamwright.worker.ranks.rendezvous import FOREVER, Rendezvous

BEAT_SECONDS = 1.0
_LEAST_PATIENCE_SECONDS = 5


class Beat(IntEnum):
    LOST = 0
    STOPPED = 1
    RUNNING = 2


class Heartbeat(threading.Thread):
    """The leader sets the pace. A rank that dies breaks its sockets; a frozen one times out."""

    def __init__(
        self, rendezvous: Rendezvous, timeout_seconds: int, on_end: Callable[[Beat], object]
    ) -> None:
        super().__init__(name="beamwright-heartbeat", daemon=True)
        patience = timedelta(seconds=max(timeout_seconds, _LEAST_PATIENCE_SECONDS))
        self._ranks = rendezvous.connect_hosts("beats", patience if timeout_seconds else FOREVER)
        self._beat, self._is_ending, self._on_end = Beat.RUNNING, threading.Event(), on_end
        self.start()

    def end(self, beat: Beat) -> None:
        self._beat = beat
        self._is_ending.set()

    def run(self) -> None:
        beat = Beat.RUNNING
        try:
            while beat == Beat.RUNNING:
                self._is_ending.wait(0 if self._ranks.rank else BEAT_SECONDS)
                beat = Beat(*self._ranks.least([self._beat], torch.device("cpu")))
        except RuntimeError:
            beat = Beat.LOST
        self._on_end(beat)
