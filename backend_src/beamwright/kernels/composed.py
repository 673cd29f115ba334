"""Linear layers made of a kernel set's own, for weights that no single kernel takes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.interface import Linear, ModelKernels
from beamwright.kernels.quantized import Quantized, can_join, join


def linear_for(
    kernels: ModelKernels, weights: Sequence[Any], bias: Tensor | None, dtype: torch.dtype
) -> Linear:
    """One layer with the outputs of all `weights`, each a tensor or `Quantized`, side by side."""
    if all(isinstance(weight, Tensor) for weight in weights):
        weight = torch.cat(list(weights)) if len(weights) > 1 else weights[0].contiguous()
        return kernels.prepare_linear(weight, bias)
    if not all(isinstance(weight, Quantized) for weight in weights) or not can_join(weights):
        return JoinedLinear(kernels, weights, bias, dtype)
    joined = join(weights) if len(weights) > 1 else weights[0]
    linear = kernels.prepare_linear(replace(joined, order=None), bias, dtype)
    return linear if joined.order is None else ReorderedLinear(linear, joined.order)


class JoinedLinear:
    """Layers of different layouts on one input, as when a GGUF file has more bits for values."""

    def __init__(
        self, kernels: ModelKernels, weights: Sequence[Any], bias: Tensor | None, dtype: torch.dtype
    ) -> None:
        runs = [list(run) for _, run in groupby(weights, _run_key)]
        widths = [sum(weight.shape[0] for weight in run) for run in runs]
        *self.starts, self.out_features = accumulate(widths, initial=0)
        self.in_features, self._widths = weights[0].shape[1], widths
        self.pieces: list[Any] = [
            linear_for(kernels, run, own, dtype)
            for run, own in zip(runs, self._biases(bias), strict=True)
        ]

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.cat([piece(inputs) for piece in self.pieces], 1)

    def float32(self, inputs: Tensor) -> Tensor:
        return torch.cat([piece.float32(inputs) for piece in self.pieces], 1)

    def read_rows(self, rows: Tensor) -> Tensor:
        every = (torch.arange(width, device=rows.device) for width in self._widths)
        return torch.cat([piece.read_rows(next(every)) for piece in self.pieces])[rows]

    def read(self) -> list[Any]:
        return [piece.read() for piece in self.pieces]

    def assign(self, weight: list[Any], bias: Tensor | None) -> None:
        for piece, *own in zip(self.pieces, weight, self._biases(bias), strict=True):
            piece.assign(*own)

    def _biases(self, bias: Tensor | None) -> Sequence[Tensor | None]:
        return [None] * len(self._widths) if bias is None else bias.split(self._widths)


def _run_key(weight: Tensor | Quantized) -> Any:
    if isinstance(weight, Tensor):
        return None
    return weight.layout if weight.order is None else id(weight)


class ReorderedLinear:
    """For GPTQ's activation order, which groups inputs that are not neighbours."""

    def __init__(self, linear: Linear, order: Tensor) -> None:
        self._linear, self._order = linear, order
        self.read, self.assign = linear.read, linear.assign

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._linear(inputs.index_select(1, self._order))

    def float32(self, inputs: Tensor) -> Tensor:
        return self._linear.float32(inputs.index_select(1, self._order))

    def read_rows(self, rows: Tensor) -> Tensor:
        return self._linear.read_rows(rows).index_select(1, self._order.argsort())
