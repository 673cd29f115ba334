"""Runs kernels on every thread: one at a time, or a whole program in one call.

A kernel call is encoded as a command: the code's address, then its integers and pointers, then
its floats. C on Linux passes those two classes apart and lets a function ignore extra arguments,
so one loop can call any kernel.

A command is cut into parts, which any thread may claim once the command before is done. So threads
wait for work and never for each other: a barrier would stall on a thread that has lost its core.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from beamwright.kernels.cpu.native.compiler import compile_function, parameter_kinds
from beamwright.kernels.cpu.native.memory import read
from beamwright.kernels.cpu.native.pointers import Longs, intrinsic
from beamwright.kernels.cpu.native.threads import (
    claim,
    raise_counter,
    read_counter,
    start_team,
    yield_core,
)
from beamwright.kernels.cpu.native.vectors import INT64

_INTEGERS, _FLOATS = 29, 2
_WORDS = 1 + _INTEGERS + _FLOATS
_COMMAND = struct.Struct(f"{1 + _INTEGERS}q{_FLOATS}d")
_HEADER_WORDS = 4
"""Counts of parts: claimed, done, in a command, and in all."""
_HEADER = struct.Struct(f"{_HEADER_WORDS}q")
_LEAST_SHARED_WORK = 2**16
"""Elements below which waking other threads costs more than they save."""


@dataclass(frozen=True)
class Variable:
    """An integer or a tensor that a program is given each time it runs."""

    name: str


class InPlace(NamedTuple):
    """A tensor that must not be made contiguous."""

    tensor: Tensor
    element: str | None = None
    """For `Stored` bytes: a name for what they hold, which the kernel is compiled for."""


class Kernel:
    """Decorates a function that does a part of the work. It starts with `part` and `parts`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._kinds = [
            getattr(torch, kind) if isinstance(kind, str) and kind != "stored" else kind
            for kind in parameter_kinds(function)[2:]
        ]
        self._sets_dtype = self._kinds.index(None) if None in self._kinds else None
        self._sets_stored = self._kinds.index("stored") if "stored" in self._kinds else None

    def run(self, work: int, *arguments: Any) -> None:
        """`work` is about how many elements it handles. A pointer is a tensor, or None.

        A cache or a state comes as `InPlace`, and its strides as further arguments.
        """
        dtype = None if self._sets_dtype is None else arguments[self._sets_dtype].dtype
        dense = [value.contiguous() if isinstance(value, Tensor) else value for value in arguments]
        _start(self.encode(dtype, dense), count_parts(work))

    def encode(self, dtype: torch.dtype | None, arguments: Sequence[Any]) -> bytes:
        integers, floats = [], []
        stored = element = None
        if self._sets_stored is not None:
            given = arguments[self._sets_stored]
            stored, element = _plain(given).dtype, getattr(given, "element", None)
        for kind, value in zip(self._kinds, arguments, strict=True):
            if kind is float:
                floats.append(value)
            elif value is None:
                integers.append(0)
            elif kind is int:
                integers.append(value)
            else:
                integers.append(_address(value, stored if kind == "stored" else kind or dtype))
        integers += [0] * (_INTEGERS - len(integers))
        floats += [0.0] * (_FLOATS - len(floats))
        names = _name(None if self._sets_dtype is None else dtype), element or _name(stored)
        return _COMMAND.pack(compile_function(self._function, *names).address, *integers, *floats)

    def variables_in(self, arguments: Sequence[Any]) -> dict[int, Variable]:
        """The variables among the arguments, by the index of their word in the command."""
        pairs = zip(self._kinds, arguments, strict=True)
        integers = [value for kind, value in pairs if kind is not float]
        return {at: value for at, value in enumerate(integers, 1) if isinstance(value, Variable)}


Call = tuple[Kernel, tuple[Any, ...]]


class Program:
    """Kernel calls that are encoded once, as a CUDA graph is. It keeps their tensors alive."""

    def __init__(self, dtype: torch.dtype, calls: Sequence[Call]) -> None:
        self._calls = calls
        commands, names = [], {}
        for index, (kernel, arguments) in enumerate(calls):
            fixed = [None if isinstance(value, Variable) else value for value in arguments]
            commands.append(kernel.encode(dtype, fixed))
            for word, variable in kernel.variables_in(arguments).items():
                names[index * _WORDS + word] = variable.name
        self._words = np.frombuffer(b"".join(commands), np.int64)
        self._places = np.array(list(names))
        self._names, self._name_at_place = np.unique(list(names.values()), return_inverse=True)

    def run(self, **variables: Tensor | int) -> None:
        """Tensors must be of the dtypes that the kernels declare, and contiguous if written."""
        given = [variables[name] for name in self._names]
        values = [value.contiguous() if isinstance(value, Tensor) else value for value in given]
        integers = [value.data_ptr() if isinstance(value, Tensor) else value for value in values]
        words = self._words.copy()
        words[self._places] = np.array(integers)[self._name_at_place]
        _start(words.tobytes(), torch.get_num_threads())


def count_parts(work: int) -> int:
    return torch.get_num_threads() if work >= _LEAST_SHARED_WORK else 1


def _name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _plain(given: Tensor | InPlace) -> Tensor:
    return given if isinstance(given, Tensor) else given.tensor


def _address(given: Tensor | InPlace, dtype: torch.dtype | None) -> int:
    tensor = _plain(given)
    if tensor.dtype is not dtype or not tensor.is_cpu:
        raise TypeError(f"A CPU kernel got {tensor.dtype} on {tensor.device} in place of {dtype}.")
    return tensor.data_ptr()


def _start(commands: bytes, parts: int) -> None:
    header = _HEADER.pack(0, 0, parts, parts * len(commands) // _COMMAND.size)
    shared = ctypes.create_string_buffer(header + commands)
    start_team(compile_function(_run_commands, None).address, shared, parts, 0)


@intrinsic
def _run_part(_: Any, command: Any, part: Any, parts: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kinds = [INT64] * _INTEGERS + [ir.DoubleType()] * _FLOATS
        code, *values = (
            read(builder, builder.gep(args[0], [INT64(word)]), kind)
            for word, kind in enumerate([INT64, *kinds])
        )
        function = ir.FunctionType(ir.VoidType(), [INT64, INT64, *kinds]).as_pointer()
        builder.call(builder.inttoptr(code, function), [*args[1:], *values])

    return types.none(command, types.int64, types.int64), emit


def _run_commands(header: Longs) -> None:
    claimed, done, parts, total = header, header + 1, header[2], header[3]
    ticket = read_counter(claimed)
    while ticket < total:
        command, part = divmod(ticket, parts)
        if read_counter(done) < command * parts:
            yield_core()
        elif claim(claimed, ticket):
            _run_part(header + _HEADER_WORDS + command * _WORDS, part, parts)
            raise_counter(done)
        ticket = read_counter(claimed)
