"""The engine's one door to the model: load it, size its cache, and run steps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from beamwright.engine_config import BLOCK_SIZE, EngineConfig
from beamwright.errors import ConfigError
from beamwright.kernels import load_kernels
from beamwright.model.hardware import choose_device, choose_dtype, free_bytes
from beamwright.model.kv_cache import KVCache, count_blocks, shape_of_block
from beamwright.model.loading import load_model
from beamwright.model.step_inputs import upload, upload_step
from beamwright.model.stock import StockNetwork
from beamwright.model.support import failures_as, longest_sequence, read_supported_config
from beamwright.model.survey import survey_attention
from beamwright.sampling_config import SamplingConfig
from beamwright.scheduling.step_plan import StepPlan

_DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_CACHE_SHARE = {"cpu": 0.25, "cuda": 0.75}
"""Of the memory left by the weights. The rest is for activations, logits and other programs."""


class ModelRunner:
    def __init__(self, config: EngineConfig) -> None:
        model_config = read_supported_config(config.model, config.trust_remote_code)
        longest = _check_length(config, longest_sequence(model_config.get_text_config()))
        self.device = choose_device(config.device)
        self.dtype = choose_dtype(config.dtype, self.device, model_config)
        self.kernels = load_kernels(self.device, config.kernels)
        self.max_num_tokens = config.max_num_tokens or max(
            _DEFAULT_STEP_TOKENS[self.device.type], config.max_batch_size
        )
        loaded = load_model(config, model_config, self.device, self.dtype)
        model = loaded.module
        self.eos_token_ids = loaded.eos_token_ids
        self.vocab_size, self.hidden_size = model.get_input_embeddings().weight.shape
        with failures_as(f"Cannot serve {config.model} ({model_config.model_type})"):
            layers = survey_attention(model)
        self.block_shape = shape_of_block(layers)
        self._size_cache(config, longest)
        self.network = StockNetwork(model, layers, self.kernels)
        self.cache = KVCache(self.block_shape, self.num_blocks, self.dtype, self.device)

    def _size_cache(self, config: EngineConfig, longest: int | None) -> None:
        self.num_blocks = count_blocks(
            config,
            block_bytes=math.prod(self.block_shape) * self.dtype.itemsize,
            free_bytes=free_bytes(self.device),
            share=_CACHE_SHARE[self.device.type],
            longest=longest,
        )
        capacity = self.num_blocks * BLOCK_SIZE
        if (config.max_seq_len or 0) > capacity:
            raise ConfigError(
                f"max_seq_len is {config.max_seq_len}, but the KV cache holds {capacity} tokens."
            )
        self.max_seq_len = min(longest or capacity, capacity)

    def warm_up(self) -> None:
        pass

    def variant_for(self, sampling: SamplingConfig) -> None:
        return None

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> Tensor:
        """Float32 logits `[len(plan.logit_rows), vocab]`, the caller's until the next call."""
        if len(plan.block_copies):
            self.kernels.copy_blocks(self.cache.tensor, upload(plan.block_copies, self.device))
        return self.network(upload_step(plan, self.device), self.cache)

    def read_blocks(self, blocks: Sequence[int]) -> Tensor:
        return self.cache.read_blocks(blocks)

    def write_blocks(self, blocks: Sequence[int], contents: Tensor) -> None:
        self.cache.write_blocks(blocks, contents)


def _check_length(config: EngineConfig, model_limit: int | None) -> int | None:
    """The longest sequence that the settings and the model allow, if either sets a limit."""
    if config.max_seq_len and model_limit and config.max_seq_len > model_limit:
        raise ConfigError(
            f"max_seq_len is {config.max_seq_len}, "
            f"but {config.model} can be served up to {model_limit} tokens."
        )
    return config.max_seq_len or model_limit
