"""compressed-tensors, as llm-compressor writes it: 8- and 4-bit integers, and FP8."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from beamwright.extras import import_extra
from beamwright.kernels.quantized import Quantized
from beamwright.models.weights.formats.fp8 import read_fp8
from beamwright.models.weights.formats.stored import (
    Stored,
    by_row,
    integers,
    layers_with,
    require,
    span_of,
)

_require = partial(require, "compressed-tensors")
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_PARTS = ("packed", "shape", "scale", "zero_point", "g_idx")


def check(settings: Mapping[str, Any]) -> None:
    groups = (settings.get("config_groups") or {}).values()
    if groups:
        _require("format", settings.get("format"), (*_FORMATS, "mixed-precision"))
    sparsity = (settings.get("sparsity_config") or {}).get("format")
    _require("sparsity format", sparsity, (None, "dense"))
    if settings.get("transform_config"):
        raise ValueError("its compressed-tensors transform_config is set, but must be empty.")
    for group in groups:
        _require("format", group.get("format"), (None, *_FORMATS))
    for weights in _schemes(settings):
        scheme = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        _require("weight type", scheme, ("int4", "int8", "float8"))
        strategies = None, "tensor", "channel", "group", "block"
        _require("weight strategy", weights.get("strategy"), strategies)
    if settings.get("format") in ("pack-quantized", "mixed-precision"):
        _library()


def find(names: Collection[str], settings: Mapping[str, Any]) -> Iterator[Stored]:
    for layer in layers_with(names, ".weight_scale"):
        parts = {key: f"{layer}.weight_{key}" for key in _PARTS} | {"weight": f"{layer}.weight"}
        yield Stored(f"{layer}.weight", parts, partial(_read, _schemes(settings)))


def _schemes(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def _library() -> Any:
    return import_extra("compressed_tensors.compressors", "A packed compressed-tensors checkpoint")


def _read(
    schemes: list[Mapping[str, Any]],
    scale: Tensor,
    weight: Any = None,
    packed: Any = None,
    shape: Any = None,
    zero_point: Tensor | None = None,
    g_idx: Tensor | None = None,
) -> Quantized:
    """Its tensors' shapes show which of the `schemes` a layer has."""
    block = next(filter(None, (each.get("block_structure") for each in schemes)), (None, None))
    bits = 8
    if packed is not None:
        unpack, shape = _library().unpack_from_int32, torch.Size(shape.tolist())
        bits = 4 if 4 * packed.shape[-1] < shape[-1] else 8
        weight = unpack(packed, bits, shape)
        if zero_point is not None and zero_point.dtype == torch.int32:
            zero_point = unpack(zero_point, bits, scale.shape, packed_dim=0)
    elif weight is None or weight.dtype != torch.int8:
        if zero_point is not None and zero_point.float().any():
            raise ValueError("its FP8 weights have zero points, which are not served.")
        if weight is None:
            raise TypeError("It has neither a weight nor a packed one.")
        return read_fp8(block, weight, scale)
    center, scales = 2 ** (bits - 1), by_row(scale, weight.shape, block[:1])
    widths = [block[1], *(each.get("group_size") for each in schemes)]
    group = span_of(weight.shape[-1], scales.shape[-1], widths)
    zeros = (
        None if zero_point is None else by_row(zero_point, weight.shape, block[:1]).short() + center
    )
    groups = g_idx if g_idx is not None and g_idx.min() >= 0 else None
    return integers(weight.view(torch.uint8) + center, bits, group, scales, zeros, groups)
