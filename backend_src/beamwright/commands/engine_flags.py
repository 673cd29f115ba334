"""The flags that go into a model repository: the model, the engine and the pipeline."""

import argparse
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from beamwright.commands.flags import not_blank
from beamwright.engine_config import (
    CATALOG_SCORES,
    DEFAULT_MAX_BEAM_WIDTH,
    DTYPES,
    GENERATION_CONFIG_CHOICES,
    KERNEL_CHOICES,
    KV_CACHE_DTYPES,
    QUANTIZATIONS,
    EngineConfig,
)
from beamwright.errors import ConfigError
from beamwright.models.generation_config import is_whisper
from beamwright.triton_backend.repository import PIPELINES, write_repository

_HUB_SECONDS = 5
_COUNTS = {
    "max_batch_size": "sequences in one step; each beam counts as one (default: %(default)s)",
    "max_num_tokens": "tokens in one step; longer prompts go in chunks (default: by device)",
    "max_seq_len": "tokens of prompt and output together (default: what model and cache allow)",
    "max_beam_width": f"(default: {DEFAULT_MAX_BEAM_WIDTH}, or what batch and cache can hold)",
    "max_queue_size": "waiting requests, past which new ones are refused (default: %(default)s)",
    "kv_cache_tokens": "size of the KV cache (default: from free memory)",
    "stream_interval_ms": "the longest that a stream's tokens are gathered (default: %(default)s)",
    "num_draft_tokens": "speculation for requests that do not say (default: %(default)s, off)",
    "lora_cache_bytes": "room for adapters sent or loaded while serving (default: %(default)s)",
    "engines_per_device": "engines that share the threads and memory (default: %(default)s)",
    "tensor_parallel_size": "GPUs, or CPU processes, that hold the model (default: %(default)s)",
    "step_timeout_seconds": "a step that hangs this long stops the engine; 0 never does "
    "(default: %(default)s)",
}
_SWITCHES = {
    "--trust-remote-code": ("trust_remote_code", "run Python code that comes with the model"),
    "--no-cuda-graphs": ("cuda_graphs", "do not replay decode steps as CUDA graphs"),
    "--no-kv-cache-reuse": ("enable_kv_cache_reuse", "turn prefix caching off"),
    "--exclude-input-in-output": ("exclude_input_in_output", "leave the prompt out by default"),
}


def add_repository_flags(parser: argparse.ArgumentParser) -> None:
    """All that goes into a model repository: a flag for each field of EngineConfig, and more."""
    defaults = EngineConfig()
    group = parser.add_argument_group("model and engine")
    for flag, options, text in (
        (
            "model",
            {"type": not_blank, "metavar": "NAME"},
            "a hub name, a folder, or a GGUF file: a path or repo:file",
        ),
        ("dtype", {"choices": DTYPES}, "of the weights and the cache"),
        ("quantization", {"choices": QUANTIZATIONS}, "quantize the weights while they load"),
        ("kv_cache_dtype", {"choices": KV_CACHE_DTYPES}, "int8 halves a 16-bit cache"),
        ("device", {}, "cpu, cuda or cuda:N"),
        ("kernels", {"choices": KERNEL_CHOICES}, "reference is plain, slow torch"),
        (
            "generation_config",
            {"choices": GENERATION_CONFIG_CHOICES},
            "auto fills a request's unset fields with the model's own sampling values",
        ),
        (
            "catalog_scores",
            {"choices": CATALOG_SCORES},
            "renormalized takes probabilities among a catalogue's allowed tokens only",
        ),
    ):
        default = getattr(defaults, flag)
        group.add_argument(
            "--" + flag.replace("_", "-"),
            default=default,
            help=f"{text} (default: {default})",
            **options,
        )
    group.add_argument(
        "--revision",
        type=not_blank,
        metavar="NAME",
        help="a branch, tag or commit of the model on the hub (default: main)",
    )
    for name, text in _COUNTS.items():
        flag = "--" + name.replace("_", "-")
        group.add_argument(flag, type=int, default=getattr(defaults, name), metavar="N", help=text)
    for flag, (name, text) in _SWITCHES.items():
        action = "store_false" if getattr(defaults, name) else "store_true"
        group.add_argument(flag, dest=name, action=action, help=text)
    group.add_argument(
        "--draft-model",
        type=not_blank,
        metavar="NAME",
        help="a smaller model that drafts tokens (default: n-gram lookup)",
    )
    group.add_argument(
        "--lora",
        dest="loras",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="a PEFT adapter, by folder or hub name; may be repeated",
    )
    group.add_argument(
        "--lora-dir",
        type=not_blank,
        metavar="FOLDER",
        help="let callers load adapters from inside this folder, and unload any, while serving",
    )
    group.add_argument(
        "--catalog",
        dest="catalogs",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="items for requests to search: text with one a line, .jsonl or .npy; may be repeated",
    )
    group.add_argument(
        "--logits-processor",
        dest="logits_processors",
        action="append",
        default=[],
        metavar="NAME=MODULE:ATTRIBUTE",
        help="a callable (input_ids, scores) -> scores that requests can name; may be repeated",
    )

    group = parser.add_argument_group("Triton models")
    group.add_argument(
        "--pipeline",
        choices=PIPELINES,
        default="default",
        help="which set of models to serve; a Whisper model gets whisper by itself",
    )
    group.add_argument(
        "--generation-url",
        metavar="HOST:PORT",
        help="with --pipeline disaggregated: the gRPC address of the server that generates "
        "(default: a second engine here)",
    )
    group.add_argument(
        "--no-decoupled",
        dest="decoupled",
        action="store_false",
        help="make every model unary: one response a request, and no streams",
    )


