"""GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it: words of codes along the inputs."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.quantized import Quantized, split_nibbles
from beamwright.models.weights.formats.stored import Stored, integers, layers_with, require, span_of


def check(settings: Mapping[str, Any]) -> None:
    for own in (settings, *(settings.get("dynamic") or {}).values()):
        require("GPTQ", "bits", own.get("bits", settings.get("bits")), (4, 8))
    require("GPTQ", "checkpoint_format", _format(settings), ("gptq", "gptq_v2"))
    require("GPTQ", "pack_dtype", settings.get("pack_dtype"), (None, "int32"))
    for name in ("rotation", "adapter"):
        require("GPTQ", name, settings.get(name), (None,))


def find(names: Collection[str], settings: Mapping[str, Any]) -> Iterator[Stored]:
    for layer in layers_with(names, ".qweight"):
        parts = {key: f"{layer}.{key}" for key in ("qweight", "qzeros", "scales", "g_idx")}
        yield Stored(f"{layer}.weight", parts, partial(_read, settings), has_inputs_first=True)


def _format(settings: Mapping[str, Any]) -> str:
    stated = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    return "marlin" if settings.get("is_marlin_format") else stated


def _read(
    settings: Mapping[str, Any],
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
) -> Quantized:
    # Layers may differ in their bits, which the number of zeros in a word shows.
    bits = 32 * qzeros.shape[1] // qweight.shape[1]
    require("GPTQ", "bits", bits, (4, 8))
    codes, zeros = (words.contiguous().view(torch.uint8) for words in (qweight.T, qzeros))
    if bits == 4:
        codes, zeros = split_nibbles(codes), split_nibbles(zeros)
    if _format(settings) == "gptq":  # The first format stores each zero less one.
        zeros = zeros + 1 & 2**bits - 1
    is_symmetric = settings.get("sym", True) and bool((zeros == 2 ** (bits - 1)).all())
    group = span_of(codes.shape[1], len(scales), [settings.get("group_size")])
    return integers(codes, bits, group, scales.T, None if is_symmetric else zeros.T, g_idx)
