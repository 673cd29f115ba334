"""Raw pointers for Numba. They compile several times faster than arrays, and can hold bfloat16.

`pointer + count` steps in elements, `pointer[index]` reads and writes, and null is false.
"""

import operator
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Callable[[Callable[..., Any]], Any] = extending.intrinsic
"""Decorates a function of argument types that returns a signature and an emitter of LLVM code."""

to_double: Any = np.float64
"""In Numba, `float` leaves a float32 as it is."""

_STORAGE = {
    "float32": types.float32,
    "bfloat16": types.uint16,
    "float16": types.uint16,
    "int8": types.int8,
    "int32": types.int32,
    "int64": types.int64,
}


class Pointer(types.Type):
    def __init__(self, element: str) -> None:
        super().__init__(f"{element}_pointer")
        self.element = element
        self.storage = _STORAGE.get(element, types.uint8)


Floats = Annotated[Any, "float32"]
Ints = Annotated[Any, "int32"]
Longs = Annotated[Any, "int64"]
Values = Annotated[Any, None]
"""Elements of the model's dtype. A kernel is compiled once for each dtype it meets."""
Stored = Annotated[Any, "stored"]
"""Elements of weights or of a cache, which may be narrower. Each is compiled for too."""


@extending.register_model(Pointer)
class _PointerModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        storage = manager.lookup(pointer.storage).get_value_type()
        super().__init__(manager, pointer, storage.as_pointer())


def define(function: Any, arguments: tuple[Any, ...], result: Any, emit: Any) -> None:
    """Teaches Numba an operator. `arguments` are classes of types, and `result` maps types."""

    def infer(*given: Any) -> Any:
        return result(*given) if all(map(isinstance, given, arguments)) else None

    # Numba reads the number of operands from the signature.
    typers = (lambda a: infer(a), lambda a, b: infer(a, b), lambda a, b, c: infer(a, b, c))
    extending.type_callable(function)(lambda _: typers[len(arguments) - 1])
    extending.lower_builtin(function, *arguments)(emit)


def _advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


def _read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_advance(context, builder, signature, args))


def _write(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    value = context.cast(builder, args[2], signature.args[2], signature.args[0].storage)
    builder.store(value, _advance(context, builder, signature, args))
    return context.get_dummy_value()


def _is_set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return cgutils.is_not_null(builder, args[0])


for _operator in (operator.add, operator.iadd):
    define(_operator, (Pointer, types.Integer), lambda pointer, _: pointer, _advance)
define(operator.getitem, (Pointer, types.Integer), lambda pointer, _: pointer.storage, _read)
define(operator.setitem, (Pointer, types.Integer, types.Number), lambda *_: types.none, _write)
define(bool, (Pointer,), lambda _: types.boolean, _is_set)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emits a call of an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _allocate(element: Pointer) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        memory = builder.alloca(context.get_value_type(element.storage), size=args[-1])
        memory.align = 64
        return memory

    return emit


@intrinsic
def local_floats(_: Any, count: Any) -> Any:
    """Stack memory that lasts until the function returns, so never ask for it in a loop."""
    floats = Pointer("float32")
    return floats(types.int64), _allocate(floats)


@intrinsic
def local_like(_: Any, pointer: Any, count: Any) -> Any:
    """`local_floats` for the elements of another pointer."""
    return pointer(pointer, types.int64), _allocate(pointer)


def _emit_pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.inttoptr(args[-1], context.get_value_type(signature.return_type))


@intrinsic
def ints_at(_: Any, address: Any) -> Any:
    return Pointer("int32")(types.int64), _emit_pointer


@intrinsic
def values_at(_: Any, pointer: Any, address: Any) -> Any:
    """`ints_at` for the elements of another pointer."""
    return pointer(pointer, types.int64), _emit_pointer


def _cast_to(element: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda _, pointer: (Pointer(element)(pointer), emit))


as_bytes, as_ints, as_floats = map(_cast_to, ("int8", "int32", "float32"))
as_halves, as_bfloats = map(_cast_to, ("float16", "bfloat16"))


@intrinsic
def per_word(_: Any, pointer: Any) -> Any:
    """How many elements fill 32 bits."""
    count = 32 // pointer.storage.bitwidth
    return types.int64(pointer), lambda *_: ir.IntType(64)(count)


@intrinsic
def is_int8(_: Any, pointer: Any) -> Any:
    return types.boolean(pointer), lambda *_: ir.IntType(1)(pointer.element == "int8")


@intrinsic
def cast_like(_: Any, model: Any, pointer: Any) -> Any:
    """Casts `pointer` to the elements of `model`.

    It lets Numba type a branch that runs only when the two already agree.
    """
    return model(model, pointer), lambda _, builder, __, args: builder.bitcast(
        args[1], args[0].type
    )


@intrinsic
def copy(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, args[0], args[1], args[2], target.storage.bitwidth // 8)

    return types.none(target, target, types.int64), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    """Prefetches into the level 2 cache, which keeps more reads in flight than level 1."""
    for_reading, locality, as_data = (ir.IntType(32)(value) for value in (0, 2, 1))
    address = builder.bitcast(address, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, locality, as_data)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Starts fetching one cache line. Any address is harmless."""
    return types.none(pointer), lambda _, builder, __, args: emit_prefetch(builder, args[0])
