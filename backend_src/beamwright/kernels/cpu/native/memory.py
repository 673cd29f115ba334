"""Moves float32 vectors from and to memory of any float dtype, or of int8.

Each access takes the count of elements that are left, and touches none beyond it.
"""

from typing import Any

from llvmlite import ir
from numba import types

from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.pointers import Floats, call, intrinsic
from beamwright.kernels.cpu.native.vectors import (
    BFLOAT,
    FLOAT_VECTOR,
    FLOATS,
    HAS_BFLOAT,
    INT16,
    INT32,
    INT64,
    LANES,
    WORDS,
    emit_splat,
    shuffle,
    splat,
)

_SHORTS = ir.VectorType(INT16, LANES)
_HALVES = ir.VectorType(ir.HalfType(), LANES)
ROUNDER = 1.5 * 2**23
"""Adding it rounds a float32 to an integer, which is then in the low bits."""


def emit_widen(builder: Any, stored: Any, element: str) -> Any:
    if element == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(stored, WORDS), WORDS(16)), FLOATS)
    if element == "float16":
        return builder.fpext(builder.bitcast(stored, _HALVES), FLOATS)
    return builder.sitofp(stored, FLOATS) if element == "int8" else stored


def _emit_narrow(builder: Any, vector: Any, element: str) -> Any:
    if element == "bfloat16" and HAS_BFLOAT:
        name, kind = "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES)
        return builder.bitcast(call(builder, name, kind, vector), _SHORTS)
    if element == "bfloat16":
        bits = builder.bitcast(vector, WORDS)
        odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
        nearest = builder.lshr(builder.add(bits, builder.add(odd, WORDS(0x7FFF))), WORDS(16))
        is_nan = builder.fcmp_unordered("uno", vector, vector)
        return builder.trunc(builder.select(is_nan, WORDS(0x7FC0), nearest), _SHORTS)
    if element == "float16":
        return builder.bitcast(builder.fptrunc(vector, _HALVES), _SHORTS)
    if element == "int8":
        bits = builder.bitcast(builder.fadd(vector, FLOATS(ROUNDER)), WORDS)
        return builder.trunc(bits, ir.VectorType(ir.IntType(8), LANES))
    return vector


def read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _lanes_below(builder: Any, count: Any) -> Any:
    limit = emit_splat(builder, builder.trunc(count, INT32))
    return builder.icmp_signed("<", WORDS(list(range(LANES))), limit)


def _masked(access: str, kind: Any) -> str:
    return f"llvm.masked.{access}.v{LANES}{kind.element.intrinsic_name}.p0"


def _emit_load(builder: Any, address: Any, count: Any, fill: Any, element: str) -> Any:
    kind = ir.VectorType(address.type.pointee, LANES)
    is_whole = builder.icmp_signed(">=", count, INT64(LANES))
    with builder.if_else(is_whole, likely=True) as (whole, partial):
        with whole:
            from_whole = emit_widen(builder, read(builder, address, kind), element), builder.block
        with partial:
            flags = _lanes_below(builder, count)
            some = call(builder, _masked("load", kind), kind, address, INT32(1), flags, kind(None))
            from_part = builder.select(flags, emit_widen(builder, some, element), fill)
            part_block = builder.block
    loaded = builder.phi(FLOATS)
    loaded.add_incoming(*from_whole)
    loaded.add_incoming(from_part, part_block)
    return loaded


@intrinsic
def load(_: Any, pointer: Any, count: Any) -> Any:
    """Lanes past `count` are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_load(builder, args[0], args[1], FLOATS(None), pointer.element)

    return FLOAT_VECTOR(pointer, types.int64), emit


@intrinsic
def load_logits(_: Any, pointer: Any, count: Any) -> Any:
    """Lanes past `count` are minus infinity."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_load(builder, args[0], args[1], FLOATS(float("-inf")), pointer.element)

    return FLOAT_VECTOR(pointer, types.int64), emit


@intrinsic
def store(_: Any, pointer: Any, count: Any, vector: Any) -> Any:
    """Rounds to nearest, as torch does. A subnormal may become zero in bfloat16."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, stored = args[0], _emit_narrow(builder, args[2], pointer.element)
        is_whole = builder.icmp_signed(">=", args[1], INT64(LANES))
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                write(builder, address, stored)
            with partial:
                name, flags = _masked("store", stored.type), _lanes_below(builder, args[1])
                call(builder, name, ir.VoidType(), stored, address, INT32(1), flags)

    return types.none(pointer, types.int64, FLOAT_VECTOR), emit


@intrinsic
def store_pairs(_: Any, pointer: Any, evens: Any, odds: Any) -> Any:
    """Two whole vectors, with their lanes in turn."""
    order = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        narrow = (_emit_narrow(builder, vector, pointer.element) for vector in args[1:])
        write(builder, args[0], shuffle(builder, next(narrow), next(narrow), order))

    return types.none(pointer, FLOAT_VECTOR, FLOAT_VECTOR), emit


@helper
def clear(floats: Floats, count: int) -> None:
    """`count` is a multiple of `LANES`."""
    for at in range(0, count, LANES):
        store(floats + at, LANES, splat(0))
