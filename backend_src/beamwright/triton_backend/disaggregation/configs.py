"""The models that stand in for the core: two engines, and the router in front of them."""

import re
from dataclasses import replace

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.triton_backend import model_configs as models
from beamwright.triton_backend import tensors
from beamwright.triton_backend.model_configs import Model

CONTEXT = "context"
GENERATION = "generation"
ROUTERS = ("disaggregated_serving_bls", models.CORE)
"""One router under two names. By the second, it serves every entry point that calls the core."""
MAX_OPEN_TOKENS = 2**18
"""Prompt tokens whose keys and values may be out of the context engine at one time."""
PEER_TIMEOUT_SECONDS = 10

_GENERATION_SETTINGS = ("exclude_input_in_output", "num_draft_tokens", "draft_model")
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})", re.ASCII)


def disaggregated_models(
    config: EngineConfig, decoupled: bool, generation_url: str | None
) -> list[Model]:
    defaults = EngineConfig()
    for_context = {name: getattr(defaults, name) for name in _GENERATION_SETTINGS}
    if generation_url is None:
        config = replace(config, engines_per_device=2 * config.engines_per_device)
        # The context engine answers cancelled requests, so it must know what they include.
        del for_context["exclude_input_in_output"]
        engines = {CONTEXT: replace(config, **for_context), GENERATION: config}
    else:
        check_address(generation_url)
        for name, default in for_context.items():
            if getattr(config, name) != default:
                raise ConfigError(f"{name} acts on generation, so set it on {generation_url}.")
        engines = {CONTEXT: config}
    parameters = {
        "context_model_name": CONTEXT,
        "generation_model_name": GENERATION if generation_url is None else models.CORE,
        "generation_url": generation_url,
        "peer_timeout_seconds": PEER_TIMEOUT_SECONDS,
        "max_open_requests": config.max_queue_size + config.max_batch_size,
        "max_open_tokens": MAX_OPEN_TOKENS,
        "tokenizer_dir": config.model,
        "loras": config.loras,
    }
    inputs, outputs = tensors.CORE_INPUTS, tensors.CORE_OUTPUTS
    return [
        *(models.core(settings, decoupled, name) for name, settings in engines.items()),
        *(
            models.python_model(name, "disaggregated", parameters, inputs, outputs, decoupled)
            for name in ROUTERS
        ),
    ]


def check_address(url: str) -> None:
    match = _ADDRESS.fullmatch(url)
    if match is None or not 0 < int(match["port"]) < 2**16:
        raise ConfigError(f"generation_url is {url!r}, but must be a gRPC address: HOST:PORT.")
