"""Reads an adapter from `lora_weights` and `lora_config`, in TensorRT-LLM's layout."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from beamwright.models.lora.adapter import LAYER_PATH
from beamwright.models.weights.projections import Part

_Q, _K, _V = "q_proj", "k_proj", "v_proj"
_MERGED_MLP = "gate_up_proj"
_MODULES: Mapping[int, Sequence[Sequence[str]]] = {
    0: [[_Q, _K, _V], ["qkv_proj"], ["c_attn"], ["query_key_value"]],
    1: [[_Q]],
    2: [[_K]],
    3: [[_V]],
    4: [["o_proj"], ["out_proj"], ["attn.c_proj"], ["dense"]],
    # Upstream's converter gives 5 to the layer that feeds the activation and 7 to its multiplier,
    # although the table in its documentation has them the other way round.
    5: [["gate_proj"], [_MERGED_MLP], ["c_fc"], ["dense_h_to_4h"], ["fc1"]],
    6: [["down_proj"], ["mlp.c_proj"], ["dense_4h_to_h"], ["fc2"]],
    7: [["up_proj"]],
}
"""For each module id, the layers it may mean. A list of several shares A and splits B."""


class WireLayout:
    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts = parts
        by_ending: dict[tuple[int, str], str] = {}
        for name in parts:
            if (path := LAYER_PATH.search(name)) and "expert" not in name:
                layer, words = int(path["layer"]), path["module"].split(".")
                by_ending[layer, words[-1]] = name
                by_ending[layer, ".".join(words[-2:]).removeprefix("self_")] = name
        self._targets = {
            (module, layer): [by_ending[layer, ending] for ending in endings]
            for layer in {layer for layer, _ in by_ending}
            for module, choices in _MODULES.items()
            for endings in choices
            if all((layer, ending) in by_ending for ending in endings)
        }

    def read(self, weights: np.ndarray, config: np.ndarray) -> dict[str, tuple[Tensor, Tensor]]:
        """A and B by layer name. Senders have put the scale in B."""
        if config.shape != (len(weights), 3):
            raise ValueError(
                f"lora_config has shape {list(config.shape)}, but must be [{len(weights)}, 3]: "
                "a module id, a layer and a rank for each row of lora_weights."
            )
        matrices = {}
        for index, (row, entry) in enumerate(zip(weights, config, strict=True)):
            for name, pair in self._read_row(index, torch.from_numpy(row), *entry.tolist()):
                if name in matrices:
                    raise ValueError(f"row {index} of lora_config adapts {name} a second time.")
                matrices[name] = pair
        return matrices

    def _read_row(
        self, index: int, row: Tensor, module: int, layer: int, rank: int
    ) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
        names = self._targets.get((module, layer))
        if names is None or rank < 1:
            served = sorted({module for module, _ in self._targets})
            raise ValueError(
                f"row {index} of lora_config is {[module, layer, rank]}, but must be a module id "
                f"of {served}, one of the model's layers, and a rank from 1 up."
            )
        widths = [self._parts[name].shape[0] for name in names]
        middle = rank * self._parts[names[0]].shape[1]
        end = middle + rank * sum(widths)
        if len(row) < end or row[end:].any():
            raise ValueError(
                f"row {index} of lora_weights must hold {end} values and then only zeros, "
                f"to adapt {names[0]} at rank {rank}. DoRA's magnitudes are not served."
            )
        down, up = row[:middle].view(rank, -1), row[middle:end].view(-1, rank)
        if names[0].endswith(_MERGED_MLP):
            # Upstream keeps the two halves in the other order.
            up = up.roll(len(up) // 2, 0)
        return zip(names, ((down, share) for share in up.split(widths)), strict=True)
