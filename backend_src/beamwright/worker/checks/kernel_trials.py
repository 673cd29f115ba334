"""One call of every kernel at a model's shapes, on seeded inputs.

Between them the calls reach every variant that the GPU set compiles for that model.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from beamwright.engine_config import ANCESTOR_SPAN, BLOCK_SIZE
from beamwright.kernels.int8_cache import scales_of
from beamwright.kernels.interface import FLAT_BIASES, AttentionBatch, Beams, StateBatch
from beamwright.kernels.packed_adapter import LowRankUpdate, PackedAdapter
from beamwright.kernels.quantized import Quantized
from beamwright.models.caches.layers import AttentionLayer, ConvLayer, Layers, ScanLayer
from beamwright.models.caches.paged import entries_in
from beamwright.worker.checks.quantized_trials import QuantizedShape, quantized_trials

Trial = tuple[str, tuple[Any, ...]]
"""A kernel's name, and its arguments on the CPU."""
Normal = Callable[..., Tensor]

_CONTEXT = 17 * BLOCK_SIZE
"""Long enough for attention to split it."""
_WINDOW = 150
_SLOTS = torch.tensor([37, -1, 5])


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    layers: Layers
    experts: tuple[tuple[int, ...], ...] = ()
    """Their number, outputs and inputs, for each weight."""
    quantized: tuple[QuantizedShape, ...] = ()
    vocab_size: int
    hidden_size: int
    dtype: torch.dtype
    gated_width: int | None
    """The width of the MLP if the model takes the fused path, else None."""


class TrialAdapters:
    """Stands for the `adapters` argument of `add_low_rank`, whose values depend on the device."""

    def __init__(self, adapters: list[dict[int, LowRankUpdate]], choices: list[int]) -> None:
        """Each token chooses an adapter by its number from 1 up, or none by 0."""
        self._adapters, self._choices = adapters, choices
        self._in_use: list[PackedAdapter] = []

    def addresses_on(self, device: torch.device) -> Tensor:
        num_layers = 1 + max(map(max, self._adapters))
        packed = [PackedAdapter(updates, num_layers, device) for updates in self._adapters]
        self._in_use += packed
        addresses = [0, *(adapter.address for adapter in packed)]
        return torch.tensor([addresses[choice] for choice in self._choices], device=device)


def all_trials(shape: ModelShape) -> Iterator[Trial]:
    generator = torch.Generator().manual_seed(0)

    def normal(*size: int, dtype: torch.dtype = shape.dtype) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32).to(dtype)

    yield from _decoding_trials(3 * normal(4, shape.vocab_size, dtype=torch.float32), generator)
    copies = torch.tensor([[3, 0], [3, 5], [1, 2], [0, 0]])
    yield "copy_blocks", (normal(1, 6, 3000), copies)
    # Scales and a window's length do not change what is compiled, so one of each stands for all.
    for layer in dict.fromkeys(
        replace(each, scale=1, source=None, reach=each.reach._replace(window=_WINDOW))
        for each in shape.layers.attention
    ):
        yield from _attention_trials(layer, normal)
    for state in dict.fromkeys(shape.layers.states):
        yield _state_trial(state, normal)
    for _, outputs, inputs in dict.fromkeys(shape.experts):
        weights = normal(3, outputs, inputs) / inputs**0.5
        for rows in (5, 70):
            yield "grouped_product", (normal(rows, inputs), weights, _int32(0, 2, 2, rows), outputs)
    for each in shape.quantized:
        yield from quantized_trials(each, normal)
    hidden = shape.hidden_size

    def low_rank(rank: int, start: int) -> LowRankUpdate:
        return LowRankUpdate(normal(rank, hidden) / hidden**0.5, normal(rank, hidden) / 8, start)

    first, second = {1: low_rank(3, 0), 2: low_rank(40, hidden)}, {2: low_rank(8, hidden)}
    adapters = TrialAdapters([first, second], [1, 0, 2, 1])
    yield "add_low_rank", (normal(4, hidden), normal(4, 2 * hidden), adapters, range(1, 3))
    if shape.gated_width is not None or any(each.num_biases for each in shape.layers.attention):
        for update in (None, normal(3, hidden)):
            yield "add_rms_norm", (update, normal(3, hidden), normal(hidden), 1e-5)
    if shape.gated_width is not None:
        layer = shape.layers.attention[0]
        head_dim, caches = layer.head_dim, _caches(layer, normal)
        qkv_width = (layer.heads + 2 * layer.kv_heads) * head_dim
        yield "add_rms_norm", (None, normal(3, head_dim), normal(head_dim), 1e-5)
        rotation = (torch.tensor([2, 0, 3]), normal(4, head_dim, dtype=torch.float32))
        yield "rotate_and_cache", (normal(3, qkv_width), *rotation, *caches, _SLOTS)
        yield "silu_gate", (normal(3, 2 * shape.gated_width),)


