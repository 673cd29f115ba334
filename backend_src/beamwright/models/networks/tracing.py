"""Finds out what each layer keeps, by running the model's modules on a few tokens."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from beamwright.kernels import reference
from beamwright.kernels.collectives import ALONE, Ranks
from beamwright.models.caches.layers import AttentionLayer, ConvLayer, Layers, ScanLayer
from beamwright.models.caches.paged import Entries, entries_in
from beamwright.models.families.replacing import CausalMask
from beamwright.models.layer_calls import LayerCalls
from beamwright.models.networks.paged import PagedNetwork, attend, set_attention
from beamwright.models.step_inputs import StepInputs
from beamwright.scheduling.cache_spec import Reach

_IMPLEMENTATION = "beamwright_tracing"


@torch.inference_mode()
def trace_layers(
    model: Any, vocab_size: int, step: StepInputs, ranks: Ranks = ALONE
) -> tuple[Layers, int]:
    """Also the width of the logits. An exception says why the model cannot be paged.

    `step` is one sequence in block 0.
    """
    network, tracer = PagedNetwork(model, reference, vocab_size), _Tracer(step, model.dtype, ranks)
    AttentionInterface.register(_IMPLEMENTATION, attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _describe_mask)
    set_attention(model, _IMPLEMENTATION)
    try:
        logits = network.run(tracer)
    finally:
        set_attention(model, "eager")
    if not (tracer.attention or tracer.states):
        raise ValueError("its layers bypass transformers' attention interface")
    return Layers(tuple(tracer.attention), tuple(tracer.states)), logits.shape[1]


class _Tracer(LayerCalls):
    """Notes each call, and makes the cache that it needs on the spot."""

    def __init__(self, step: StepInputs, dtype: torch.dtype, ranks: Ranks) -> None:
        super().__init__(reference, step, ranks=ranks)
        self.attention: list[AttentionLayer] = []
        self.states: list[ConvLayer | ScanLayer] = []
        self._dtype, self._seen = dtype, list[tuple[Tensor, Entries]]()

    def store(self, key: Tensor, value: Tensor | None, mask: Any = None, **traits: Any) -> Entries:
        if not isinstance(mask, CausalMask):
            raise ValueError("its attention is not plainly causal")
        if len(key) != len(self.step.token_ids):
            raise ValueError("its keys are not one for each token")
        traits |= {"is_latent": True} if value is None else {"value_dim": value.shape[2]}
        _, kv_heads, head_dim = key.shape
        layer = AttentionLayer(kv_heads=kv_heads, head_dim=head_dim, reach=mask.reach, **traits)
        block = key.new_zeros((1, layer.key_size + layer.value_size), dtype=self._dtype)
        entries = entries_in(block, layer, 0, 0)
        shared = [
            at for at, (seen, _) in enumerate(self._seen) if seen.data_ptr() == key.data_ptr()
        ]
        if shared and value is not None:
            source = self._seen[shared[0]][1]
            if source.layer.reach == layer.reach and torch.equal(
                _first(source.values, value), value
            ):
                entries = source._replace(layer=replace(layer, source=shared[0]))
        self._seen.append((key, entries))
        self._attention.append(entries)
        self.attention.append(entries.layer)
        return super().store(key, value)

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self._add_state(ConvLayer(len(weight), weight.shape[1], bias is not None))
        return super().convolve(inputs, weight, bias)

    def scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        rates: Tensor | None = None,
        beta: Tensor | None = None,
    ) -> Tensor:
        (_, key_heads, key_dim), (_, heads, value_dim) = key.shape, value.shape
        options = decay.shape[2], rates is not None, beta is not None
        self._add_state(ScanLayer(heads, key_heads, key_dim, value_dim, *options))
        return super().scan(query, key, value, decay, rates, beta)

    def _add_state(self, layer: ConvLayer | ScanLayer) -> None:
        self.states.append(layer)
        self._states.append(torch.zeros(1, *layer.state_shape, device=self.step.token_ids.device))


def _first(cache: Tensor, like: Tensor) -> Tensor:
    return cache[0, :, : len(like)].transpose(0, 1).to(like.dtype)


def _describe_mask(
    mask_function: Callable[..., Any], local_size: int | None = None, **_: Any
) -> CausalMask | None:
    """Some models state their window nowhere but here."""

    def sees(query: int, key: int) -> bool:
        return bool(mask_function(*torch.tensor([0, 0, query, key], device="cpu")))

    window, is_chunked = local_size or 0, False
    # A mask that also groups an image's tokens knows only the trace's own few positions.
    with suppress(IndexError):
        is_chunked = window > 1 and not sees(window, window - 1)
    return None if sees(0, 1) else CausalMask(Reach(window, is_chunked))
