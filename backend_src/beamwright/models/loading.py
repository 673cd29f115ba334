"""Reads a checkpoint into transformers' own model: a tensor at a time, and without its towers."""

import copy
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from safetensors import safe_open
from transformers import GenerationConfig, PreTrainedModel
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.pytorch_utils import Conv1D

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.gguf_files import is_gguf, open_gguf
from beamwright.kernels.collectives import ALONE, Ranks
from beamwright.kernels.quantized import Kind
from beamwright.models.support import auto_class_for, failures_as, read_supported_config
from beamwright.models.weights.formats import (
    forget_quantization,
    gguf,
    quantization_settings,
    read_quantized,
    reorders_inputs,
)
from beamwright.models.weights.formats.stored import InFile
from beamwright.models.weights.quantizing import quantizing
from beamwright.models.weights.sharding.layers import connect_layers
from beamwright.models.weights.sharding.plan import ShardingPlan
from beamwright.models.weights.sharding.reading import reading_shares

_WHILE_LOADING = {"HF_DEACTIVATE_ASYNC_LOAD": "1", "USE_HUB_KERNELS": "0"}
"""Without these, transformers reads far ahead of what it converts, and fetches kernels
from the hub.
"""
_MEDIA = re.compile("vision|visual|audio|sound|image|video|vq")
_BRIDGE = re.compile("(projector|connector|embed_vision|embed_audio)$")


@dataclass(frozen=True)
class LoadedModel:
    module: Any
    quantization: Kind | None = None
    """What its weights were quantized to here, as opposed to in the checkpoint."""
    sharding: ShardingPlan = field(default_factory=lambda: ShardingPlan(None, ALONE))

    def local_name(self, name: str) -> str:
        """A vision-language model also takes the names of its language model on its own."""
        module = self.module
        is_alone = (
            module.config.is_encoder_decoder or module.config.get_text_config() is module.config
        )
        if is_alone or not name.startswith("model."):
            return name
        path = f"{decoder_path(module)}."
        return name if name.startswith(path) else path + name.removeprefix("model.")


def decoder_path(model: Any) -> str:
    decoder = model.get_decoder()
    return next(name for name, module in model.named_modules() if module is decoder)


def check_divisible(config: EngineConfig) -> None:
    """Refuses a `tensor_parallel_size` that the model rules out, before any weight is fetched."""
    model_config = read_supported_config(config.model, config.trust_remote_code, config.revision)
    with failures_as(f"Cannot serve {config.model}"), _environment(_WHILE_LOADING):
        outline, _ = _outline(config, model_config)
        can_cut_inputs = not reorders_inputs(quantization_settings(model_config))
        ShardingPlan(outline, Ranks(0, config.tensor_parallel_size), can_cut_inputs)


def load_model(
    config: EngineConfig,
    model_config: Any,
    device: torch.device,
    dtype: torch.dtype,
    is_draft: bool = False,
    ranks: Ranks = ALONE,
) -> LoadedModel:
    file = open_gguf(config.model, config.revision) if is_gguf(config.model) else None
    scheme, model_config = quantization_settings(model_config), copy.deepcopy(model_config)
    forget_quantization(model_config)
    kind: Any = None if config.quantization == "none" else config.quantization

    @contextmanager
    def tensors_for(model: Any, files: list[str], mapping: Any) -> Iterator[Any]:
        with ExitStack() as stack:
            if kind:
                stack.enter_context(quantizing(model, kind))
            if file:
                tensors = gguf.read_gguf(file, model)
            else:
                stored = {name: each for path in files for name, each in _open(path, stack).items()}
                tensors = read_quantized(stored, scheme, _transposed(model))
            yield stack.enter_context(reading_shares(model, sharding, tensors, mapping, bool(kind)))

    with failures_as(f"Cannot load model {config.model}"), _environment(_WHILE_LOADING):
        if file:
            gguf.check_types(file)
        if kind and (scheme or (file and gguf.is_quantized(file))):
            if not is_draft:
                raise ValueError(f"quantization is {kind}, but its weights are quantized already.")
            kind = None
        outline, towers = _outline(config, model_config)
        sharding = ShardingPlan(outline, ranks, can_cut_inputs=not reorders_inputs(scheme))
        module, report = _lean_class(type(outline), towers, device, tensors_for).from_pretrained(
            None if file else config.model,
            state_dict={} if file else None,
            revision=config.revision,
            config=model_config,
            generation_config=GenerationConfig(),  # CheckpointDefaults reads the checkpoint's.
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
            use_kernels=False,
            output_loading_info=True,
        )
        module.__class__ = type(outline)
        module.to(device).requires_grad_(False)
        if file:
            gguf.scale_rope(file, module)
    if report["missing_keys"]:
        # transformers fills these with random numbers.
        raise ConfigError(
            f"Cannot load model {config.model}: its checkpoint lacks {min(report['missing_keys'])}."
        )
    for part in module.modules():
        # Dynamic RoPE changes only past the model's limit, but waits for the device to find out.
        if getattr(part, "rope_type", None) == "dynamic":
            part.rope_type = "default"
    connect_layers(module, sharding)
    return LoadedModel(module, kind, sharding)


