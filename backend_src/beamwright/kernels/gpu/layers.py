"""The fused norm and activation of a Llama layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from beamwright.kernels.gpu.launch import dense, kernel, launch, program_index

TILE = tl.constexpr(1024)


def add_rms_norm(update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    tokens, hidden = residual.shape
    output = torch.empty_like(residual)
    padded = triton.next_power_of_2(hidden)
    warps = min(max(padded // 256, 1), 16)
    tensors = (residual, update, *dense(weight), output)
    launch(_add_rms_norm, (tokens,), *tensors, float(epsilon), hidden, padded, num_warps=warps)
    return output


def silu_gate(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(tokens, width)
    launch(_silu_gate, (tokens, triton.cdiv(width, TILE.value)), gate_up, output, width)
    return output


@kernel(vectorized=("residual", "update", "weight", "output"))
def _add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    dims = tl.arange(0, PADDED)
    places, real = program_index(0) * HIDDEN + dims, dims < HIDDEN
    hidden = tl.load(residual + places, real, 0.0).to(tl.float32)
    if update is not None:
        hidden += tl.load(update + places, real, 0.0).to(tl.float32)
        rounded = hidden.to(residual.dtype.element_ty)
        tl.store(residual + places, rounded, real)
        hidden = rounded.to(tl.float32)
    normed = hidden * tl.rsqrt(tl.sum(hidden * hidden) / HIDDEN + epsilon)
    tl.store(output + places, normed * tl.load(weight + dims, real, 0.0).to(tl.float32), real)


@kernel(vectorized=("gate_up", "output", "width"))
def _silu_gate(gate_up: tl.tensor, output: tl.tensor, width: tl.tensor) -> None:
    row_start = program_index(0) * width
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)
    real = dims < width
    gate = tl.load(gate_up + 2 * row_start + dims, real, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * row_start + width + dims, real, 0.0).to(tl.float32)
    tl.store(output + row_start + dims, gate / (1 + tl.exp(-gate)) * up, real)
