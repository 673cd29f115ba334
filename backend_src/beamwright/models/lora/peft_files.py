"""Reads an adapter as PEFT saves it."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import regex
import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import cached_file

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

_PATTERN_SECONDS = 1
_MATRIX_KEY = re.compile(r"base_model\.model\.(?P<layer>.+)\.lora_[AB]\.weight")
_UNSERVED_OPTIONS = (
    *("use_dora", "modules_to_save", "lora_bias", "trainable_token_indices", "target_parameters"),
    *("layer_replication", "alora_invocation_tokens", "use_qalora", "use_bdlora", "arrow_config"),
    *("kasa_config", "monteclora_config"),
)
_SERVED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # PiSSA, OLoRA, LoftQ and their kin also change the model's own weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


def read_peft_adapter(source: str) -> dict[str, tuple[Tensor, Tensor]]:
    """A and scaled B by layer name, from a folder or a hub name."""
    options = _read_options(source)
    _check_options(options)
    path = _find(source, WEIGHTS_FILE, "adapter_model.bin")
    is_pickle = path.endswith(".bin")
    state = (
        torch.load(path, map_location="cpu", weights_only=True) if is_pickle else load_file(path)
    )
    matrices = {}
    for layer in _layers_of(state):
        down, up = (_matrix(state, f"base_model.model.{layer}.lora_{side}.weight") for side in "AB")
        matrices[layer] = down, up * _scale(options, layer, rank=len(down))
    return matrices


def _read_options(source: str) -> Any:
    if source.startswith(("/", ".")) and not Path(source).is_dir():
        raise ValueError("it is not a folder.")
    path = Path(_find(source, CONFIG_FILE))
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"its {path.name} is not JSON: {error}.") from error


def _find(source: str, *names: str) -> str:
    for name in names:
        if path := cached_file(source, name, _raise_exceptions_for_missing_entries=False):
            return path
    raise ValueError(f"it has no {' or '.join(names)}.")


def _check_options(options: Any) -> None:
    if not isinstance(options, dict) or "peft_type" not in options:
        raise ValueError("its adapter_config.json is not one that PEFT wrote.")
    for name, served in _SERVED_VALUES.items():
        if options.get(name, served[0]) not in served:
            raise ValueError(f"its {name} is {options[name]!r}, which is not served.")
    for name in _UNSERVED_OPTIONS:
        if options.get(name):
            raise ValueError(f"it sets {name}, and only plain LoRA is served.")


def _layers_of(state: Mapping[str, Tensor]) -> list[str]:
    layers = set()
    for key in state:
        match = _MATRIX_KEY.fullmatch(key)
        if not match:
            raise ValueError(f"it holds {key}, which is not a linear layer's LoRA matrix.")
        layers.add(match["layer"])
    if not layers:
        raise ValueError("it holds no LoRA matrices.")
    return sorted(layers)


def _matrix(state: Mapping[str, Tensor], key: str) -> Tensor:
    if key not in state or state[key].ndim != 2 or not state[key].numel():
        raise ValueError(f"it lacks the matrix {key}.")
    return state[key].detach().to(torch.float32, copy=True)  # The file may be mapped.


def _scale(options: Mapping[str, Any], layer: str, rank: int) -> float:
    """The rank is the matrices' own, so `rank_pattern` needs no reading."""
    patterns = options.get("alpha_pattern") or {}
    matches = (alpha for key, alpha in patterns.items() if _is_named_by(key, layer))
    alpha = next(matches, options.get("lora_alpha"))
    if not isinstance(alpha, int | float):
        raise ValueError(f"its lora_alpha is {alpha!r}, but must be a number.")
    return alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


def _is_named_by(pattern: str, layer: str) -> bool:
    """Unlike `re`, this lets the engine's thread run meanwhile, and gives up."""
    whole = rf"(.*\.)?({pattern})"
    try:
        return bool(regex.fullmatch(whole, layer, concurrent=True, timeout=_PATTERN_SECONDS))
    except (regex.error, TimeoutError) as error:
        raise ValueError(f"its alpha_pattern {pattern[:100]!r} fails: {error}.") from error
