"""A checkpoint on its device, checked and ready for the kernels, before its cache is sized."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from beamwright.engine_config import EngineConfig
from beamwright.kernels import load_kernels
from beamwright.kernels.collectives import ALONE, Ranks
from beamwright.kernels.int8_cache import SCALE_TYPE
from beamwright.models.caches import Cache
from beamwright.models.caches.layers import Layers
from beamwright.models.caches.layout import CacheLayout
from beamwright.models.caches.paged import PagedCache
from beamwright.models.families.replacing import install_replacements
from beamwright.models.families.stacks import stacks_of
from beamwright.models.loading import LoadedModel, load_model
from beamwright.models.lora.store import AdapterStore
from beamwright.models.networks import Network, fused
from beamwright.models.networks.encoder_decoder import EncoderDecoderNetwork, layers_of
from beamwright.models.networks.fallback import MODES, FallbackNetwork, OwnCaches, block_bytes_of
from beamwright.models.networks.paged import PagedNetwork
from beamwright.models.networks.tracing import trace_layers
from beamwright.models.support import (
    encoder_limits,
    failures_as,
    longest_sequence,
    one_line,
    read_supported_config,
    short_rope_length,
    without_warnings,
)
from beamwright.models.weight_registry import Weights
from beamwright.models.weights.quantized_tensor import has_quantized_weights
from beamwright.models.weights.shard import shard_of
from beamwright.scheduling.cache_spec import Reach
from beamwright.worker.capacity import check_length
from beamwright.worker.checks.kernel_trials import ModelShape
from beamwright.worker.checks.probe import SEQUENCES, Probe, is_tested
from beamwright.worker.checks.quantized_trials import quantized_shapes
from beamwright.worker.checks.self_check import check_kernels
from beamwright.worker.checks.trial_steps import blank_step
from beamwright.worker.hardware import choose_dtype

_logger = logging.getLogger(__name__)


class PreparedModel:
    def __init__(
        self,
        config: EngineConfig,
        device: torch.device,
        tables: Sequence[Reach] = (),
        ranks: Ranks = ALONE,
    ) -> None:
        """A draft model is given the served model's `tables`."""
        self.config, self.device, self._given_tables, self.ranks = config, device, tables, ranks
        model_config = read_supported_config(
            config.model, config.trust_remote_code, config.revision
        )
        text_config = model_config.get_text_config(decoder=model_config.is_encoder_decoder or None)
        self.encoder = encoder_limits(model_config, config.max_seq_len)
        self.longest = check_length(config, longest_sequence(text_config))
        if self.encoder and not self.longest:
            self.longest = self.encoder.longest
        self.short_rope_until = short_rope_length(text_config)
        self.dtype = choose_dtype(config.dtype, self.device, model_config)
        self.kernels = load_kernels(self.device, config.kernels)
        self.has_gpu_kernels = self.device.type == "cuda" and config.kernels == "auto"
        loaded = load_model(config, model_config, self.device, self.dtype, bool(tables), ranks)
        self._module: Any = loaded.module
        self.path: Literal["fused", "paged", "fallback"] = "paged"
        self.obstacle: str | None = None
        """Why it takes the fallback."""
        with failures_as(f"Cannot serve {config.model} ({model_config.model_type})"):
            embedding = self._module.get_input_embeddings()
            (rows, self.hidden_size), shard = embedding.weight.shape, shard_of(embedding)
            self.input_vocab_size = self.vocab_size = shard.cut.length if shard else rows
            del embedding  # Its weights may be replaced, and must then be freed.
            self._prepare(loaded)
        # The other ranks get their adapters from the first.
        own = replace(config, loras={}) if ranks.rank else config
        self.adapters = AdapterStore(own, loaded, self.weights.parts, self.device)

    @without_warnings()
    def _prepare(self, loaded: LoadedModel) -> None:
        model = loaded.module
        install_replacements(model)
        self._trace_layers()
        is_rounded = self.config.kv_cache_dtype == "int8" or has_quantized_weights(model)
        is_trusted = (self.encoder or is_tested(model)) and not self.obstacle
        probe = None if is_trusted else Probe(model, self.vocab_size, is_rounded)
        if not (probe or self.encoder) and fused.can_fuse(model, self.layers):
            self.path = "fused"
        merges = fused.MERGES if self.path == "fused" else {}
        self.weights = Weights(loaded, self.kernels, merges, is_paged=not self.obstacle)
        if self.has_gpu_kernels:
            # Before the probe, which would blame the model for a kernel's fault.
            check_kernels(self.kernels, self._shape(), self.device)
        if probe and not self.obstacle:
            tables = len(self.layout.tables)
            cache = self.new_cache(SEQUENCES * tables, SEQUENCES)
            try:
                probe.check(partial(self.new_network(0), cache=cache), tables)
            except Exception as error:
                self.obstacle = one_line(error)
        if self.config.kv_cache_dtype == "int8" and (self.obstacle or not self.layers.attention):
            raise ValueError(
                "kv_cache_dtype is int8, but the model keeps no paged keys and values."
            )
        if probe and self.obstacle:
            self._fall_back(probe)

    def _trace_layers(self) -> None:
        layers, step = Layers(), blank_step([2], 1, self.device)
        step.slots, step.logit_rows = [step.positions], step.positions
        try:
            if self.encoder:
                self.vocab_size = len(self._module.get_output_embeddings().weight)
                layers = layers_of(stacks_of(self._module), self.ranks)
            else:
                layers, self.vocab_size = trace_layers(
                    self._module, self.vocab_size, step, self.ranks
                )
        except Exception as error:
            self.obstacle = one_line(error)
        self._lay_out(layers)

    def _lay_out(self, layers: Layers) -> None:
        dtype = self.dtype
        if self.config.kv_cache_dtype == "int8":
            scaled = (replace(each, scale_size=SCALE_TYPE.itemsize) for each in layers.attention)
            layers, dtype = layers._replace(attention=tuple(scaled)), torch.int8
        self.layers, self.layout = layers, CacheLayout(layers, dtype, self._given_tables)
        self.block_bytes, self.slot_bytes = self.layout.block_bytes, self.layout.slot_bytes

    def _fall_back(self, probe: Probe) -> None:
        self.path, self.vocab_size = "fallback", probe.vocab_size
        self._lay_out(Layers())
        for self._mode in MODES:
            try:
                probe.check(partial(self.new_network(0), cache=(caches := OwnCaches())), 1)
                break
            except Exception:
                if self._mode is MODES[-1]:
                    raise
        # Its slots are only names, and its blocks stand for what the model's own cache will take.
        self.block_bytes, self.slot_bytes = block_bytes_of(caches), 1
        _logger.warning(
            f"{self.config.model} runs on the slower fallback, a sequence at a time"
            f"{'' if self._mode.uses_cache else ' and with no cache'}. "
            f"It cannot be paged: {self.obstacle}."
        )

    def _shape(self) -> ModelShape:
        experts = self.weights.experts.values()
        return ModelShape(
            layers=self.layers,
            experts=tuple(tuple(each.shape) for each in experts if not each.is_quantized),
            quantized=quantized_shapes(self.weights),
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            dtype=self.dtype,
            gated_width=self._module.config.get_text_config().intermediate_size // self.ranks.size
            if self.path == "fused"
            else None,
        )

    def new_cache(self, num_blocks: int, num_slots: int) -> Cache:
        if self.path == "fallback":
            return OwnCaches()
        with failures_as("Cannot allocate the KV cache"):
            return PagedCache(self.layout, self.kernels, self.device, num_blocks, num_slots)

    def new_network(self, max_seq_len: int) -> Network:
        if self.path == "fallback":
            return FallbackNetwork(self._module, self.vocab_size, self._mode)
        if self.encoder:
            return EncoderDecoderNetwork(stacks_of(self._module), self.kernels, self.ranks)
        parts = self._module, self.kernels, self.vocab_size
        return (
            fused.FusedNetwork(*parts, max_seq_len)
            if self.path == "fused"
            else PagedNetwork(*parts, self.ranks)
        )

    def fingerprint(self) -> str:
        """Tells models apart by architecture, dtype and a sample of every weight."""
        config = self._module.config.get_text_config()
        rope = getattr(config, "rope_parameters", None)
        architecture = repr((config.model_type, self.layers, rope, self.dtype))
        return hashlib.sha256(f"{architecture} {self.weights.digest()}".encode()).hexdigest()
