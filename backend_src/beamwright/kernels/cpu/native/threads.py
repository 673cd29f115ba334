"""Torch's own OpenMP threads, and how they meet. A second pool would spin against them."""

import ctypes
from typing import Any

import torch
from numba import types

from beamwright.errors import ConfigError
from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.pointers import call, intrinsic
from beamwright.kernels.cpu.native.vectors import INT32, INT64

_TORCH = ctypes.CDLL(torch._C.__file__)
if not hasattr(_TORCH, "GOMP_parallel"):
    raise ConfigError(
        "The CPU kernels need a torch built with OpenMP on Linux. Use --kernels reference."
    )

start_team = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(
    ("GOMP_parallel", _TORCH)
)
"""Takes a C function, its argument, a thread count and flags. Waits without the GIL."""


@helper
def share(total: int, part: int, parts: int) -> range:
    """One of `parts` even pieces of range(total)."""
    return range(total * part // parts, total * (part + 1) // parts)


@intrinsic
def yield_core(_: Any) -> Any:
    """Lets any thread run that is waiting for this core."""
    return types.int32(), lambda _, builder, *__: call(builder, "sched_yield", INT32)


@intrinsic
def read_counter(_: Any, counter: Any) -> Any:
    """Also makes visible what other threads wrote before they raised it."""
    return types.int64(counter), lambda _, builder, __, args: builder.load_atomic(
        *args, "acquire", 8
    )


@intrinsic
def raise_counter(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", args[0], INT64(1), "release")

    return types.none(counter), emit


@intrinsic
def claim(_: Any, counter: Any, ticket: Any) -> Any:
    """Raises the counter if it still stands at `ticket`, and tells whether it did."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        outcome = builder.cmpxchg(*args, builder.add(args[1], INT64(1)), "monotonic")
        return builder.extract_value(outcome, 1)

    return types.boolean(counter, types.int64), emit
