"""The models of the pipeline: two cores behind a router, which stands where the core does."""

import re
from dataclasses import replace

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.triton_backend import model_configs as models
from beamwright.triton_backend import tensors
from beamwright.triton_backend.disaggregation.phases import IS_CANCELLED, PAYLOAD
from beamwright.triton_backend.model_configs import Model

CONTEXT = "context"
GENERATION = "generation"
ROUTER = "disaggregated_serving_bls"
PEER_TIMEOUT_SECONDS = 10
MAX_OPEN_TOKENS = 2**16
"""Prompt tokens whose keys and values may be outside the context engine at one time."""

_SPECULATION = {"num_draft_tokens": 0, "draft_model": None}
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})", re.ASCII)


def disaggregated_models(
    config: EngineConfig, decoupled: bool, generation_url: str | None = None
) -> list[Model]:
    if generation_url is None:
        config = replace(config, engines_per_device=2 * config.engines_per_device)
        generation = [models.core(config, decoupled, GENERATION)]
    else:
        _check_remote(config, generation_url)
        generation = []
    context_inputs = [*tensors.CORE_INPUTS, IS_CANCELLED]
    outputs = models.same_names(tensors.OUTPUTS)
    steps = models.text_steps(tensors.FORWARDED_INPUTS, outputs, core=ROUTER)
    return [
        models.core(replace(config, **_SPECULATION), decoupled, CONTEXT, context_inputs),
        *generation,
        _router(config, decoupled, generation_url),
        models.ensemble(tensors.TEXT_INPUTS, tensors.OUTPUTS, steps),
        models.bls(config, decoupled, "tensorrt_llm_bls", core=ROUTER),
        models.bls(config, False, "tensorrt_llm_bls_unary", core=ROUTER),
        models.preprocessing(config),
        models.postprocessing(config),
    ]


def check_address(url: str) -> None:
    match = _ADDRESS.fullmatch(url)
    if match is None or not 0 < int(match["port"]) < 2**16:
        raise ConfigError(f"generation_url is {url!r}, but must be a gRPC address: HOST:PORT.")


def _check_remote(config: EngineConfig, url: str) -> None:
    check_address(url)
    for name in (*_SPECULATION, "exclude_input_in_output"):
        if getattr(config, name):
            raise ConfigError(f"{name} acts on generation, so set it on the server at {url}.")


def _router(config: EngineConfig, decoupled: bool, generation_url: str | None) -> Model:
    parameters = {
        "context_model_name": CONTEXT,
        "generation_model_name": GENERATION if generation_url is None else models.CORE,
        "generation_url": generation_url,
        "peer_timeout_seconds": PEER_TIMEOUT_SECONDS,
        "max_open_requests": config.max_queue_size + config.max_batch_size,
        "max_open_tokens": max(MAX_OPEN_TOKENS, config.kv_cache_tokens or 0),
    }
    inputs = [spec for spec in tensors.CORE_INPUTS if spec.name != PAYLOAD]
    return models.python_model(
        ROUTER, "disaggregated", parameters, inputs, tensors.OUTPUTS, decoupled
    )
