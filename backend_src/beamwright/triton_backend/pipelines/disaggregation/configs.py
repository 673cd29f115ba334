"""The models of the pipeline: two cores behind a router, which stands where the core does."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.triton_backend.config import model_configs as models
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.config.model_configs import Model
from beamwright.triton_backend.config.parameters import read_parameters
from beamwright.triton_backend.wire.phases import IS_CANCELLED, PAYLOAD

CONTEXT = "context"
GENERATION = "generation"
ROUTER = "disaggregated_serving_bls"

_SPECULATION: dict[str, Any] = {"num_draft_tokens": 0, "draft_model": None}
_ADDRESS = re.compile(r"(https://)?(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    """The parameters in the router's config."""

    context_model_name: str = CONTEXT
    generation_model_name: str = GENERATION
    generation_url: str = ""
    peer_timeout_seconds: int = 10
    max_open_requests: int = 4096
    max_open_tokens: int = 2**16
    """Prompt tokens whose keys and values may be outside the context engine at one time."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if isinstance(value, int) and value < 1:
                raise ConfigError(f"{name} is {value}, but must be an integer from 1 up.")
        if self.generation_url:
            _check_address(self.generation_url)

    @classmethod
    def read(cls, model_config: Mapping[str, Any]) -> Self:
        kinds = {spec.name: type(spec.default) for spec in fields(cls)}
        return cls(**read_parameters(model_config, kinds))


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


def _check_address(url: str) -> None:
    match = _ADDRESS.fullmatch(url)
    if match is None or not 0 < int(match["port"]) < 2**16:
        raise ConfigError(
            f"generation_url is {url!r}, but must be a gRPC address: [https://]HOST:PORT."
        )


def _check_remote(config: EngineConfig, url: str) -> None:
    _check_address(url)
    for name in (*_SPECULATION, "exclude_input_in_output"):
        if getattr(config, name):
            raise ConfigError(f"{name} acts on generation, so set it on the server at {url}.")


def _router(config: EngineConfig, decoupled: bool, generation_url: str | None) -> Model:
    settings = RouterSettings(
        generation_model_name=models.CORE if generation_url else GENERATION,
        generation_url=generation_url or "",
        max_open_requests=config.max_queue_size + config.max_batch_size,
        max_open_tokens=max(RouterSettings.max_open_tokens, config.kv_cache_tokens or 0),
    )
    inputs = [spec for spec in tensors.CORE_INPUTS if spec.name != PAYLOAD]
    return models.python_model(
        ROUTER, "disaggregated", asdict(settings), inputs, tensors.UNSPLIT_CORE_OUTPUTS, decoupled
    )
