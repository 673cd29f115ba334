"""The innermost loop of a product with quantized weights, which are unpacked in registers.

A panel's codes are lines of `PANEL` words, each with 4 or 8 neighbouring inputs of one column.
They meet inputs that were rounded to int8, and those sums are exact on every processor. FP8 has a
byte a column in each line, and meets float32.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from beamwright.kernels.cpu.native.memory import emit_widen, read, write
from beamwright.kernels.cpu.native.pointers import call, emit_prefetch, intrinsic
from beamwright.kernels.cpu.native.tiles import FEATURES, PANEL, by_heights, word_at
from beamwright.kernels.cpu.native.vectors import (
    FLOAT_VECTOR,
    FLOATS,
    INT16,
    INT32,
    INT64,
    LANES,
    WORDS,
    emit_multiply_add,
    emit_spread,
    shuffle,
)

ELEMENTS = {
    "int8": torch.int8,
    "int4": torch.uint8,
    "fp8": torch.float8_e4m3fn,
    "fp4": torch.float4_e2m1fn_x2,
}
"""The dtype that a kind's panels are passed as, so that a kernel is compiled for each."""
_KINDS = {str(dtype).removeprefix("torch."): kind for kind, dtype in ELEMENTS.items()}

_HAS_VNNI = "+avx512vnni" in FEATURES or "+avxvnni" in FEATURES
_HAS_AVX2 = "+avx2" in FEATURES
CENTERS = {"int8": 0 if _HAS_AVX2 and not _HAS_VNNI else 128, "fp4": 12}
"""What the weights in a sum exceed their values by, where that is not just their codes' center."""
SCALE_FACTORS = {"int8": 1.0, "int4": 1.0, "fp8": 256.0, "fp4": 0.5}
"""A value over what it is unpacked as."""
_DOUBLED_FP4 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]

_HEIGHTS = (8, 4, 2, 1) if "+avx512f" in FEATURES else (2, 1)
PACKED_ROWS = _HEIGHTS[0]
_TURN_WORDS = 4
"""Words of each row's input in one turn of the loop."""

_BYTE = ir.IntType(8)
_BYTES = ir.VectorType(_BYTE, 4 * LANES)


