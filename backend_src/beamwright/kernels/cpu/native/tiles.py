"""The innermost loop of every matrix product, and the transposition that feeds it.

The right-hand matrix is cut into panels of `PANEL` columns. A panel is stored as lines of `PANEL`
32-bit words: one float32 of each column, or two 16-bit neighbours along the summed axis.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from beamwright.kernels.cpu.native.memory import emit_widen, read, write
from beamwright.kernels.cpu.native.pointers import Pointer, call, emit_prefetch, intrinsic
from beamwright.kernels.cpu.native.vectors import (
    BFLOAT,
    FEATURES,
    FLOATS,
    HAS_BFLOAT,
    INT16,
    INT32,
    INT64,
    LANES,
    WORDS,
    emit_multiply_add,
    emit_splat,
    shuffle,
)

PANEL = 2 * LANES
_HEIGHTS = (12, 8, 4, 3, 2, 1) if "+avx512f" in FEATURES else (2, 1)
"""The row counts that have a loop of their own. Others are sums of these."""
TILE_ROWS = _HEIGHTS[0]
"""As many rows of sums as stay in registers."""
_BFLOAT_PAIRS = ir.VectorType(BFLOAT, 2 * LANES)


def fill_panels(panels: Tensor, matrix: Tensor) -> None:
    """`[panels, depth, PANEL]` from `[columns, depth]`. Columns past the last are zero."""
    whole, rest = divmod(len(matrix), PANEL)
    columns = panels.mT
    columns[:whole] = matrix[: whole * PANEL].unflatten(0, (whole, PANEL))
    columns[whole:, :rest] = matrix[whole * PANEL :]
    columns[whole:, rest:] = 0


def _split_pairs(builder: Any, words: Any, element: str) -> list[Any]:
    if element == "float32":
        return [builder.bitcast(words, FLOATS)]
    if element == "bfloat16":
        halves = builder.shl(words, WORDS(16)), builder.and_(words, WORDS(-(2**16)))
        return [builder.bitcast(half, FLOATS) for half in halves]
    shorts = ir.VectorType(INT16, LANES)
    halves = words, builder.lshr(words, WORDS(16))
    return [emit_widen(builder, builder.trunc(half, shorts), element) for half in halves]


def _add_products(builder: Any, sums: Any, left: Any, right: Any, elements: Any) -> Any:
    """`left` is one vector of words, or two of float32 where `right` holds 16-bit pairs."""
    if elements == ("bfloat16", "bfloat16") and HAS_BFLOAT:
        pairs = (builder.bitcast(words, _BFLOAT_PAIRS) for words in (*left, right))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    lefts = [each for words in left for each in _split_pairs(builder, words, elements[0])]
    for first, second in zip(lefts, _split_pairs(builder, right, elements[1]), strict=True):
        sums = emit_multiply_add(builder, first, second, sums)
    return sums


def word_at(builder: Any, matrix: Any, row: Any, word: Any) -> Any:
    """The address of a word in a (pointer, row stride) pair."""
    start, stride = cgutils.unpack_tuple(builder, matrix, 2)
    line = builder.gep(start, [builder.mul(row, stride)])
    return builder.gep(builder.bitcast(line, INT32.as_pointer()), [word])


def _emit_tile(builder: Any, first: Any, height: int, elements: Any, args: Any) -> None:
    count = 1 if elements[0] == elements[1] else 2
    depth, left, right, initial, output, ahead = args
    columns = [INT64(column) for column in range(0, PANEL, LANES)]
    rows = [builder.add(first, INT64(row)) for row in range(height)]
    places = [(row, column) for row in rows for column in columns]
    sums = [
        cgutils.alloca_once_value(builder, read(builder, word_at(builder, initial, *place), FLOATS))
        for place in places
    ]
    with cgutils.for_range(builder, depth) as loop:
        for column in columns if ahead else ():
            emit_prefetch(builder, word_at(builder, ahead, loop.index, column))
        for total, (row, column) in zip(sums, places, strict=True):
            start = word_at(builder, left, row, builder.mul(loop.index, INT64(count)))
            words = (read(builder, builder.gep(start, [INT64(at)]), INT32) for at in range(count))
            factors = [emit_splat(builder, word) for word in words]
            line = read(builder, word_at(builder, right, loop.index, column), WORDS)
            summed = _add_products(builder, builder.load(total), factors, line, elements)
            builder.store(summed, total)
    for total, place in zip(sums, places, strict=True):
        write(builder, word_at(builder, output, *place), builder.load(total))


def by_heights(builder: Any, rows: Any, heights: tuple[int, ...]) -> Iterator[tuple[Any, int]]:
    """A first row and a height each. What the caller emits runs if that many rows are left."""
    first = INT64(0)
    for height in heights:
        stop = builder.add(first, INT64(height))
        fits = builder.icmp_signed("<=", stop, rows)
        with builder.if_then(fits):
            yield first, height
        first = builder.select(fits, stop, first)


@intrinsic
def multiply_tile(
    _: Any, rows: Any, depth: Any, left: Any, right: Any, initial: Any, output: Any, ahead: Any
) -> Any:
    """output = initial + left @ right, for up to `TILE_ROWS` rows, one panel and `depth` words.

    Each matrix is a (pointer, row stride) pair; `initial` and `output` are float32. So may `left`
    be beside a `right` of 16 bits, which is widened. Meanwhile `depth` lines of `ahead` are
    prefetched, unless it is None. No sum's order depends on `rows`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prefetched = None if ahead == types.none else args[-1]
        elements = left[0].element, right[0].element
        for first, height in by_heights(builder, args[0], _HEIGHTS):
            _emit_tile(builder, first, height, elements, [*args[1:-1], prefetched])

    return types.none(types.int64, types.int64, left, right, initial, output, ahead), emit


@intrinsic
def as_factors(_: Any, pointer: Any) -> Any:
    """The same address, with the elements that multiply fastest among those that hold its own."""
    factors = Pointer("bfloat16" if pointer.element == "bfloat16" and HAS_BFLOAT else "float32")
    return factors(pointer), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(factors)
    )


@intrinsic
def transpose_words(_: Any, source: Any, target: Any) -> Any:
    """Transposes `LANES` by `LANES` words between (pointer, row stride) pairs."""
    half = LANES // 2
    zips = [[lane // 2 + lane % 2 * LANES + start for lane in range(LANES)] for start in (0, half)]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        starts = [(INT64(row), INT64(0)) for row in range(LANES)]
        rows = [read(builder, word_at(builder, args[0], *start), WORDS) for start in starts]
        for _ in range(half.bit_length()):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [shuffle(builder, *pair, order) for pair in pairs for order in zips]
        for row, start in zip(rows, starts, strict=True):
            write(builder, word_at(builder, args[1], *start), row)

    return types.none(source, target), emit
