"""Products with quantized weights, which are unpacked in registers, for a layer or all experts."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from beamwright.kernels import reference
from beamwright.kernels.gpu.attention import find_tile
from beamwright.kernels.gpu.launch import dense, kernel, launch
from beamwright.kernels.interface import Linear
from beamwright.kernels.quantized import BITS, FACTORS, UNIT_SPAN, Quantized
from beamwright.kernels.reference.linear import QuantizedLinear

FEW_ROWS = 16
"""Up to this many rows for each weight, memory is the limit, and narrow tiles fill the card."""
_FIRST_WITH_FP8 = 89
_UNIT_SPAN = tl.constexpr(UNIT_SPAN)


def prepare_linear(
    weight: Tensor | Quantized, bias: Tensor | None, dtype: torch.dtype | None = None
) -> Linear:
    if isinstance(weight, Quantized):
        return QuantizedLinear(weight, bias, dtype or torch.float32, quantized_product)
    return reference.prepare_linear(weight, bias)


def quantized_product(
    inputs: Tensor,
    weight: Quantized,
    bias: Tensor | None,
    dtype: torch.dtype,
    starts: Tensor | None = None,
) -> Tensor:
    """With `starts`, as `grouped_product`. Every tile takes a row's terms in the same order."""
    (count, depth), out = inputs.shape, weight.shape[-2]
    groups = 1 if starts is None else len(weight.codes)
    rows, columns = (FEW_ROWS, 32) if count <= FEW_ROWS * groups else (64, 64)
    terms = 32 if inputs.dtype == torch.float32 else 128 if rows == FEW_ROWS else 64
    if uses_fp8 := takes_fp8_products(weight, inputs.dtype):
        terms = 128
    tiles = triton.cdiv(count, rows) if starts is None else count // rows + groups
    output = inputs.new_empty(count, out, dtype=dtype)
    launch(
        _multiply_quantized,
        (tiles, triton.cdiv(out, columns)),
        *(*dense(inputs), weight.codes, *(getattr(weight, name) for name in FACTORS), bias),
        *(None if starts is None else starts.contiguous(), output, count, groups),
        OUT=out,
        DEPTH=depth,
        GROUP=weight.group,
        BITS=BITS[weight.kind],
        IS_FLOAT=weight.kind.startswith("fp"),
        CENTER=weight.center,
        USES_FP8=uses_fp8,
        ROWS=rows,
        COLUMNS=columns,
        TERMS=terms,
        SPAN=terms if weight.group == depth else min(terms, weight.group & -weight.group),
        num_stages=3,
    )
    return output


def takes_fp8_products(weight: Quantized, dtype: torch.dtype) -> bool:
    """Whether to multiply in FP8. The inputs are then rounded too, with a scale for each 128."""
    is_coarse = weight.group % 128 == 0 or weight.group == weight.shape[-1]
    return weight.kind == "fp8" and dtype != torch.float32 and is_coarse and has_fp8_products()


@cache
def has_fp8_products() -> bool:
    if triton.knobs.runtime.interpret:
        return False
    return bool(triton.runtime.driver.active.get_current_target().arch >= _FIRST_WITH_FP8)


@kernel(vectorized=("inputs", "codes", "output"))
def _multiply_quantized(
    inputs: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    offsets: tl.tensor,
    scale_units: tl.tensor,
    offset_units: tl.tensor,
    bias: tl.tensor,
    starts: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    groups: tl.tensor,
    OUT: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    BITS: tl.constexpr,
    IS_FLOAT: tl.constexpr,
    CENTER: tl.constexpr,
    USES_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """`SPAN` terms in a row always share their factors, which are so read once for them."""
    if starts is not None:
        group, offset = find_tile(starts, groups, 1, ROWS, False)
        first, stop = tl.load(starts + group) + offset, tl.load(starts + group + 1)
    else:
        group, first, stop = tl.full([], 0, tl.int32), tl.program_id(0) * ROWS, count
    if first >= stop:
        return
    rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    # Columns past the last read the last one's weights, and so need no mask.
    lines = (group.to(tl.int64) * OUT + tl.minimum(columns, OUT - 1))[:, None]
    WIDTH: tl.constexpr = DEPTH * BITS // 8
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, DEPTH, TERMS):
        terms = start + tl.arange(0, TERMS)[None, :]
        left = tl.load(inputs + rows * DEPTH + terms, (rows < stop) & (terms < DEPTH), 0.0)
        places = start // (8 // BITS) + tl.arange(0, TERMS * BITS // 8)[None, :]
        packed = tl.load(codes + lines * WIDTH + places, places < WIDTH, 0)
        spans = tl.minimum(start + tl.arange(0, TERMS // SPAN) * SPAN, DEPTH - 1)[None, :]
        scale = _factor(scales, scale_units, lines, spans, DEPTH, GROUP)
        if USES_FP8:
            # Each row's terms get a scale of their own, so no row depends on another.
            floats = left.to(tl.float32)
            step = tl.maximum(tl.max(tl.abs(floats), 1), 1e-30)[:, None] / 448
            narrow, right = (
                (floats / step).to(tl.float8e4nv),
                packed.to(tl.float8e4nv, bitcast=True),
            )
            sums += tl.dot(narrow, tl.trans(right)) * step * tl.trans(scale)
        else:
            values = tl.reshape(
                _values(packed, BITS, IS_FLOAT, CENTER), [COLUMNS, TERMS // SPAN, SPAN]
            )
            if zeros is not None:
                values -= _factor(zeros, None, lines, spans, DEPTH, GROUP)[:, :, None]
            values *= scale[:, :, None]
            if offsets is not None:
                values += _factor(offsets, offset_units, lines, spans, DEPTH, GROUP)[:, :, None]
            weights = tl.reshape(values, [COLUMNS, TERMS]).to(left.dtype)
            sums = tl.dot(left, tl.trans(weights), sums, "ieee")
    if bias is not None:
        sums += tl.load(bias + columns, columns < OUT, 0.0).to(tl.float32)[None, :]
    tl.store(output + rows * OUT + columns[None, :], sums, (rows < stop) & (columns[None, :] < OUT))


@triton.jit
def _factor(
    factors: tl.tensor,
    units: tl.tensor,
    lines: tl.tensor,
    terms: tl.tensor,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    found = tl.load(factors + lines * ((DEPTH + GROUP - 1) // GROUP) + terms // GROUP).to(
        tl.float32
    )
    if units is not None:
        per_line: tl.constexpr = (DEPTH + _UNIT_SPAN - 1) // _UNIT_SPAN
        found *= tl.load(units + lines * per_line + terms // _UNIT_SPAN).to(tl.float32)
    return found


@triton.jit
def _values(
    packed: tl.tensor, BITS: tl.constexpr, IS_FLOAT: tl.constexpr, CENTER: tl.constexpr
) -> tl.tensor:
    """Unpacks codes to float32.

    An FP8 or FP4 code is read as the bits of a float16, which comes out too small by a fixed
    factor.
    """
    codes = packed.to(tl.int32)
    if BITS == 4:
        codes = tl.interleave(codes & 15, codes >> 4)
    if not IS_FLOAT:
        # Set into 2**23's fraction, since a card converts integers slowly.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + CENTER)
    elif BITS == 4:
        halves = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        halves = ((codes & 128) << 8 | (codes & 127) << 7).to(tl.uint16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values
