"""One call of the quantized product for each layout and shape that a model has."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from beamwright.kernels.quantized import Quantized
from beamwright.models.weight_registry import Weights
from beamwright.models.weights.projections import Head

_SAMPLE_ROWS = 37


class QuantizedShape(NamedTuple):
    sample: Quantized
    """A few of its rows, on the CPU."""
    outputs: int
    has_bias: bool = False
    is_head: bool = False
    is_experts: bool = False


def quantized_shapes(weights: Weights) -> tuple[QuantizedShape, ...]:
    """The shapes of weights in the GPU kernel set, which holds them as they were given."""
    shapes = {}

    def add(weight: Any, *traits: bool) -> None:
        if (
            isinstance(weight, Quantized)
            and (key := (weight.layout, weight.shape, traits)) not in shapes
        ):
            sample = weight.rows(slice(_SAMPLE_ROWS)).to(torch.device("cpu"))
            shapes[key] = QuantizedShape(sample, weight.shape[0], *traits)

    for projection in dict.fromkeys(part.projection for part in weights.parts.values()):
        held = projection.linear.read()
        for piece in held if isinstance(held, list) else [held]:
            add(piece, projection.bias is not None, isinstance(projection, Head))
    for experts in weights.experts.values():
        if experts.is_quantized:
            add(experts.packed.map(itemgetter(0)), False, False, True)
    return tuple(shapes.values())


def quantized_trials(shape: QuantizedShape, normal: Callable[..., Tensor]) -> Iterator[Any]:
    """Inputs are scaled so that no result's standard deviation passes 1 / 2."""
    sample, outputs = shape.sample, shape.outputs
    weight = sample.rows(torch.arange(outputs) % sample.shape[0])
    size = 2 * float(sample.dequantize().norm(dim=1).max()) or 1.0
    for rows in (5, 70):
        inputs = normal(rows, sample.shape[1]) / size
        if shape.is_experts:
            experts = weight.map(lambda plane: torch.stack([plane, plane, plane.flip(0)]))
            starts = torch.tensor([0, 2, 2, rows], dtype=torch.int32)
            yield "grouped_product", (inputs, experts, starts, outputs)
        else:
            bias = normal(outputs) if shape.has_bias else None
            dtype = torch.float32 if shape.is_head else inputs.dtype
            yield "quantized_product", (inputs, weight, bias, dtype)
