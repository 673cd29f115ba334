"""Torch's own OpenMP threads. A second pool, such as Numba's, would spin against them."""

import ctypes
from typing import Any

import torch
from llvmlite import binding
from numba import types

from beamwright.errors import ConfigError
from beamwright.kernels.cpu.native.compiler import helper

_TORCH = ctypes.CDLL(torch._C.__file__)
if not hasattr(_TORCH, "GOMP_parallel"):
    raise ConfigError(
        "The CPU kernels need a torch built with OpenMP on Linux. Use --kernels reference."
    )

start_team = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(
    ("GOMP_parallel", _TORCH)
)
"""Takes a C function, its argument, a thread count and flags. Waits without the GIL."""


def _imported(name: str, signature: Any) -> Any:
    """Linked by name, since code that holds an address cannot be cached."""
    alias = f"beamwright_{name}"
    binding.add_symbol(alias, ctypes.cast(_TORCH[name], ctypes.c_void_p).value)
    return types.ExternalFunction(alias, signature)


thread_number = _imported("omp_get_thread_num", types.int32())
thread_count = _imported("omp_get_num_threads", types.int32())
barrier = _imported("GOMP_barrier", types.none())


@helper
def my_share(total: int) -> range:
    """The calling thread's part of range(total)."""
    number, count = thread_number(), thread_count()
    return range(total * number // count, total * (number + 1) // count)
