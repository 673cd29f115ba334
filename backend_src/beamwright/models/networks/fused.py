"""The fast path for the Llama family: merged projections and fused kernels, no stock modules."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.interface import ModelKernels
from beamwright.kernels.llama_layer import LlamaLayer
from beamwright.models.caches.layers import AttentionLayer, Layers
from beamwright.models.caches.paged import Entries, PagedCache
from beamwright.models.networks.hooks import both_ropes
from beamwright.models.step_inputs import StepInputs, put_given
from beamwright.models.support import short_rope_length
from beamwright.models.weights.projections import Projection, step_adapters
from beamwright.models.weights.shard import shard_of

MERGES = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
"""Phi-3 comes merged already, under these names."""

_FAMILY = ("llama", "mistral", "qwen2", "qwen3", "phi3")


def can_fuse(model: Any, layers: Layers) -> bool:
    """Asked only of tested model types, whose wrapper is known to leave the logits alone."""
    decoder = model.get_decoder()
    shards = filter(None, map(shard_of, getattr(decoder, "layers", decoder).modules()))
    return (
        decoder.config.model_type in _FAMILY
        and not any(shard.gathered_width for shard in shards)
        and decoder.config.hidden_act in ("silu", "swish")
        and 2 * len(decoder.rotary_emb.inv_freq) == layers.attention[0].head_dim
    )


@dataclass(frozen=True, kw_only=True)
class FusedLayer:
    attention_norm: Tensor
    qkv: Projection
    head_norms: tuple[Tensor, Tensor] | None
    """Qwen3 normalizes each head of its queries and keys."""
    output: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection

    def with_cache(self, entries: Entries) -> LlamaLayer:
        projections = self.qkv, self.output, self.gate_up, self.down
        return LlamaLayer(
            attention_norm=self.attention_norm,
            qkv=self.qkv.linear,
            head_norms=self.head_norms,
            key_cache=entries.keys,
            value_cache=entries.values,
            table=entries.table,
            scale=entries.layer.scale,
            window=entries.layer.reach.window,
            softcap=entries.layer.softcap,
            output=self.output.linear,
            mlp_norm=self.mlp_norm,
            gate_up=self.gate_up.linear,
            down=self.down.linear,
            lora_layers={each.linear: each.lora_layers for each in projections},
        )


class FusedNetwork:
    def __init__(
        self, model: Any, kernels: ModelKernels, vocab_size: int, max_seq_len: int
    ) -> None:
        """The projections of `model` have been prepared with `MERGES`."""
        decoder = model.get_decoder()
        self._kernels, self._max_seq_len = kernels, max_seq_len
        self._embedding, self._vocab_size = decoder.embed_tokens, vocab_size
        self._layers = [_fuse(layer) for layer in decoder.layers]
        self._final_norm = decoder.norm.weight.data
        self._head = model.lm_head
        self._epsilon = float(decoder.config.rms_norm_eps)
        self._cos_sin = _rotary_table(decoder.rotary_emb, max_seq_len)
        self._stacks: dict[PagedCache, Any] = {}

    def __call__(self, step: StepInputs, cache: PagedCache) -> Tensor:
        residual = put_given(
            self._embedding(step.ids_within(self._vocab_size)), step.given_embeddings
        )
        rotations = step.positions
        if step.has_long_rope is not None and len(self._cos_sin) > self._max_seq_len:
            rotations = rotations + self._max_seq_len * step.has_long_rope
        if cache not in self._stacks:
            self._stacks = {cache: self._stack_layers(cache)}
        if stack := self._stacks[cache]:
            hidden = stack(residual, rotations, step.slots, step.attention, step_adapters.get())
        else:
            hidden = self._run_layers(residual, rotations, step, cache)
        return self._head.project(hidden if step.logit_rows is None else hidden[step.logit_rows])

    def _stack_layers(self, cache: PagedCache) -> Any:
        """What `_run_layers` does as one native call, if the kernel set offers that."""
        stack = getattr(self._kernels, "LayerStack", None)
        layers = list(map(FusedLayer.with_cache, self._layers, cache.attention))
        is_chunked = any(entries.layer.reach.is_chunked for entries in cache.attention)
        if stack is None or is_chunked or self._layers[0].output.shard or not stack.fits(layers):
            return None
        return stack(layers, self._final_norm, self._cos_sin, self._epsilon)

    def _run_layers(
        self, residual: Tensor, rotations: Tensor, step: StepInputs, cache: PagedCache
    ) -> Tensor:
        kernels, epsilon, update = self._kernels, self._epsilon, None
        for layer, entries in zip(self._layers, cache.attention, strict=True):
            hidden = kernels.add_rms_norm(update, residual, layer.attention_norm, epsilon)
            update = layer.output.project(self._attend(layer, hidden, rotations, step, entries))
            hidden = kernels.add_rms_norm(update, residual, layer.mlp_norm, epsilon)
            update = layer.down.project(kernels.silu_gate(layer.gate_up.project(hidden)))
        return kernels.add_rms_norm(update, residual, self._final_norm, epsilon)

    def _attend(
        self,
        layer: FusedLayer,
        hidden: Tensor,
        rotations: Tensor,
        step: StepInputs,
        entries: Entries,
    ) -> Tensor:
        kernels, (attention, table, keys, values) = self._kernels, entries
        qkv, (window, is_chunked) = layer.qkv.project(hidden), attention.reach
        if layer.head_norms:
            self._normalize_heads(qkv, attention, layer.head_norms)
        query = kernels.rotate_and_cache(
            qkv, rotations, self._cos_sin, keys, values, step.slots[table]
        )
        options = attention.scale, window, attention.softcap, is_chunked
        return kernels.paged_attention(
            query, keys, values, step.attention[table], *options
        ).flatten(1)

    def _normalize_heads(
        self, qkv: Tensor, attention: AttentionLayer, weights: tuple[Tensor, Tensor]
    ) -> None:
        counts = [attention.heads, attention.kv_heads, attention.kv_heads]
        query, key, _ = qkv.view(len(qkv), -1, attention.head_dim).split(counts, 1)
        for heads, weight in zip((query, key), weights, strict=True):
            rows = heads.contiguous().flatten(0, 1)
            heads.copy_(
                self._kernels.add_rms_norm(None, rows, weight, self._epsilon).view_as(heads)
            )


def _fuse(stock: Any) -> FusedLayer:
    inner = stock.self_attn
    has_head_norms = hasattr(inner, "q_norm")
    return FusedLayer(
        attention_norm=stock.input_layernorm.weight.data,
        qkv=inner.qkv_proj,
        head_norms=(inner.q_norm.weight.data, inner.k_norm.weight.data) if has_head_norms else None,
        output=inner.o_proj,
        mlp_norm=stock.post_attention_layernorm.weight.data,
        gate_up=stock.mlp.gate_up_proj,
        down=stock.mlp.down_proj,
    )


def _rotary_table(rotary: Any, length: int) -> Tensor:
    """Taken from the model's own module, so that every kind of RoPE scaling carries over.

    LongRoPE's long positions follow the short ones.
    """
    positions, half = (
        torch.arange(length, device=rotary.inv_freq.device)[None],
        len(rotary.inv_freq),
    )
    if short_rope_length(rotary.config):
        tables = both_ropes(rotary, positions.float(), positions)
    else:
        tables = [rotary(positions.float(), positions)]
    return torch.cat([torch.cat([cos[0, :, :half], sin[0, :, :half]], -1) for cos, sin in tables])
