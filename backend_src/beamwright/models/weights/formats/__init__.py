"""The quantized formats that a config's `quantization_config` can name. GGUF has no such config.

A format is a module with `check(settings)`, which refuses what it cannot read, and
`find(names, settings)`, which gives a `Stored` for each quantized weight.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from beamwright.models.weights.formats import awq, compressed, fp8, gptq, mxfp4
from beamwright.models.weights.formats.stored import Deferred, InFile, Stored, as_tensor, mapped
from beamwright.models.weights.shard import Cut

_FORMATS: dict[str, Any] = {
    "awq": awq,
    "compressed-tensors": compressed,
    "fp8": fp8,
    "gptq": gptq,
    "mxfp4": mxfp4,
}
_KEYS = ("quantization_config", "compression_config")
"""The second is compressed-tensors' older name."""
_SCALED_TYPES = ("I8", "F8_E4M3", "F8_E5M2")
_PACKED_ENDINGS = (".qweight", ".weight_packed")


def quantization_settings(config: Any) -> dict[str, Any] | None:
    holders = config, getattr(config, "text_config", None)
    return next(filter(None, (getattr(each, key, None) for each in holders for key in _KEYS)), None)


def forget_quantization(config: Any) -> None:
    """Removes the quantization config, so that transformers does not use its own quantizers."""
    for each in (config, getattr(config, "text_config", None)):
        for key in _KEYS:
            if hasattr(each, key):
                delattr(each, key)


def check_quantization(config: Any) -> None:
    if settings := quantization_settings(config):
        _format_of(settings).check(settings)


def reorders_inputs(settings: Mapping[str, Any] | None) -> bool:
    """GPTQ's activation order, which groups inputs that different ranks would have."""
    if not settings:
        return False
    groups = (settings.get("config_groups") or {}).values()
    orders = [(group.get("weights") or {}).get("actorder") for group in groups]
    orders += [own.get("desc_act") for own in (settings, *(settings.get("dynamic") or {}).values())]
    return any(order in (True, "group", "dynamic") for order in orders)


def read_quantized(
    tensors: Mapping[str, Any], settings: Mapping[str, Any] | None, transposed: set[str]
) -> dict[str, Any]:
    """`tensors`, with each quantized weight's several in the place of the plain one.

    `transposed` has the names of the weights that the model wants as `[in, out]`.
    """
    found, others = {}, dict(tensors)
    for stored in _format_of(settings).find(tensors.keys(), settings) if settings else ():
        parts = {key: others.pop(name) for key, name in stored.parts.items() if name in others}
        is_transposed = stored.is_transposed or any(map(stored.name.endswith, transposed))
        found[stored.name] = Deferred(partial(_read, stored, parts, is_transposed))
    for name, tensor in others.items():
        is_scaled = isinstance(tensor, InFile) and tensor.handle.get_dtype() in _SCALED_TYPES
        if (is_scaled and (settings or name.endswith("weight"))) or name.endswith(_PACKED_ENDINGS):
            lack = "scale for it" if settings else "quantization_config"
            raise ValueError(f"{name} is quantized, but its checkpoint has no {lack}.")
    return others | found


def _read(stored: Stored, parts: Mapping[str, Any], is_transposed: bool, cut: Cut | None) -> Tensor:
    try:
        held = {key: mapped(part) if cut else part[...] for key, part in parts.items()}
        shares = cut and stored.cut_parts(held, cut)
        weight = as_tensor(stored.read(**(shares or held)), torch.float32, is_transposed)
        return cut.of(weight) if cut and not shares else weight
    except (TypeError, RuntimeError, IndexError, StopIteration) as error:
        raise ValueError(
            f"the quantized parts of {stored.name} are missing or do not fit."
        ) from error


def _format_of(settings: Mapping[str, Any]) -> Any:
    method = settings.get("quant_method") or (
        "bitsandbytes" if "load_in_8bit" in settings else None
    )
    if str(method).lower() not in _FORMATS:
        raise ValueError(
            f"its weights are quantized with {method or 'no quant_method'}, but the methods "
            f"served are {', '.join(_FORMATS)} and GGUF."
        )
    return _FORMATS[str(method).lower()]
