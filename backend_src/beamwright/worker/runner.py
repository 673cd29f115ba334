"""Runs steps through one model and its cache."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from beamwright.models.conditioning import Conditioning, make_conditioning
from beamwright.models.networks.encoder_decoder import EncoderDecoderNetwork
from beamwright.models.step_inputs import StepInputs
from beamwright.models.weights.projections import applying, scoring_only
from beamwright.sampling_config import SamplingConfig
from beamwright.worker.capacity import Capacity
from beamwright.worker.graphs import DecodeGraphs
from beamwright.worker.prepared_model import PreparedModel


class ModelRunner:
    """Only `conditioning_for` may be called while another thread runs a step."""

    def __init__(self, model: PreparedModel, capacity: Capacity) -> None:
        self.model = model
        self.device, self.dtype, self.kernels = model.device, model.dtype, model.kernels
        self.vocab_size, self.spec = model.vocab_size, capacity.spec
        self.max_seq_len = capacity.max_seq_len
        self.max_num_tokens, self.max_logit_rows = capacity.max_num_tokens, capacity.max_logit_rows
        self.network = model.new_network(self.max_seq_len)
        self.cache: Any = model.new_cache(self.spec.num_blocks, self.spec.num_slots)
        self.graphs: DecodeGraphs | None = None

    @torch.inference_mode()
    def forward(self, step: StepInputs) -> Tensor:
        """Float32 logits, a row for each of `step.logit_rows`: the caller's until the next call."""
        adapters = self._adapters_of(step)
        if self.graphs and self.graphs.covers(step):
            return self.graphs.replay(step, adapters)
        if step.scored_tokens is None:
            return self.run_eagerly(step, adapters)
        with scoring_only(step.scored_tokens):
            return self.run_eagerly(step, adapters)

    def run_eagerly(self, step: StepInputs, adapters: Tensor | None = None) -> Tensor:
        """`adapters` holds the address of each token's adapter."""
        if adapters is None:
            return self.network(step, self.cache)
        with applying(adapters):
            return self.network(step, self.cache)

    @torch.inference_mode()
    def encode(self, step: StepInputs) -> None:
        """The fallback runs its encoder by itself, with a request's first tokens."""
        if isinstance(self.network, EncoderDecoderNetwork):
            adapters = self._adapters_of(step)
            with nullcontext() if adapters is None else applying(adapters):
                self.network.encode(step, self.cache)

    def conditioning_for(self, sampling: SamplingConfig) -> Conditioning | None:
        """Checks a request's LoRA and prompt table fields. None stands for the base model."""
        adapter = self.model.adapters.adapter_for(sampling)
        return make_conditioning(sampling, adapter, self.model.hidden_size)

    def _adapters_of(self, step: StepInputs) -> Tensor | None:
        ids = step.adapter_ids
        return None if ids is None else self.model.adapters.directory.addresses_of(ids)
