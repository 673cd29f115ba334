"""Vectors of 16 lanes for Numba. LLVM splits them over whatever registers the CPU has.

Operators work lane by lane, and spread a scalar operand. A comparison gives an integer with one
bit a lane.
"""

import operator
from functools import partial
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import codegen

from beamwright.kernels.cpu.native.pointers import call, define, intrinsic

_ASKED_FOR = vars(config)["CPU_FEATURES"]
FEATURES = (codegen.get_host_cpu_features() if _ASKED_FOR is None else _ASKED_FOR).split(",")
HAS_BFLOAT = "+avx512bf16" in FEATURES

LANES = 16
INT16, INT32, INT64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)

Lanes = Any
"""The annotation of a vector."""


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloat()


class Vector(types.Type):
    def __init__(self, element: types.Type) -> None:
        super().__init__(f"{element}_vector")
        self.element = element


FLOAT_VECTOR = Vector(types.float32)
_DOUBLE_VECTOR = Vector(types.float64)
_WORD_VECTOR = Vector(types.uint32)


@extending.register_model(Vector)
class _VectorModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


def shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(order))(list(order)))


def emit_splat(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT32(0))
    return shuffle(builder, vector, vector, [0] * LANES)


def emit_multiply_add(builder: Any, first: Any, second: Any, addend: Any) -> Any:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, first, second, addend)


def _vector_among(*operands: Any) -> Vector:
    return next(operand for operand in operands if isinstance(operand, Vector))


def _as_vectors(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    element = _vector_among(*kinds).element
    return [
        value
        if isinstance(kind, Vector)
        else emit_splat(builder, context.cast(builder, value, kind, element))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _arithmetic(names: Any, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    instruction = getattr(builder, names[signature.return_type == _WORD_VECTOR])
    return instruction(*_as_vectors(context, builder, signature.args, args))


def _comparison(symbol: str, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    flags = builder.fcmp_ordered(symbol, *_as_vectors(context, builder, signature.args, args))
    return builder.zext(builder.bitcast(flags, INT16), INT64)


def _define_operators() -> None:
    on_floats_and_words = {
        "add": ("fadd", "add"),
        "sub": ("fsub", "sub"),
        "mul": ("fmul", "mul"),
        "truediv": ("fdiv", None),
        "xor": (None, "xor"),
        "lshift": (None, "shl"),
        "rshift": (None, "lshr"),
    }
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        for name, instructions in on_floats_and_words.items():
            for function in (getattr(operator, name), getattr(operator, f"i{name}")):
                define(function, operands, _vector_among, partial(_arithmetic, instructions))
        for name, symbol in {"lt": "<", "gt": ">", "ge": ">="}.items():
            emit = partial(_comparison, symbol)
            define(getattr(operator, name), operands, lambda *_: types.int64, emit)
    define(
        operator.getitem,
        (Vector, types.Integer),
        lambda vector, _: vector.element,
        lambda _, builder, __, args: builder.extract_element(*args),
    )


_define_operators()


def _flags(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, INT16), _FLAGS)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return FLOAT_VECTOR(types.float32), lambda _, builder, __, args: emit_splat(builder, args[0])


@intrinsic
def count_from(_: Any, start: Any) -> Any:
    """The 32-bit words start, start + 1 and so on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.add(emit_splat(builder, args[0]), WORDS(list(range(LANES))))

    return _WORD_VECTOR(types.uint32), emit


@intrinsic
def select(_: Any, bits: Any, if_set: Any, if_clear: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        choices = _as_vectors(context, builder, signature.args[1:], args[1:])
        return builder.select(_flags(builder, args[0]), *choices)

    return _vector_among(if_set, if_clear)(types.int64, if_set, if_clear), emit


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_multiply_add(builder, *_as_vectors(context, builder, signature.args, args))

    return FLOAT_VECTOR(first, second, addend), emit


@intrinsic
def compress(_: Any, bits: Any, vector: Any) -> Any:
    """Moves the chosen lanes to the front. The others then hold anything."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        name = "llvm.experimental.vector.compress.v16f32"
        # With zeros for the other lanes, LLVM aborts on a CPU without AVX-512.
        return call(builder, name, FLOATS, args[1], _flags(builder, args[0]), FLOATS(ir.Undefined))

    return FLOAT_VECTOR(types.int64, FLOAT_VECTOR), emit


def _conversion(source: Vector, target: Vector, instruction: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], context.get_value_type(target))

    return intrinsic(lambda _, vector: (target(source), emit))


bits_of = _conversion(FLOAT_VECTOR, _WORD_VECTOR, "bitcast")
from_bits = _conversion(_WORD_VECTOR, FLOAT_VECTOR, "bitcast")
to_floats = _conversion(_WORD_VECTOR, FLOAT_VECTOR, "uitofp")
to_doubles = _conversion(FLOAT_VECTOR, _DOUBLE_VECTOR, "fpext")


def _reduction(combine: Any) -> Any:
    """A fixed tree, so that the rounding is the same wherever it is used."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = args[0]
        while (half := vector.type.count // 2) > 0:
            low = shuffle(builder, vector, vector, range(half))
            vector = combine(builder, low, shuffle(builder, vector, vector, range(half, 2 * half)))
        return builder.extract_element(vector, INT32(0))

    return intrinsic(lambda _, vector: (vector.element(vector), emit))


def _emit_larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(_emit_larger)


@intrinsic
def maximum(_: Any, first: Any, second: Any) -> Any:
    """Lane by lane; `second` where either is NaN."""
    signature = FLOAT_VECTOR(FLOAT_VECTOR, FLOAT_VECTOR)
    return signature, lambda _, builder, __, args: _emit_larger(builder, *args)


@intrinsic
def count_lanes(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def first_lane(_: Any, bits: Any) -> Any:
    never_zero = ir.IntType(1)(1)
    return types.int64(types.int64), lambda _, builder, __, args: builder.cttz(args[0], never_zero)
