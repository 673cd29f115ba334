"""Layers that keep a state of fixed size: a short convolution, and a linear recurrence.

Both go a token at a time, so a result does not depend on how a prompt was split into steps.
"""

from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.functions import exp
from beamwright.kernels.cpu.native.launch import InPlace, Kernel
from beamwright.kernels.cpu.native.memory import clear, load, store
from beamwright.kernels.cpu.native.pointers import (
    Floats,
    Ints,
    Longs,
    Values,
    local_floats,
    prefetch,
)
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.vectors import LANES, multiply_add, splat
from beamwright.kernels.interface import StateBatch

_STRIP = 2 * LANES
"""Columns of a state that go through all the tokens together, and stay in level 1."""


def causal_conv(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, batch: StateBatch
) -> Tensor:
    # A copy, since one token may replace the state that another still reads.
    before, output = states.index_select(0, batch.reads.clamp(min=0)), torch.empty_like(inputs)
    indices = batch.query_starts, batch.owners, batch.reads, batch.writes
    _convolve.run(
        inputs.numel() * len(weight),
        *(inputs, weight, bias, len(inputs), *weight.shape, *indices),
        *(before, InPlace(states), states.stride(0), output),
    )
    return output


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    rates: Tensor | None,
    beta: Tensor | None,
    states: Tensor,
    batch: StateBatch,
) -> Tensor:
    output = value.new_empty(value.shape)
    _scan.run(
        value.numel() * key.shape[2],
        *(query, key, value, decay, rates, beta, *key.shape[1:], *value.shape[1:], decay.shape[2]),
        *(batch.query_starts, batch.reads, batch.writes, len(batch.reads)),
        *(InPlace(states), states.stride(0), output),
    )
    return output


@Kernel
def _convolve(
    part: int,
    parts: int,
    inputs: Values,
    weight: Values,
    bias: Values,
    tokens: int,
    taps: int,
    width: int,
    query_starts: Ints,
    owners: Longs,
    reads: Longs,
    writes: Longs,
    before: Floats,
    states: Floats,
    slot_stride: int,
    output: Values,
) -> None:
    for token in share(tokens, part, parts):
        owner, target = owners[token], writes[token]
        offset, has_state = token - query_starts[owner], reads[owner] >= 0
        kept, after = before + (owner * (taps - 1) + offset) * width, states + target * slot_stride
        for at in range(0, width, LANES):
            left = width - at
            total = load(bias + at, left) if bias else splat(0)
            for tap in range(taps):
                back = taps - 1 - tap
                if back <= offset:
                    seen = load(inputs + (token - back) * width + at, left)
                else:
                    seen = load(kept + tap * width + at, left) if has_state else splat(0)
                total = multiply_add(seen, load(weight + tap * width + at, left), total)
                if tap and target >= 0:
                    store(after + (tap - 1) * width + at, left, seen)
            store(output + token * width + at, left, total)


@Kernel
def _scan(
    part: int,
    parts: int,
    query: Floats,
    key: Floats,
    value: Floats,
    decay: Floats,
    rates: Floats,
    beta: Floats,
    key_heads: int,
    key_dim: int,
    heads: int,
    value_dim: int,
    decay_dim: int,
    query_starts: Ints,
    reads: Longs,
    writes: Longs,
    sequences: int,
    states: Floats,
    slot_stride: int,
    output: Floats,
) -> None:
    strip, rescale = local_floats(key_dim * _STRIP), local_floats(key_dim + LANES)
    size, held = key_dim * value_dim, (strip, _STRIP)
    for job in range(part, sequences * heads, parts):
        sequence, head = divmod(job, heads)
        stored = states + reads[sequence] * slot_stride + head * size
        # Strips read it out of order, which the processor's own prefetcher does not follow.
        for at in range(0, size if reads[sequence] >= 0 else 0, LANES):
            prefetch(stored + at)
        for column in range(0, value_dim, _STRIP):
            left, source = value_dim - column, (stored + column, value_dim)
            if reads[sequence] < 0:
                clear(strip, key_dim * _STRIP)
                source = held
            for token in range(query_starts[sequence], query_starts[sequence + 1]):
                entry, place = token * heads + head, head * size + column
                by_key, by_value = (
                    entry // (heads // key_heads) * key_dim,
                    entry * value_dim + column,
                )
                written = states + writes[token] * slot_stride + place, value_dim
                target = written if writes[token] >= 0 else held
                if rates:
                    _decay_state(
                        source, target, rates + place, value_dim, decay + by_value, key_dim, left
                    )
                    source = target
                for row in range(0, key_dim, LANES):
                    logs = splat(0 if rates else decay[entry])
                    if decay_dim > 1 and not rates:
                        logs = load(decay + entry * key_dim + row, key_dim - row)
                    store(rescale + row, LANES, exp(logs))
                update = _load_strip(value + by_value, left)
                if beta:
                    low, high = _read_state(source, key + by_key, rescale, key_dim, left)
                    update = (update[0] - low) * beta[entry], (update[1] - high) * beta[entry]
                vectors = query + by_key, key + by_key, rescale
                result = _advance(source, target, vectors, update, key_dim, left)
                _store_strip(output + by_value, left, result)
                source = target


@helper
def _load_strip(source: Floats, left: int) -> Any:
    return load(source, left), load(source + LANES, left - LANES)


@helper
def _store_strip(target: Floats, left: int, strip: Any) -> None:
    store(target, left, strip[0])
    store(target + LANES, left - LANES, strip[1])


@helper
def _decay_state(
    source: Any, target: Any, rates: Floats, stride: int, steps: Floats, rows: int, left: int
) -> None:
    """Mamba's decay, which differs for every element. A state is a (pointer, stride) pair."""
    low_steps, high_steps = _load_strip(steps, left)
    for row in range(rows):
        low, high = _load_strip(source[0] + row * source[1], left)
        low_rates, high_rates = _load_strip(rates + row * stride, left)
        faded = low * exp(low_rates * low_steps), high * exp(high_rates * high_steps)
        _store_strip(target[0] + row * target[1], left, faded)


@helper
def _read_state(source: Any, key: Floats, rescale: Floats, rows: int, left: int) -> Any:
    """key @ the faded state."""
    low, high = splat(0), splat(0)
    for row in range(rows):
        factor, line = key[row] * rescale[row], _load_strip(source[0] + row * source[1], left)
        low, high = multiply_add(line[0], factor, low), multiply_add(line[1], factor, high)
    return low, high


@helper
def _advance(source: Any, target: Any, vectors: Any, update: Any, rows: int, left: int) -> Any:
    """Writes the next state, and returns query @ it."""
    (query, key, rescale), low, high = vectors, splat(0), splat(0)
    for row in range(rows):
        line = _load_strip(source[0] + row * source[1], left)
        first = multiply_add(update[0], key[row], line[0] * rescale[row])
        second = multiply_add(update[1], key[row], line[1] * rescale[row])
        low, high = multiply_add(first, query[row], low), multiply_add(second, query[row], high)
        _store_strip(target[0] + row * target[1], left, (first, second))
    return low, high
