"""Small ids for the adapters in memory, and the way from an id to its adapter on the device."""

import threading
import weakref
from array import array
from collections import deque
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from beamwright.kernels.packed_adapter import PackedAdapter
from beamwright.kernels.transfers import upload


class Entry(Protocol):
    packed: PackedAdapter
    matrices: Mapping[str, tuple[Tensor, Tensor]]


class AdapterDirectory:
    """Thread-safe. An id is given out again once its adapter has been garbage collected."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.by_id: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
        self._addresses = array("q", [0])
        self._on_device: Tensor | None = None
        self._free_ids: deque[int] = deque()
        self._lock = threading.Lock()

    def enter(self, adapter: Entry) -> int:
        with self._lock:
            if not self._free_ids:
                self._free_ids.append(len(self._addresses))
                self._addresses.append(0)
            adapter_id = self._free_ids.pop()
            self._addresses[adapter_id], self._on_device = adapter.packed.address, None
            self.by_id[adapter_id] = adapter
        # A finalizer can run while its own thread holds the lock, so it takes none.
        weakref.finalize(adapter.packed, self._free_ids.append, adapter_id)
        return adapter_id

    def addresses_of(self, ids: Tensor) -> Tensor:
        """What `add_low_rank` takes: int64, with 0 for id 0."""
        with self._lock:
            if self._on_device is None:
                self._on_device = upload(self._addresses.tolist(), np.int64, self.device)
            return self._on_device.index_select(0, ids)
