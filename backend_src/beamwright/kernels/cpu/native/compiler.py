"""Compiles kernels on first use, and keeps the machine code on disk."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numba
from numba import extending, types

from beamwright.kernels.cpu.native.pointers import Pointer

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}


def helper(function: _Function) -> _Function:
    """Makes a function callable from kernels, where it is inlined."""
    return extending.register_jitable(forceinline=True, **_OPTIONS)(function)


def outlined_helper(function: _Function) -> _Function:
    """A `helper` that LLVM need not inline: for large ones, which compile faster so."""
    return extending.register_jitable(**_OPTIONS)(function)


def parameter_kinds(function: Any) -> list[Any]:
    """Per parameter: `int`, `float`, a pointer's element, "stored", or None for the model's."""
    return [
        annotation if annotation in (int, float) else annotation.__metadata__[0]
        for name, annotation in function.__annotations__.items()
        if name != "return"
    ]


@cache
def compile_function(function: Any, dtype: str | None, stored: str | None = None) -> Any:
    """A C function whose signature follows the annotations."""
    scalars = {int: types.int64, float: types.float64}
    kinds: list[Any] = [stored if kind == "stored" else kind for kind in parameter_kinds(function)]
    signature = types.none(*(scalars.get(kind) or Pointer(str(kind or dtype)) for kind in kinds))
    # Numba names cache files after the function, and notices changes to its file alone. A name of
    # its own keeps out stale helpers, and processes that compile other dtypes at the same time.
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{dtype}_{stored}_{_source_digest()}"
    try:
        return numba.cfunc(signature, cache=True, **_OPTIONS)(renamed)
    except (RuntimeError, OSError):
        # Neither the package's folder nor the user's cache is writable.
        return numba.cfunc(signature, **_OPTIONS)(renamed)


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