def _by_halves(builder: Any, name: str, result: Any, *vectors: Any) -> Any:
    """An instruction of 256 bits, on vectors of 512. `result` is the type of its elements."""
    kind = ir.VectorType(result, 256 // result.width)
    halves = []
    for index in range(2):
        sizes = [(each, each.type.count // 2) for each in vectors]
        own = (shuffle(builder, each, each, range(index * n, index * n + n)) for each, n in sizes)
        halves.append(call(builder, f"llvm.x86.{name}", kind, *own))
    return shuffle(builder, *halves, range(2 * kind.count))


def _add_dots(builder: Any, sums: Any, weights: Any, inputs: Any, kind: str) -> Any:
    """Each lane gains the dot product of its four unsigned weights and four signed inputs."""
    if not _HAS_AVX2:
        for shift in range(0, 32, 8):
            weight = builder.and_(builder.lshr(weights, WORDS(shift)), WORDS(255))
            value = builder.ashr(builder.shl(inputs, WORDS(24 - shift)), WORDS(24))
            sums = builder.add(sums, builder.mul(weight, value))
        return sums
    weights, inputs = builder.bitcast(weights, _BYTES), builder.bitcast(inputs, _BYTES)
    if "+avx512vnni" in FEATURES:
        return call(builder, "llvm.x86.avx512.vpdpbusd.512", WORDS, sums, weights, inputs)
    if _HAS_VNNI:
        return _by_halves(builder, "avx512.vpdpbusd.256", INT32, sums, weights, inputs)
    if kind == "int8":
        # Two products of whole bytes could pass 16 bits, so the sign moves to the inputs.
        signed = builder.xor(weights, _BYTES(-128))
        weights = _by_halves(builder, "avx2.psign.b", _BYTE, signed, signed)
        inputs = _by_halves(builder, "avx2.psign.b", _BYTE, inputs, signed)
    pairs = _by_halves(builder, "avx2.pmadd.ub.sw", INT16, weights, inputs)
    return builder.add(sums, _by_halves(builder, "avx2.pmadd.wd", INT32, pairs, pairs.type(1)))


def _look_up_fp4(builder: Any, words: Any) -> Any:
    codes, table = builder.bitcast(words, _BYTES), [CENTERS["fp4"] + v for v in _DOUBLED_FP4]
    if _HAS_AVX2:
        found = _by_halves(builder, "avx2.pshuf.b", _BYTE, _BYTES(table * 4), codes)
    else:
        found = codes
        for code, value in enumerate(table):
            is_code = builder.icmp_unsigned("==", codes, _BYTES(code))
            found = builder.select(is_code, _BYTES(value), found)
    return builder.bitcast(found, WORDS)


def _unpack(builder: Any, codes: Any, kind: str) -> list[Any]:
    """The weights of `LANES` columns: a vector for each word of input that they meet."""
    if kind == "fp8":
        shorts = ir.VectorType(INT16, LANES)
        wide = builder.sext(read(builder, codes, ir.VectorType(_BYTE, LANES)), shorts)
        # The sign is doubled, and the copy that would be the exponent's top bit is cleared.
        halves = builder.and_(builder.shl(wide, shorts(7)), shorts(-0x4080))
        return [emit_widen(builder, halves, "float16")]
    words = read(builder, codes, WORDS)
    if kind == "int8":
        return [words]
    nibbles = [builder.and_(builder.lshr(words, WORDS(by)), WORDS(0x0F0F0F0F)) for by in (0, 4)]
    return nibbles if kind == "int4" else [_look_up_fp4(builder, each) for each in nibbles]


def _emit_tile(builder: Any, first: Any, height: int, kind: str, args: Any) -> None:
    steps, step_words, left, codes, scales, sums, ahead = args
    next_bytes, pace = cgutils.unpack_tuple(builder, ahead, 2)
    is_float, words_in_line = kind == "fp8", 1 if kind.endswith("8") else 2
    vector_bytes = LANES if is_float else 4 * LANES
    turn_bytes = _TURN_WORDS // words_in_line * 2 * vector_bytes
    rows = [builder.add(first, INT64(row)) for row in range(height)]
    totals = [
        [cgutils.alloca_once(builder, FLOATS if is_float else WORDS) for _ in "lr"] for _ in rows
    ]
    turns, depth = builder.udiv(step_words, INT64(_TURN_WORDS)), builder.mul(steps, step_words)

    def at(pointer: Any, index: Any, stride: Any, offset: int = 0) -> Any:
        return builder.gep(pointer, [builder.add(builder.mul(index, stride), INT64(offset))])

    def spread_input(row: Any, word: Any, element: Any) -> Any:
        return emit_spread(builder, read(builder, word_at(builder, left, row, word), element))

    def add_products(turn: Any, word: int) -> None:
        offset = word // words_in_line * 2 * vector_bytes
        line = [at(codes, turn, INT64(turn_bytes), offset + side * vector_bytes) for side in (0, 1)]
        unpacked = zip(*(_unpack(builder, side, kind) for side in line), strict=True)
        for index, sides in enumerate(unpacked, word):
            place = builder.add(builder.mul(turn, INT64(_TURN_WORDS)), INT64(index))
            for row, own in zip(rows, totals, strict=True):
                inputs = spread_input(row, place, ir.FloatType() if is_float else INT32)
                for total, weights in zip(own, sides, strict=True):
                    earlier = builder.load(total)
                    if is_float:
                        builder.store(emit_multiply_add(builder, weights, inputs, earlier), total)
                    else:
                        builder.store(_add_dots(builder, earlier, weights, inputs, kind), total)

    with cgutils.for_range(builder, steps) as step:
        scale_word = builder.add(depth, step.index)
        start_word = builder.add(scale_word, steps)
        for row, own in zip(rows, totals, strict=True):
            for total in own:
                builder.store(
                    FLOATS(None) if is_float else spread_input(row, start_word, INT32), total
                )
        first_turn = builder.mul(step.index, turns)
        with cgutils.for_range(builder, builder.add(first_turn, turns), first_turn) as turn:
            for offset in range(0, turn_bytes, 64):
                emit_prefetch(builder, at(next_bytes, turn.index, pace, offset))
            for word in range(0, _TURN_WORDS, words_in_line):
                add_products(turn.index, word)
        for side in (0, 1):
            scale = read(builder, at(scales, step.index, INT64(PANEL), side * LANES), FLOATS)
            for row, own in zip(rows, totals, strict=True):
                term, factor = builder.load(own[side]), scale
                if not is_float:
                    term = builder.sitofp(term, FLOATS)
                    factor = builder.fmul(scale, spread_input(row, scale_word, ir.FloatType()))
                place = at(sums, row, INT64(PANEL), side * LANES)
                write(
                    builder,
                    place,
                    emit_multiply_add(builder, term, factor, read(builder, place, FLOATS)),
                )


@intrinsic
def add_packed_tile(
    _: Any,
    rows: Any,
    steps: Any,
    step_words: Any,
    left: Any,
    codes: Any,
    scales: Any,
    sums: Any,
    ahead: Any,
) -> Any:
    """sums += left @ panel, for up to `PACKED_ROWS` rows. No sum's order depends on `rows`.

    `left` is a (pointer, row stride) pair. A row holds `steps` times `step_words` words of input,
    then for int8 each step's scale, then each step's start. `scales` has a line of floats for each
    step. Each turn prefetches at `ahead`, an (address, bytes a turn) pair.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for first, height in by_heights(builder, args[0], _HEIGHTS):
            _emit_tile(builder, first, height, _KINDS[codes.element], args[1:])

    return types.none(*[types.int64] * 3, left, codes, scales, sums, ahead), emit


@intrinsic
def evens_first(_: Any, vector: Any) -> Any:
    """In each eight lanes, as the low and then the high halves of a word's bytes hold them."""
    order = [start + lane for start in (0, 8) for lane in (0, 2, 4, 6, 1, 3, 5, 7)]
    return FLOAT_VECTOR(FLOAT_VECTOR), lambda _, builder, __, args: shuffle(
        builder, *args, *args, order
    )