def _caches(layer: AttentionLayer, normal: Normal) -> list[Tensor]:
    block = normal(_CONTEXT // BLOCK_SIZE, layer.key_size + layer.value_size)
    if layer.scale_size:
        block = (30 * block).clamp(-127, 127).to(torch.int8)
    caches = list(entries_in(block, layer, 0, 0)[2:])
    for scales in map(scales_of, caches) if layer.scale_size else ():
        scales.copy_(normal(*scales.shape).sigmoid() / 20)
    return caches


def _attention_trials(layer: AttentionLayer, normal: Normal) -> Iterator[Trial]:
    keys, values = _caches(layer, normal)
    caches = keys, keys if layer.is_latent else values
    new = [normal(3, layer.kv_heads, cache.shape[3]) for cache in caches]
    yield "write_cache", (new[0], new[0] if layer.is_latent else new[1], *caches, _SLOTS)
    sinks = normal(layer.heads, dtype=torch.float32) if layer.has_sinks else None
    slopes = torch.linspace(0.01, 0.5, layer.heads) if layer.has_slopes else None
    if layer.has_cross_attention:
        yield from _encoder_decoder_trials(layer, keys, values, normal)
        return
    batches = (_attention_batch(1, 1), 0), (_attention_batch(66, 1), _WINDOW), (_beams_batch(), 0)
    for batch, window in batches if layer.heads else ():
        query = normal(int(batch.query_starts[-1]), layer.heads, layer.head_dim)
        reach = window or _WINDOW * layer.reach.is_chunked, layer.softcap, layer.reach.is_chunked
        yield (
            "paged_attention",
            (query, keys, values, batch, layer.head_dim**-0.5, *reach, sinks, slopes),
        )


def _encoder_decoder_trials(
    layer: AttentionLayer, keys: Tensor, values: Tensor, normal: Normal
) -> Iterator[Trial]:
    """The attention of the decoder, of the encoder, and of the one to the other."""
    biases = None
    if layer.num_biases:
        middle = normal(layer.heads, layer.num_biases - 2 * FLAT_BIASES, dtype=torch.float32)
        biases = torch.nn.functional.pad(middle, (FLAT_BIASES, FLAT_BIASES), "replicate")
    options = layer.head_dim**-0.5, 0, 0.0, False, None, None
    for is_causal, own in ((True, biases), (False, biases), (False, None)):
        query, batch = normal(67, layer.heads, layer.head_dim), _attention_batch(66, 1)
        batch.is_causal = is_causal
        yield "paged_attention", (query, keys, values, batch, *options, own)
    query = normal(2, layer.heads, layer.head_dim)
    yield "paged_attention", (query, keys, values, _beams_batch(), *options, biases)


def _state_trial(layer: ConvLayer | ScanLayer, normal: Normal) -> Trial:
    """One sequence goes on from a state, and keeps two. The other starts anew."""
    slots = [0, 0, 0, 1, 1], [2, -1], [-1, 1, 2, -1, 0]
    batch, floats = (
        StateBatch(_int32(0, 3, 5), *map(torch.tensor, slots)),
        partial(normal, dtype=torch.float32),
    )
    states = floats(3, *layer.state_shape)
    if isinstance(layer, ConvLayer):
        bias = normal(layer.channels) if layer.has_bias else None
        return "causal_conv", (
            normal(5, layer.channels),
            normal(layer.taps, layer.channels),
            bias,
            states,
            batch,
        )
    query, key = floats(2, 5, layer.key_heads, layer.key_dim) / layer.key_dim**0.5
    value, decay = (
        floats(5, layer.heads, layer.value_dim),
        -floats(5, layer.heads, layer.decay_dim).abs(),
    )
    rates = floats(*layer.state_shape).abs() if layer.has_rates else None
    beta = floats(5, layer.heads).sigmoid() if layer.has_beta else None
    return "scan", (query, key, value, decay, rates, beta, states, batch)


def _decoding_trials(logits: Tensor, generator: torch.Generator) -> Iterator[Trial]:
    rows, vocab = logits.shape
    tokens = _int32(0, vocab // 2, vocab - 1)
    yield "add_bias", (logits, _int32(0, 1, 3), tokens, _float32(1.5, -math.inf, -2))
    seen = torch.randint(vocab + 1, (2, 1500), generator=generator)
    spans = torch.tensor([[1, 0, 1500], [0, 0, 0], [0, 7, 30], [1, 9, 9]])
    penalties = _float32(1.3, 0.5, 0.25).repeat(rows, 1)
    yield "apply_penalties", (logits, seen, spans, penalties)
    masks = torch.randint(-(2**31), 2**31, (2, math.ceil(vocab / 32)), generator=generator)
    yield "apply_masks", (logits, _int32(3, 1), masks.int())
    filters = (_int32(7, 0, 40, 0), _float32(1, 0.9, 0.8, 1), _float32(0, 0, 0, 0.05))
    yield "find_cutoffs", (logits, _float32(1, 0.8, 1.5, 1), *filters)
    keys = torch.randint(-(2**63), 2**63 - 1, (rows,), generator=generator)
    yield "draw", (logits, _float32(0, 0.8, 5, 1), _float32(0, 0, 1, -math.inf), keys)
    yield "log_softmax", (logits,)
    yield "top_candidates", (logits, _float32(0, -1, -0.5, -2), _int32(0, 1, 4), 32)


def _attention_batch(first: int, second: int) -> AttentionBatch:
    """A long sequence and a short one, with that many new tokens each."""
    blocks = torch.arange(_CONTEXT // BLOCK_SIZE, dtype=torch.int32)
    return AttentionBatch(
        query_starts=_int32(0, first, first + second),
        context_lengths=_int32(_CONTEXT - 3, 21),
        block_tables=torch.stack([blocks.flip(0), blocks]),
        max_query_length=max(first, second),
        max_context_length=_CONTEXT,
    )


def _beams_batch() -> AttentionBatch:
    """Two beams, each of whose own tokens lies in another block."""
    num_blocks, shared = _CONTEXT // BLOCK_SIZE, 5 * BLOCK_SIZE
    tables = torch.arange(num_blocks, dtype=torch.int32).repeat(2, 1)
    ancestors = torch.arange(2 * ANCESTOR_SPAN, dtype=torch.int32).view(2, -1) % num_blocks
    beams = Beams(_int32(2, 0), _int32(shared, shared), ancestors)
    lengths = _int32(shared + 21, shared + 21)
    return AttentionBatch(_int32(0, 1, 2), lengths, tables, 1, _CONTEXT, beams=beams)


def copy_to(value: Any, device: torch.device) -> Any:
    """A trial's argument, such that a kernel's writes leave the original alone."""
    if isinstance(value, AttentionBatch | Beams | StateBatch):
        return type(value)(*(copy_to(getattr(value, each.name), device) for each in fields(value)))
    if isinstance(value, TrialAdapters):
        return value.addresses_on(device)
    if isinstance(value, Quantized):
        return value.to(device)
    if not isinstance(value, Tensor):
        return value
    if value.dtype == torch.int8:  # A cache, whose scales lie outside it.
        whole = value.as_strided([value.untyped_storage().nbytes()], [1], 0).to(device, copy=True)
        return whole.as_strided(value.shape, value.stride(), value.storage_offset())
    # A cache's strides are kept.
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).copy_(
        value
    )


def _int32(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _float32(*values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
