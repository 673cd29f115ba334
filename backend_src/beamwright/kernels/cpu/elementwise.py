"""The fused norm and activation."""

import math

import torch
from torch import Tensor

from beamwright.kernels.cpu.native.compiler import helper
from beamwright.kernels.cpu.native.functions import exp
from beamwright.kernels.cpu.native.launch import Kernel
from beamwright.kernels.cpu.native.memory import load, store
from beamwright.kernels.cpu.native.pointers import Values
from beamwright.kernels.cpu.native.threads import share
from beamwright.kernels.cpu.native.vectors import LANES, lane_sum, multiply_add, splat


def add_rms_norm(update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    output = torch.empty_like(residual)
    norm_kernel.run(residual.numel(), residual, *residual.shape, update, weight, epsilon, output)
    return output


def silu_gate(gate_up: Tensor) -> Tensor:
    output = gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
    gate_kernel.run(gate_up.numel(), gate_up, *output.shape, output)
    return output


@Kernel
def norm_kernel(
    part: int,
    parts: int,
    residual: Values,
    tokens: int,
    width: int,
    update: Values,
    weight: Values,
    epsilon: float,
    output: Values,
) -> None:
    for token in share(tokens, part, parts):
        row = residual + token * width
        if update:
            for at in range(0, width, LANES):
                change = load(update + token * width + at, width - at)
                store(row + at, width - at, load(row + at, width - at) + change)
        _normalize(row, width, weight, epsilon, output + token * width)


@Kernel
def head_norm_kernel(
    part: int,
    parts: int,
    qkv: Values,
    tokens: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    query_weight: Values,
    key_weight: Values,
    epsilon: float,
) -> None:
    for token in share(tokens, part, parts):
        for head in range(heads + kv_heads):
            row = qkv + (token * (heads + 2 * kv_heads) + head) * head_dim
            _normalize(row, head_dim, query_weight if head < heads else key_weight, epsilon, row)


@helper
def _normalize(row: Values, width: int, weight: Values, epsilon: float, output: Values) -> None:
    squares = splat(0)
    for at in range(0, width, LANES):
        values = load(row + at, width - at)
        squares = multiply_add(values, values, squares)
    scale = 1 / math.sqrt(lane_sum(squares) / width + epsilon)
    for at in range(0, width, LANES):
        left = width - at
        store(output + at, left, load(row + at, left) * scale * load(weight + at, left))


@Kernel
def gate_kernel(
    part: int, parts: int, gate_up: Values, tokens: int, width: int, output: Values
) -> None:
    for token in share(tokens, part, parts):
        gates = gate_up + 2 * token * width
        for at in range(0, width, LANES):
            gate, up = load(gates + at, width - at), load(gates + width + at, width - at)
            store(output + token * width + at, width - at, gate / (1 + exp(0 - gate)) * up)
