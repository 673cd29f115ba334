"""The products of all experts in one launch. Only the device knows how many rows each has."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from beamwright.kernels.gpu.attention import find_tile
from beamwright.kernels.gpu.launch import dense, kernel, launch
from beamwright.kernels.gpu.quantized import FEW_ROWS, quantized_product
from beamwright.kernels.quantized import Quantized


def grouped_product(inputs: Tensor, packed: Tensor | Quantized, starts: Tensor, out: int) -> Tensor:
    if isinstance(packed, Quantized):
        return quantized_product(inputs, packed, None, inputs.dtype, starts)
    (count, depth), groups = inputs.shape, len(packed)
    rows = FEW_ROWS if count <= FEW_ROWS * groups else 64
    columns, terms = (64, 16) if inputs.dtype == torch.float32 else (128, 64)
    output, grid = inputs.new_empty(count, out), (count // rows + groups, triton.cdiv(out, columns))
    tensors = (*dense(inputs, packed, starts), output)
    launch(_multiply_groups, grid, *tensors, groups, out, depth, rows, columns, terms, num_stages=3)
    return output


@kernel(vectorized=("inputs", "weights", "output"))
def _multiply_groups(
    inputs: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    output: tl.tensor,
    groups: tl.tensor,
    OUT: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TERMS: tl.constexpr,
) -> None:
    group, offset = find_tile(starts, groups, 1, ROWS, False)
    first, stop = tl.load(starts + group) + offset, tl.load(starts + group + 1)
    if first >= stop:
        return
    rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    weights += group.to(tl.int64) * OUT * DEPTH + columns[:, None] * DEPTH
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, DEPTH, TERMS):
        terms = start + tl.arange(0, TERMS)[None, :]
        left = tl.load(inputs + rows * DEPTH + terms, (rows < stop) & (terms < DEPTH), 0.0)
        right = tl.load(weights + terms, (columns[:, None] < OUT) & (terms < DEPTH), 0.0)
        sums = tl.dot(left, tl.trans(right), sums, "ieee")
    tl.store(output + rows * OUT + columns[None, :], sums, (rows < stop) & (columns[None, :] < OUT))
