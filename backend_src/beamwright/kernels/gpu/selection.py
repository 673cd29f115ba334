"""Selection without a sort: floats become ordered integer keys, and pivots close in on a rank.

These run inside one program, on a list of keys in global memory that only it uses.
"""

import triton
import triton.language as tl

TILE = tl.constexpr(4096)
NUM_WARPS = 16
KEY_BOUND = tl.constexpr(2**62 - 1)
"""Every key lies strictly between minus this and this."""


@triton.jit
def to_key(value: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float32 does. Both zeros give 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(key.to(tl.int32)).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def append(keys: tl.tensor, size: tl.tensor, tile: tl.tensor, keep: tl.tensor) -> tl.tensor:
    """Writes the kept part of `tile` after the first `size` keys, and returns the new size."""
    flags = keep.to(tl.int32)
    tl.store(keys + size + tl.cumsum(flags, 0) - 1, tile, keep)
    return size + tl.sum(flags)


@triton.jit
def rank_threshold(
    keys: tl.tensor, size: tl.tensor, floor: tl.tensor, rank: tl.tensor
) -> tl.tensor:
    """What the `rank` largest keys reach, ties included; `floor` if no more than those reach it."""
    low, high, count = _range_and_total(keys, size, floor, 0.0, 1.0, False)
    high = tl.where(count > rank, high, low)
    threshold = _search(keys, size, low, high, rank, 0.0, 1.0, False)
    return tl.where(count > rank, threshold, floor)


@triton.jit
def mass_threshold(
    keys: tl.tensor,
    size: tl.tensor,
    floor: tl.tensor,
    share: tl.tensor,
    unlisted_mass: tl.tensor,
    largest: tl.tensor,
    temperature: tl.tensor,
) -> tl.tensor:
    """What the fewest largest logits reach that hold `share` of the mass from `floor` up."""
    low, high, mass = _range_and_total(keys, size, floor, largest, temperature, True)
    needed = share * (mass + unlisted_mass)
    return _search(keys, size, low, high, needed, largest, temperature, True)


@triton.jit
def _measure(
    tile: tl.tensor, largest: tl.tensor, temperature: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """What each key counts for: its softmax weight, or 1."""
    if BY_MASS:
        measure = tl.exp((from_key(tile) - largest) / temperature)
    else:
        measure = tl.full([TILE], 1, tl.int32)
    return measure


@triton.jit
def _range_and_total(
    keys: tl.tensor,
    size: tl.tensor,
    floor: tl.tensor,
    largest: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The least, the greatest and the total measure of the keys from `floor` up."""
    low = tl.full([TILE], KEY_BOUND, tl.int64)
    high = -low
    total = tl.zeros([TILE], tl.float32 if BY_MASS else tl.int32)
    for start in range(0, size, TILE):
        places = start + tl.arange(0, TILE)
        tile = tl.load(keys + places, places < size, 0)
        counted = (places < size) & (tile >= floor)
        low = tl.where(counted & (tile < low), tile, low)
        high = tl.where(counted & (tile > high), tile, high)
        total += tl.where(counted, _measure(tile, largest, temperature, BY_MASS), 0)
    return tl.min(low), tl.max(high), tl.sum(total)


@triton.jit
def _search(
    keys: tl.tensor,
    size: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    needed: tl.tensor,
    largest: tl.tensor,
    temperature: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """Raises `low` while the keys from it up still measure `needed`. A pass quarters the range."""
    while low < high:
        step = (high - low + 3) // 4
        first = tl.zeros([TILE], tl.float32 if BY_MASS else tl.int32)
        second, third = first, first
        for start in range(0, size, TILE):
            places = start + tl.arange(0, TILE)
            tile = tl.load(keys + places, places < size, 0)
            measure = tl.where(places < size, _measure(tile, largest, temperature, BY_MASS), 0)
            first += tl.where(tile >= (low + step).to(tile.dtype), measure, 0)
            second += tl.where(tile >= (low + 2 * step).to(tile.dtype), measure, 0)
            third += tl.where(tile >= (low + 3 * step).to(tile.dtype), measure, 0)
        at_first, at_second, at_third = tl.sum(first), tl.sum(second), tl.sum(third)
        low += tl.where(at_first >= needed, step, 0)
        low += tl.where(at_second >= needed, step, 0)
        low += tl.where(at_third >= needed, step, 0)
        high = tl.where(at_third >= needed, high, tl.minimum(high, low + step - 1))
        # An exact hit already parts the keys, wherever between two of them it lies.
        exact = (at_first == needed) | (at_second == needed) | (at_third == needed)
        high = tl.where(exact, low, high)
    return low
