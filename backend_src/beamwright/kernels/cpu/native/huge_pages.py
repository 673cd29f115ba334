"""Memory for weights in 2 MB pages, which are read faster than small ones."""

import contextlib
import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_REGION_BYTES = 2**28
_CACHE_LINE = 64
_LIBC = ctypes.CDLL(None)


class HugePages:
    """Most weights are near a page in size, so they share regions. Unused room costs nothing.

    A region is returned to the system when its last tensor goes.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._region: Callable[[], mmap.mmap | None] = lambda: None
        self._used = 0
        self.allocated = 0
        """Bytes, ever."""

    def allocate_words(self, count: int) -> Tensor:
        # The plain weights that earlier calls replaced would otherwise stay resident in the heap.
        _LIBC.malloc_trim(0)
        size = -(-4 * count // _CACHE_LINE) * _CACHE_LINE
        with self._lock:
            region = self._region()
            if region is None or self._used + size > len(region):
                region = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(OSError):  # A kernel built without them.
                    region.madvise(mmap.MADV_HUGEPAGE)
                self._region, self._used = weakref.ref(region), 0
            offset, self._used = self._used, self._used + size
            self.allocated += size
        return torch.frombuffer(region, dtype=torch.int32, count=count, offset=offset)


WEIGHT_PAGES = HugePages()


def new_logits(rows: int, vocab: int) -> Tensor:
    """NumPy asks for large pages. With torch's, a wide step would fault in thousands of them."""
    return torch.from_numpy(np.empty((rows, vocab), np.float32))
