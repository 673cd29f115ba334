"""AutoAWQ's GEMM format: words of eight codes along the outputs, the even ones first."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.quantized import Quantized, split_nibbles
from beamwright.models.weights.formats.stored import Stored, integers, layers_with, require, span_of


def check(settings: Mapping[str, Any]) -> None:
    require("AWQ", "bits", settings.get("bits", settings.get("w_bit", 4)), (4,))
    version = settings.get("version") or settings.get("format") or "gemm"
    require("AWQ", "version", version.lower(), ("gemm",))


def find(names: Collection[str], settings: Mapping[str, Any]) -> Iterator[Stored]:
    if scaled := next(layers_with(names, ".act.scales"), None):
        raise ValueError(f"AWQ's scaled activations, as in {scaled}, are not served.")
    for layer in layers_with(names, ".qweight"):
        parts = {key: f"{layer}.{key}" for key in ("qweight", "qzeros", "scales")}
        yield Stored(f"{layer}.weight", parts, _read, has_inputs_first=True)


def _read(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Quantized:
    group = span_of(len(qweight), len(scales))
    return integers(_unpack(qweight).T, 4, group, scales.T, _unpack(qzeros).T, None)


def _unpack(words: Tensor) -> Tensor:
    return split_nibbles(words.view(torch.uint8)).unflatten(1, (-1, 2, 4)).mT.flatten(1)
