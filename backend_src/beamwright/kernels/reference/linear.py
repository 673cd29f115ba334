"""Linear layers on the weight as it is, for kernel sets that have no layout of their own."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from beamwright.kernels.quantized import Quantized, row_chunks


class PlainLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self._weight, self._bias)

    def float32(self, inputs: Tensor) -> Tensor:
        if inputs.is_cuda and inputs.dtype != torch.float32:
            # cuBLAS then returns its float32 sums, with no copy of the weight. Only CUDA has this.
            product = torch.mm(inputs, self._weight.T, out_dtype=torch.float32)
        else:
            product = inputs.float() @ self._weight.float().T
        return product if self._bias is None else product.add_(self._bias)

    def read_rows(self, rows: Tensor) -> Tensor:
        return functional.embedding(rows, self._weight)

    def read(self) -> Tensor:
        return self._weight

    def assign(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight.copy_(weight)
        if self._bias is not None and bias is not None:
            self._bias.copy_(bias)


def quantized_product(
    inputs: Tensor, weight: Quantized, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`F.linear`, with a result of `dtype`. Only a few of the weight's rows are ever unpacked."""
    floats = inputs.float()
    output = torch.cat(
        [floats @ weight.rows(each).dequantize().T for each in row_chunks(weight)], 1
    )
    return (output if bias is None else output + bias).to(dtype)


class QuantizedLinear:
    def __init__(
        self,
        weight: Quantized,
        bias: Tensor | None,
        dtype: torch.dtype,
        product: Callable[..., Tensor] = quantized_product,
    ) -> None:
        self._weight, self._bias = weight.map(Tensor.contiguous), bias
        self._dtype, self._product = dtype, product

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._product(inputs, self._weight, self._bias, inputs.dtype)

    def float32(self, inputs: Tensor) -> Tensor:
        return self._product(inputs, self._weight, self._bias, torch.float32)

    def read_rows(self, rows: Tensor) -> Tensor:
        return self._weight.rows(rows).dequantize(self._dtype)

    def read(self) -> Quantized:
        return self._weight

    def assign(self, weight: Quantized, bias: Tensor | None) -> None:
        self._weight.copy_(weight)
        if self._bias is not None and bias is not None:
            self._bias.copy_(bias)
