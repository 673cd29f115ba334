"""ggml's block types. Each is read from uint8 `[blocks, bytes]`, as one row a block."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from beamwright.kernels.quantized import Quantized, join_nibbles


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks each `run` bytes in ggml's order: the lowest field of every byte, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (packed.unflatten(1, (-1, 1, run)) >> shifts & 2**bits - 1).flatten(1)


def _half(packed: Tensor) -> Tensor:
    return packed.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _q8_0(blocks: Tensor) -> Quantized:
    return Quantized("int8", blocks[:, 2:] ^ 128, 32, _half(blocks[:, :2]))


def _plain(blocks: Tensor, bits: int, has_minimum: bool) -> Quantized:
    """Q4_0 to Q5_1. Without a minimum the codes are centred, and with one they count from it."""
    scales, codes = _half(blocks[:, :2]), _fields(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= _fields(blocks[:, -20:-16], 1, 1) << 4
    if not has_minimum:
        if bits == 4:
            return Quantized("int4", join_nibbles(codes), 32, scales)
        return Quantized("int8", codes + 112, 32, scales)
    minimum = _half(blocks[:, 2:4])
    if bits == 4:
        return Quantized("int4", join_nibbles(codes), 32, scales, offsets=minimum)
    return Quantized("int8", codes + 128, 32, scales, offsets=minimum)


def _with_minimums(
    codes: Tensor, bits: int, scales: Tensor, lows: Tensor, units: Tensor
) -> Quantized:
    return Quantized(
        "int4" if bits == 4 else "int8",
        join_nibbles(codes) if bits == 4 else codes + 128,
        codes.shape[1] // scales.shape[1],
        scales.to(torch.int8),
        offsets=-lows.to(torch.int8),
        scale_units=_half(units[:, :2]),
        offset_units=_half(units[:, 2:]),
    )


def _q2_k(blocks: Tensor) -> Quantized:
    factors, codes, units = blocks.split([16, 64, 4], 1)
    return _with_minimums(_fields(codes, 2, 32), 4, factors & 15, factors >> 4, units)


def _q3_k(blocks: Tensor) -> Quantized:
    high, low, scale_low, scale_high, unit = blocks.split([32, 64, 8, 4, 2], 1)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32) << 2
    scales = (_fields(scale_low, 4, 8) | _fields(scale_high, 2, 4) << 4).to(torch.int8) - 32
    return Quantized("int4", join_nibbles(codes + 4), 16, scales, scale_units=_half(unit))


def _q4_or_q5_k(blocks: Tensor, bits: int) -> Quantized:
    codes = _fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 1, 32) << 4
    # Six bits each. The last four have their low bits in `rest`, and their top two above the first.
    scales, lows, rest = blocks[:, 4:16].split(4, 1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], 1)
    lows = torch.cat([lows & 63, rest >> 4 | lows >> 6 << 4], 1)
    return _with_minimums(codes, bits, scales, lows, blocks[:, :4])


def _q6_k(blocks: Tensor) -> Quantized:
    low, high, scales, unit = blocks.split([128, 64, 16, 2], 1)
    codes = _fields(low, 4, 64) | _fields(high, 2, 32) << 4
    return Quantized(
        "int8", codes + 96, 16, scales.clone().view(torch.int8), scale_units=_half(unit)
    )


BLOCK_READERS: dict[str, Callable[[Tensor], Quantized]] = {
    "Q8_0": _q8_0,
    "Q4_0": partial(_plain, bits=4, has_minimum=False),
    "Q4_1": partial(_plain, bits=4, has_minimum=True),
    "Q5_0": partial(_plain, bits=5, has_minimum=False),
    "Q5_1": partial(_plain, bits=5, has_minimum=True),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_or_q5_k, bits=4),
    "Q5_K": partial(_q4_or_q5_k, bits=5),
    "Q6_K": _q6_k,
}