def engine_config_from(arguments: argparse.Namespace) -> EngineConfig:
    settings = {field.name: getattr(arguments, field.name) for field in fields(EngineConfig)}
    loras = _parse_pairs("--lora", "NAME=PATH", arguments.loras)
    # No shell expands the tilde in NAME=~/adapter after a flag.
    settings["loras"] = {name: os.path.expanduser(path) for name, path in loras.items()}
    settings["lora_dir"] = arguments.lora_dir and os.path.expanduser(arguments.lora_dir)
    catalogs = _parse_pairs("--catalog", "NAME=FILE", arguments.catalogs)
    settings["catalogs"] = {name: os.path.expanduser(path) for name, path in catalogs.items()}
    settings["logits_processors"] = _parse_pairs(
        "--logits-processor", "NAME=MODULE:ATTRIBUTE", arguments.logits_processors
    )
    return EngineConfig(**settings)


def with_folders_renamed(config: EngineConfig, rename: Callable[[str], str]) -> EngineConfig:
    """Hub names stay as they are."""

    def renamed(source: str) -> str:
        if os.path.exists(source):
            return rename(source)
        if source.startswith("."):  # No hub name does, and it would mean nothing elsewhere.
            raise ConfigError(f"There is no folder {source}, and no such file.")
        return source

    for name, path in config.catalogs.items():
        if not os.path.isfile(path):
            raise ConfigError(f"Catalogue {name} cannot be loaded: there is no file {path}.")
    if config.lora_dir and not os.path.isdir(config.lora_dir):
        raise ConfigError(f"--lora-dir is {config.lora_dir}, but there is no such folder.")
    return replace(
        config,
        lora_dir=config.lora_dir and rename(config.lora_dir),
        catalogs={name: os.path.abspath(path) for name, path in config.catalogs.items()},
        model=renamed(config.model),
        draft_model=config.draft_model and renamed(config.draft_model),
        loras={name: renamed(path) for name, path in config.loras.items()},
    )


def write_repository_from(arguments: argparse.Namespace, config: EngineConfig, folder: Path) -> str:
    """Returns the pipeline."""
    is_speech = arguments.pipeline == "default" and is_whisper(_config_json(arguments))
    pipeline = "whisper" if is_speech else arguments.pipeline
    write_repository(
        folder,
        config,
        decoupled=arguments.decoupled,
        pipeline=pipeline,
        generation_url=arguments.generation_url,
    )
    return pipeline


def _config_json(arguments: argparse.Namespace) -> dict[str, Any]:
    """Empty if it cannot be had now. Loading the model will then say why."""
    import huggingface_hub as hub

    model, revision = arguments.model, arguments.revision
    with suppress(Exception):
        path: Any = Path(model, "config.json")
        if not os.path.isdir(model):
            path = hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if not path:
            # Unlike a download, this does not try again and again on a machine with no network.
            hub.model_info(model, revision=revision, timeout=_HUB_SECONDS)
            path = hub.hf_hub_download(model, "config.json", revision=revision)
        return dict(json.loads(Path(path).read_bytes()))
    return {}


def _parse_pairs(flag: str, form: str, pairs: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        if not name or not value:
            raise ConfigError(f"{flag} is {pair!r}, but must be {form}.")
        if name in values:
            raise ConfigError(f"{flag} names {name!r} twice.")
        values[name] = value
    return values
