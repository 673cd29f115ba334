"""The innermost loop of a product with quantized weights, which are unpacked in registers.

A panel's codes are lines of `PANEL` words, each with 4 or 8 neighbouring inputs of one column.
They meet inputs that were rounded to int8, and those sums are exact on every processor. FP8 has a
byte a column in each line, and meets float32.
"""

from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from beamwright.kernels.cpu.native.memory import emit_widen, read, write
from beamwright.kernels.cpu.native.pointers import call, emit_prefetch, intrinsic
from beamwright.kernels.cpu.native.tiles import PANEL, by_heights
from beamwright.kernels.cpu.native.vectors import (
    FEATURES,
    FLOAT_VECTOR,
    FLOATS,
    INT16,
    INT32,
    INT64,
    LANES,
    WORDS,
    emit_multiply_add,
    emit_splat,
    shuffle,
)
from beamwright.kernels.quantized import OWN_GROUP

_HAS_VNNI = "+avx512vnni" in FEATURES or "+avxvnni" in FEATURES
_HAS_AVX2 = "+avx2" in FEATURES
CENTERS = {"int8": 0 if _HAS_AVX2 and not _HAS_VNNI else 128, "fp4": 12}
"""What the weights in a sum exceed their values by, where that is not just their codes' center."""
SCALE_FACTORS = {"int8": 1.0, "int4": 1.0, "fp8": 256.0, "fp4": 0.5}
"""A value over what it is unpacked as."""
_DOUBLED_FP4 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]

_HEIGHTS = (8, 4, 2, 1) if "+avx512f" in FEATURES else (2, 1)
PACKED_ROWS = _HEIGHTS[0]
STEP_EXTRAS = 3
"""Words after a step's inputs: their scale, the start of their integer sum, and their float sum."""

_BYTE, _FLOAT = ir.IntType(8), ir.FloatType()
_BYTES = ir.VectorType(_BYTE, 4 * LANES)


class Form(NamedTuple):
    """What a product is compiled for. It is passed as the name of the panels' elements."""

    kind: str
    step: int
    """Inputs that share a scale."""
    has_own_scales: bool
    """The panel's only factors are a line of float16 scales for each `OWN_GROUP`."""

    @property
    def step_words(self) -> int:
        """The words that one step of an input row takes."""
        return self.step if self.kind == "fp8" else self.step // 4

    @property
    def element(self) -> str:
        return f"{self.kind}_{self.step}_{self.has_own_scales:d}"

    @classmethod
    def named(cls, element: str) -> "Form":
        kind, step, has_own_scales = element.split("_")
        return cls(kind, int(step), has_own_scales == "1")


