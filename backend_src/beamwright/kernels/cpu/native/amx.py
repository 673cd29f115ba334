"""Bfloat16 products on Intel's matrix unit, which reads the panels of `tiles` as they are.

Registers 0 to 3 hold the sums of up to 32 rows by a panel, 4 and 5 the rows, 6 and 7 the panel.
"""

from functools import cache
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.pointers import Floats, Values, intrinsic, prefetch
from beamwright.kernels.cpu.native.tiles import PANEL
from beamwright.kernels.cpu.native.vectors import FEATURES, INT64, LANES

ROWS = 2 * LANES
_LINE = 2 * PANEL
IS_COMPILED = "+amx-bf16" in FEATURES


def can_multiply(dtype: torch.dtype, depth: int) -> bool:
    """The answer ignores the number of rows, so that a row's sums do not depend on its batch."""
    return IS_COMPILED and dtype == torch.bfloat16 and not depth % LANES and _is_permitted()


@cache
def _is_permitted() -> bool:
    """Linux faults on these instructions in a process that has not asked for them."""
    return torch.cpu._init_amx()


def _emit(builder: Any, lines: tuple[str, ...], *operands: Any) -> None:
    if IS_COMPILED:
        binding.initialize_native_asmparser()
        signature = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
        builder.asm(signature, "\n".join(lines), "r," * len(operands) + "~{memory}", operands, True)


def _instructions(*lines: str) -> Any:
    """A function of a pointer, `$0`, and the bytes between its rows, `$1`."""

    def run(_: Any, pointer: Any, stride: Any) -> Any:
        return types.none(pointer, types.int64), lambda _, builder, __, args: _emit(
            builder, lines, *args
        )

    return intrinsic(run)


def _half(left: int, right: int, rows: int) -> tuple[Any, Any, Any]:
    """Starts, adds to and stores the sums of 16 rows."""
    products = (
        f"tdpbf16ps %tmm{6 + at}, %tmm{rows}, %tmm{to}" for at, to in enumerate((left, right))
    )
    return (
        _instructions(f"tileloadd ($0,$1), %tmm{left}", f"tileloadd 64($0,$1), %tmm{right}"),
        _instructions(f"tileloadd ($0,$1), %tmm{rows}", *products),
        _instructions(f"tilestored %tmm{left}, ($0,$1)", f"tilestored %tmm{right}, 64($0,$1)"),
    )


_start_upper, _add_upper, _store_upper = _half(0, 1, rows=4)
_start_lower, _add_lower, _store_lower = _half(2, 3, rows=5)
_load_panel = _instructions("tileloadd ($0,$1), %tmm6", "tileloadd 64($0,$1), %tmm7")


@intrinsic
def _configure(_: Any, heights: Any) -> Any:
    """`heights` has a byte for each register. All are 64 bytes wide."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        settings, widths = cgutils.alloca_once(builder, INT64, 8), 0x0040_0040_0040_0040
        for at, word in enumerate([*map(INT64, (1, 0, widths, widths, 0, 0)), args[0], INT64(0)]):
            builder.store(word, builder.gep(settings, [INT64(at)]))
        _emit(builder, ("ldtilecfg ($0)",), settings)

    return types.none(types.int64), emit


@helper
def set_rows(count: int) -> None:
    upper, lower = min(count, LANES), max(count - LANES, 1)
    _configure(upper * 0x0001_0000_0101 + lower * 0x0100_0101_0000 + (LANES * 0x0101 << 48))


@helper
def multiply_rows(
    count: int, depth: int, rows: Values, panel: Values, initial: Floats, sums: Floats, ahead: Any
) -> None:
    """As `multiply_tile`, after `set_rows(count)`. Every row starts from the same `initial`."""
    has_lower, (next_lines, pace) = count > LANES, ahead
    _start_upper(initial, 0)
    _start_lower(initial, 0)
    for word in range(0, depth, LANES):
        _load_panel(panel + word * _LINE, 2 * _LINE)
        _add_upper(rows + 2 * word, 4 * depth)
        if has_lower:
            _add_lower(rows + 2 * (LANES * depth + word), 4 * depth)
        for at in range(word * pace, (word + LANES) * pace, PANEL):
            prefetch(next_lines + at)
    _store_upper(sums, 4 * PANEL)
    _store_lower(sums + LANES * PANEL, 4 * PANEL)
