"""Keeps engines on one GPU, in any processes, from counting the same free memory as theirs.

They load one at a time. Each then leaves a claim on the memory that its steps will take later.
The lock and the claims are names of abstract Unix sockets, which end with their process and need
no file. Nothing listens on them.
"""

import errno
import gc
import logging
import re
import secrets
import socket
import time
import weakref
from pathlib import Path

import torch

from beamwright.worker.capacity import Memory
from beamwright.worker.hardware import free_bytes

_SOCKETS = Path("/proc/net/unix")
_RETRY_SECONDS = 0.05

_logger = logging.getLogger(__name__)


class CardTurn:
    """A context in which no other engine loads onto the card."""

    def __init__(self, device: torch.device, num_engines: int) -> None:
        self._device, self._num_engines = device, num_engines
        self._name = f"beamwright-gpu-{torch.cuda.get_device_properties(device).uuid}"

    def __enter__(self) -> "CardTurn":
        self._lock = _take_name(self._name)
        try:
            self._divide()
        except BaseException:
            self._lock.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def _divide(self) -> None:
        """Runs before the weights load, since the engines still to come have weights too."""
        if self._read_claims():
            # An engine of this process may have ended without being collected yet.
            gc.collect()
        free, claims = free_bytes(self._device), self._read_claims()
        self._claimed = sum(size for size, _ in claims)
        loaded = sum(count == self._num_engines for _, count in claims) % self._num_engines
        unclaimed = max(free - self._claimed, 0)
        self._left_for_others = unclaimed - unclaimed // (self._num_engines - loaded)

    def memory(self, working: int) -> Memory:
        free = free_bytes(self._device) - self._claimed
        return Memory(free=free, share=free - self._left_for_others, working=working)

    def claim(self, size: int, owner: object) -> None:
        """Later engines leave this many bytes alone, until `owner` is collected."""
        name = f"{self._name} claim {size} of {self._num_engines} {secrets.token_hex(4)}"
        weakref.finalize(owner, _take_name(name).close)

    def _read_claims(self) -> list[tuple[int, int]]:
        """Each claim's size, and how many engines its owner shares the card among."""
        names = _SOCKETS.read_text(errors="replace") if _SOCKETS.exists() else ""
        found = re.findall(rf"@{self._name} claim (\d+) of (\d+) ", names)
        return [(int(size), int(count)) for size, count in found]


def _take_name(name: str) -> socket.socket:
    holder, has_waited = socket.socket(socket.AF_UNIX), False
    while True:
        try:
            holder.bind(f"\0{name}")
            return holder
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                holder.close()
                raise
        if not has_waited:
            _logger.info("Waiting for another engine to finish loading onto this GPU.")
        has_waited = True
        time.sleep(_RETRY_SECONDS)
