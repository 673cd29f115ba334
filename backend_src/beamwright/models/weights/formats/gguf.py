"""A GGUF file's tensors, under the names and in the order that transformers has them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamwright.gguf_files import GgufModel, TensorPlace, gguf_library
from beamwright.kernels.quantized import Quantized
from beamwright.models.weights.formats.ggml_blocks import BLOCK_READERS
from beamwright.models.weights.formats.stored import Deferred, as_tensor
from beamwright.models.weights.shard import Cut

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EXPERTS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_ROPE_FACTORS = "rope_freqs.weight"


def check_types(file: GgufModel) -> None:
    for name, place in file.tensors.items():
        if place.type not in (*_FLOATS, *BLOCK_READERS):
            raise ValueError(
                f"{name} is {place.type}, but the GGUF types served are "
                f"{', '.join((*_FLOATS, *BLOCK_READERS))}."
            )


def is_quantized(file: GgufModel) -> bool:
    return any(place.type in BLOCK_READERS for place in file.tensors.values())


def read_gguf(file: GgufModel, model: Any) -> dict[str, Deferred]:
    gguf, config = gguf_library(), model.config
    architecture = next(
        key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture
    )
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    found, unused = {}, file.tensors.keys() - {_ROPE_FACTORS}
    for name in model.state_dict():
        path, _, last = name.rpartition(".")
        if last in _EXPERTS:
            layer = name.split(".")[2]
            sources = [f"blk.{layer}.ffn_{part}_exps.weight" for part in _EXPERTS[last]]
        else:
            sources = [f"{names.get_name(path)}.{last}"]
        if file.tensors.keys() >= set(sources):
            places = [file.tensors[source] for source in sources]
            found[name] = Deferred(partial(_read_joined, places, _undoing(file, name, config)))
            unused -= set(sources)
    if unused:
        raise ValueError(f"it has {min(unused)}, for which a {config.model_type} has no place.")
    return found


def scale_rope(file: GgufModel, model: Any) -> None:
    """Llama 3's long-context scaling is stored as a divisor for each frequency."""
    if place := file.tensors.get(_ROPE_FACTORS):
        rotary = model.get_decoder().rotary_emb
        rotary.inv_freq = rotary.inv_freq / read_tensor(place).to(rotary.inv_freq)


def read_tensor(place: TensorPlace) -> Any:
    """A tensor or `Quantized`. A mapped file would stay resident, so it is read."""
    raw = np.fromfile(place.file, np.uint8, place.size, offset=place.offset)
    return _decode(place, _in_blocks(place, raw))


def _read_share(place: TensorPlace, cut: Cut) -> Any:
    """Reads one rank's share. None if the cut goes through a block."""
    blocks = _in_blocks(place, np.memmap(place.file, np.uint8, "c", place.offset, (place.size,)))
    own = cut.of_packed(blocks, cut.axis) if blocks.shape[cut.axis] > 1 else None
    return None if own is None else _decode(place, own)


def _in_blocks(place: TensorPlace, raw: np.ndarray) -> Tensor:
    gguf = gguf_library()
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[place.type]]
    return torch.from_numpy(raw).view(*place.shape[:-1], -1, block_bytes)


def _decode(place: TensorPlace, blocks: Tensor) -> Any:
    if place.type in _FLOATS:
        return blocks.flatten(-2).view(_FLOATS[place.type])
    weight = BLOCK_READERS[place.type](blocks.flatten(0, -2))
    return weight.map(lambda plane: plane.reshape(*blocks.shape[:-2], -1))


def _read_joined(
    places: list[TensorPlace], undo: Callable[[Tensor], Tensor], cut: Cut | None
) -> Tensor:
    shares: list[Any] = [_read_share(place, cut) for place in places] if cut else [None]
    is_cut = all(each is not None for each in shares)
    parts = [
        as_tensor(each.map(undo), torch.float32) if isinstance(each, Quantized) else undo(each)
        for each in (shares if is_cut else map(read_tensor, places))
    ]
    joined = torch.cat(parts, -2) if len(parts) > 1 else parts[0]
    return cut.of(joined) if cut and not is_cut else joined


def _undoing(file: GgufModel, name: str, config: Any) -> Callable[[Tensor], Tensor]:
    """Reverses what llama.cpp's converter did to a tensor."""
    if file.architecture == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
        # Its RoPE turns neighbours, where transformers' pairs the halves of a head.
        pairs = -1, config.head_dim // 2, 2
        return lambda rows: rows.unflatten(0, pairs).transpose(1, 2).flatten(0, 2)
    if file.architecture.startswith("gemma") and name.endswith("norm.weight"):
        return lambda weight: weight - 1
    return lambda tensor: tensor
