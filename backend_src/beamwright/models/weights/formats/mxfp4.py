"""gpt-oss's experts: blocks of 32 E2M1 values, each with a power of two."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.quantized import Quantized
from beamwright.models.weights.formats.stored import Stored, layers_with


def check(settings: Mapping[str, Any]) -> None:
    """MXFP4 has no variants, so there is nothing to refuse."""


def find(names: Collection[str], settings: Mapping[str, Any]) -> Iterator[Stored]:
    for weight in layers_with(names, "_blocks"):
        parts = {key: f"{weight}_{key}" for key in ("blocks", "scales")}
        yield Stored(weight, parts, _read, is_transposed=True)


def _read(blocks: Tensor, scales: Tensor) -> Quantized:
    """A scale is a biased exponent, as bfloat16 has above its seven bits of fraction."""
    return Quantized("fp4", blocks.flatten(-2), 32, (scales.short() << 7).view(torch.bfloat16))