def _outline(config: EngineConfig, model_config: Any) -> tuple[Any, list[str]]:
    """The model with no weights and no towers, and where those were."""
    model_config = copy.deepcopy(model_config)
    forget_quantization(model_config)
    with torch.device("meta"):
        outline = auto_class_for(model_config).from_config(
            model_config,
            attn_implementation="eager",
            trust_remote_code=config.trust_remote_code,
            **_code_revision(config, model_config),
        )
    _remove(outline, towers := _find_towers(outline))
    return outline, towers


def _remove(model: Any, paths: list[str]) -> None:
    for path in paths:
        parent, _, name = path.rpartition(".")
        setattr(model.get_submodule(parent), name, None)


@contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _code_revision(config: EngineConfig, model_config: Any) -> dict[str, str | None]:
    is_remote = not type(model_config).__module__.startswith("transformers.")
    return {"code_revision": config.revision} if is_remote else {}


def _lean_class(
    stock: Any, towers: list[str], device: torch.device, tensors_for: Callable[..., Any]
) -> Any:
    def __init__(model: Any, *arguments: Any, **named: Any) -> None:
        stock.__init__(model, *arguments, **named)
        _remove(model, towers)
        skipped = {rf"(^|\.){path.rpartition('.')[2]}\." for path in towers}
        model._keys_to_ignore_on_load_unexpected = {
            *model._keys_to_ignore_on_load_unexpected,
            *skipped,
        }

    def read_weights(model: Any, _: Any, files: list[str], settings: Any) -> Any:
        with tensors_for(model, files, settings.weight_mapping) as tensors:
            settings = replace(settings, device_map={"": device})
            report, _ = convert_and_load_state_dict_in_model(model, tensors, settings, None)
        for name in [*report.conversion_errors, *(name for name, *_ in report.mismatched_keys)]:
            raise ValueError(
                f"its checkpoint lacks a part of {name}, or has it in another shape or format."
            )
        return report, None

    members = {"__init__": __init__, "_load_pretrained_model": staticmethod(read_weights)}
    return type(stock.__name__, (stock,), {"__module__": stock.__module__, **members})


def _open(file: str, stack: ExitStack) -> dict[str, Any]:
    """A mapped file would stay resident beside the weights made of it, so it is read instead."""
    if not file.endswith(".safetensors"):
        return torch.load(file, "cpu", weights_only=True)
    reader = stack.enter_context(safe_open(file, "pt", backend="pread"))
    return {name: InFile(file, name, reader.get_slice(name)) for name in reader.keys()}  # noqa: SIM118


def _transposed(model: Any) -> set[str]:
    """The ends of the names of GPT-2's weights, which are `[in, out]`."""
    paths = (path for path, module in model.named_modules() if isinstance(module, Conv1D))
    return {f"{path.removeprefix(f'{model.base_model_prefix}.')}.weight" for path in paths}


def _find_towers(model: Any) -> list[str]:
    """The towers' names, with those of the layers that lead from them to the language model."""
    config, decoder = model.config, set(model.get_decoder().modules())
    others = [type(getattr(config, name)) for name in config.sub_configs if _MEDIA.search(name)]
    towers: list[str] = []
    for path, module in model.named_modules() if others else ():
        is_tower = isinstance(module, PreTrainedModel) and type(module.config) in others
        is_bridge = _BRIDGE.search(path) and module not in decoder
        if (is_tower or is_bridge) and not any(path.startswith(f"{tower}.") for tower in towers):
            towers.append(path)
    return towers
