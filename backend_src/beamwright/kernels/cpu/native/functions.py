"""Elementary functions on vectors."""

from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.memory import ROUNDER
from beamwright.kernels.cpu.native.vectors import (
    LANES,
    Lanes,
    bits_of,
    from_bits,
    maximum,
    multiply_add,
    select,
    splat,
)

FLOAT_MAX = 3.4028234663852886e38
_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06


@helper
def exp(x: Lanes) -> Lanes:
    """Within two units in the last place. Zero below -87, constant above 88; NaN stays NaN."""
    x = select(x > 88.0, 88.0, x)
    rounded = multiply_add(x, _LOG2_E, ROUNDER)
    power = ROUNDER - rounded
    rest = multiply_add(power, _LN2_LOW, multiply_add(power, _LN2_HIGH, x))
    series = multiply_add(multiply_add(rest, 1 / 5040, 1 / 720), rest, 1 / 120)
    series = multiply_add(multiply_add(multiply_add(series, rest, 1 / 24), rest, 1 / 6), rest, 0.5)
    series = multiply_add(multiply_add(series, rest, 1.0), rest, 1.0)
    return select(x < -87.0, 0.0, series * from_bits(bits_of(rounded) + 127 << 23))


@helper
def rough_exp(x: Lanes) -> Lanes:
    """Within 0.011%, for results bound for bfloat16. Zero below -88; `x` is at most 88, or NaN."""
    power = maximum(splat(-127), x * _LOG2_E)
    rounded = power + (ROUNDER + 127)
    rest = power - (rounded - (ROUNDER + 127))
    series = multiply_add(multiply_add(rest, 0.05500893, 0.24221096), rest, 0.69328293)
    return multiply_add(series, rest, 1.0) * from_bits(bits_of(rounded) << 23)


@helper
def nearest(x: Lanes) -> Lanes:
    return x + ROUNDER - ROUNDER


@helper
def lanes_below(count: int) -> int:
    return (1 << min(max(count, 0), LANES)) - 1
