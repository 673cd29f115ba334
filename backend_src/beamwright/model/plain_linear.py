"""A linear layer on the weight as it is, for kernel sets that have no layout of their own."""

from torch import Tensor
from torch.nn import functional


class PlainLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self._weight, self._bias)

    def float32(self, inputs: Tensor) -> Tensor:
        return self(inputs).float()

    def read_rows(self, rows: Tensor) -> Tensor:
        return functional.embedding(rows, self._weight)

    def assign(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight.copy_(weight)
        if self._bias is not None and bias is not None:
            self._bias.copy_(bias)
