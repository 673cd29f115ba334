"""FP8 weights with a scale for each block, as DeepSeek's and Qwen's have, or for each tensor."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.quantized import Quantized
from beamwright.models.weights.formats.stored import Stored, by_row, layers_with, require, span_of


def check(settings: Mapping[str, Any]) -> None:
    require("FP8", "fmt", settings.get("fmt"), (None, "e4m3"))
    require("FP8", "expert_dtype", settings.get("expert_dtype"), (None, "fp8"))


def find(names: Collection[str], settings: Mapping[str, Any]) -> Iterator[Stored]:
    read = partial(read_fp8, settings.get("weight_block_size") or (None, None))
    # In spite of its name, the first also multiplies.
    for suffix in ("_scale_inv", "_scale"):
        for weight in layers_with(names, suffix):
            if weight in names:
                yield Stored(weight, {"weight": weight, "scale": weight + suffix}, read)


def read_fp8(block: Sequence[int | None], weight: Tensor, scale: Tensor) -> Quantized:
    require("FP8", "weights' type", weight.dtype, (torch.float8_e4m3fn,))
    scales = by_row(scale, weight.shape, block[:1])
    group = span_of(weight.shape[-1], scales.shape[-1], block[1:])
    return Quantized("fp8", weight.view(torch.uint8), group, scales)