def _by_halves(builder: Any, name: str, result: Any, *vectors: Any) -> Any:
    """An instruction of 256 bits, on vectors of 512. `result` is the type of its elements."""
    kind = ir.VectorType(result, 256 // result.width)
    halves = []
    for index in range(2):
        sizes = [(each, each.type.count // 2) for each in vectors]
        own = (shuffle(builder, each, each, range(index * n, index * n + n)) for each, n in sizes)
        halves.append(call(builder, f"llvm.x86.{name}", kind, *own))
    return shuffle(builder, halves[0], halves[1], range(2 * kind.count))


def _add_products(builder: Any, weights: Any, inputs: Any, sums: Any, kind: str) -> Any:
    """Each lane gains the dot product of its four unsigned weights and four signed inputs."""
    if kind == "fp8":  # Or of one of each.
        return emit_multiply_add(builder, weights, inputs, sums)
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


def _emit_tile(builder: Any, first: Any, height: int, form: Form, args: Any) -> None:
    steps, left, codes, scales, sums, ahead = args
    next_bytes, pace = cgutils.unpack_tuple(builder, ahead, 2)
    is_float, words_in_line = form.kind == "fp8", 1 if form.kind.endswith("8") else 2
    words, row_words = form.step_words, form.step_words + STEP_EXTRAS
    side_bytes = LANES if is_float else 4 * LANES
    step_bytes, places = (
        words // words_in_line * 2 * side_bytes,
        list(product(range(height), (0, 1))),
    )

    def at(pointer: Any, offset: int, index: Any = None, stride: int = 0) -> Any:
        start = builder.gep(pointer, [builder.mul(index, INT64(stride))]) if stride else pointer
        return builder.gep(start, [INT64(offset)])

    def spread_word(row: int, word: int, element: Any = _FLOAT) -> Any:
        return emit_splat(builder, read(builder, at(inputs, row * row_words + word), element))

    left, sums = at(left, 0, first, row_words), at(sums, 0, first, PANEL)
    with cgutils.for_range(builder, steps) as step:
        inputs = at(left, 0, step.index, PACKED_ROWS * row_words)
        lines = at(codes, 0, step.index, step_bytes)
        coming = builder.gep(next_bytes, [builder.mul(step.index, pace)])
        # Whole tiles come several to a panel, and share the next one's lines between them.
        for offset in range(0, step_bytes // (4 if height == PACKED_ROWS else 1), 64):
            emit_prefetch(builder, at(coming, offset))
        starts = [
            FLOATS(None) if is_float else spread_word(r, words + 1, INT32) for r in range(height)
        ]
        group = builder.udiv(
            step.index, INT64(OWN_GROUP // form.step if form.has_own_scales else 1)
        )
        totals = {(row, side): starts[row] for row, side in places}
        for line in range(words // words_in_line):
            sides = (
                _unpack(builder, at(lines, (2 * line + s) * side_bytes), form.kind) for s in (0, 1)
            )
            for word, weights in enumerate(zip(*sides, strict=True), line * words_in_line):
                for row, side in places:
                    own = spread_word(row, word, _FLOAT if is_float else INT32), totals[row, side]
                    totals[row, side] = _add_products(builder, weights[side], *own, form.kind)
        for row, side in places:
            address, total = at(scales, side * LANES, group, PANEL), totals[row, side]
            scale = read(builder, address, ir.VectorType(scales.type.pointee, LANES))
            scale = emit_widen(builder, scale, "float16" if form.has_own_scales else "float32")
            if not is_float:
                total = builder.sitofp(total, FLOATS)
                scale = builder.fmul(scale, spread_word(row, words))
            place = at(sums, row * PANEL + side * LANES)
            write(
                builder,
                place,
                emit_multiply_add(builder, total, scale, read(builder, place, FLOATS)),
            )


@intrinsic
def add_packed_tile(
    _: Any,
    rows: Any,
    steps: Any,
    left: Any,
    panel: Any,
    codes: Any,
    scales: Any,
    sums: Any,
    ahead: Any,
) -> Any:
    """sums += left @ panel, for up to `PACKED_ROWS` rows. No sum's order depends on `rows`.

    For each step, `left` has room for `PACKED_ROWS` rows of inputs and their `STEP_EXTRAS`, and
    `scales` a line of float32, unless the panel has its own. Each step prefetches at `ahead`, an
    (address, bytes a step) pair.
    """
    form = Form.named(panel.element)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, steps, left, panel, codes, scales, *rest = args
        scales = builder.bitcast(panel, INT16.as_pointer()) if form.has_own_scales else scales
        for first, height in by_heights(builder, rows, _HEIGHTS):
            _emit_tile(builder, first, height, form, (steps, left, codes, scales, *rest))

    return types.none(types.int64, types.int64, left, panel, codes, scales, sums, ahead), emit


@intrinsic
def evens_first(_: Any, vector: Any) -> Any:
    """Puts the even lanes of each eight before the odd ones, which is the order of the
    low and the high nibbles of a word's bytes.
    """
    order = [start + lane for start in (0, 8) for lane in (0, 2, 4, 6, 1, 3, 5, 7)]
    return FLOAT_VECTOR(FLOAT_VECTOR), lambda _, builder, __, args: shuffle(
        builder, args[0], args[0], order
    )
