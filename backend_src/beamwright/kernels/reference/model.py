"""`ModelKernels` in plain torch."""

from collections.abc import Iterator
from itertools import pairwise
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional

from beamwright.kernels.int8_cache import read_entries, write_entries
from beamwright.kernels.interface import AttentionBatch, Linear, StateBatch
from beamwright.kernels.packed_adapter import PackedAdapter
from beamwright.kernels.quantized import Quantized
from beamwright.kernels.reference.linear import PlainLinear, QuantizedLinear, quantized_product


def write_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    real, block_size = slots >= 0, key_cache.shape[2]
    blocks, offsets = slots[real] // block_size, slots[real] % block_size
    write_entries(key_cache, blocks, offsets, key[real])
    write_entries(value_cache, blocks, offsets, value[real])


def copy_blocks(caches: Tensor, copies: Tensor) -> None:
    sources, targets = copies[copies[:, 0] != copies[:, 1]].unbind(1)
    caches[:, targets] = caches[:, sources]


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: AttentionBatch,
    scale: float,
    window: int,
    softcap: float,
    is_chunked: bool = False,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    biases: Tensor | None = None,
) -> Tensor:
    output = query.new_empty(*query.shape[:2], value_cache.shape[3])
    group_size = query.shape[1] // key_cache.shape[1]
    spans = pairwise(batch.query_starts.tolist())
    for sequence, length in enumerate(batch.context_lengths.tolist()):
        (start, stop), positions = next(spans), torch.arange(length, device=query.device)
        blocks = batch.blocks_at(torch.full_like(positions, sequence), positions).long()
        keys, values = (
            _gather(cache, blocks, positions).repeat_interleave(group_size, 0)
            for cache in (key_cache, value_cache)
        )
        scores = query[start:stop].transpose(0, 1).float() @ keys.mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distance = torch.arange(length - (stop - start), length).to(positions)[:, None] - positions
        reach = distance[:, :1] % window + 1 if is_chunked else window or length
        hidden = ((distance < 0) | (distance >= reach)) & batch.is_causal
        if biases is not None:
            middle = biases.shape[1] // 2
            scores = scores + biases[:, middle - distance.clamp(-middle, middle)]
        if slopes is not None:
            scores = scores - slopes[:, None, None] * distance
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, stop - start, 1)], -1)
        values = values.masked_fill(hidden.all(0)[:, None], 0)
        output[start:stop] = (scores.softmax(-1)[..., :length] @ values).transpose(0, 1)
    return output


def _gather(cache: Tensor, blocks: Tensor, positions: Tensor) -> Tensor:
    """One sequence's entries as float32 `[kv_heads, length, head_dim]`."""
    heads = torch.arange(cache.shape[1], device=cache.device)[:, None]
    return read_entries(cache, blocks, heads, positions % cache.shape[2]).float()


def causal_conv(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, batch: StateBatch
) -> Tensor:
    output, writes = torch.empty_like(inputs), batch.writes.tolist()
    for tokens, state in _sequences(batch, states):
        for token in tokens:
            taps = torch.cat([state, inputs[token, None].float()])
            output[token], state = (taps * weight).sum(0) + (0 if bias is None else bias), taps[1:]
            if writes[token] >= 0:
                states[writes[token]] = state
    return output


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    rates: Tensor | None,
    beta: Tensor | None,
    states: Tensor,
    batch: StateBatch,
) -> Tensor:
    output, writes = value.new_empty(value.shape), batch.writes.tolist()
    query, key = (
        each.repeat_interleave(value.shape[1] // key.shape[1], 1) for each in (query, key)
    )
    for tokens, state in _sequences(batch, states):
        for at in tokens:
            fading = decay[at, :, :, None] if rates is None else decay[at, :, None] * rates
            state, update = state * fading.exp(), value[at, :, None]
            if beta is not None:
                update = beta[at, :, None, None] * (update - key[at, :, None] @ state)
            state = state + key[at, :, :, None] * update
            output[at] = (query[at, :, None] @ state)[:, 0]
            if writes[at] >= 0:
                states[writes[at]] = state
    return output


def _sequences(batch: StateBatch, states: Tensor) -> Iterator[tuple[range, Tensor]]:
    """Each sequence's tokens, and the state that it starts from."""
    for span, slot in zip(pairwise(batch.query_starts.tolist()), batch.reads.tolist(), strict=True):
        yield range(*span), states[slot] if slot >= 0 else torch.zeros_like(states[0])


def add_rms_norm(update: Tensor | None, residual: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if update is not None:
        residual += update
    hidden = residual.float()
    normed = hidden * torch.rsqrt(hidden.square().mean(-1, keepdim=True) + epsilon)
    return (normed * weight).to(residual.dtype)


def rotate_and_cache(
    qkv: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
) -> Tensor:
    _, kv_heads, _, head_dim = key_cache.shape
    heads = qkv.view(len(qkv), -1, head_dim)
    cos, sin = cos_sin[positions, None].chunk(2, -1)
    first, second = heads[:, :-kv_heads].float().chunk(2, -1)
    rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(qkv.dtype)
    write_cache(rotated[:, -kv_heads:], heads[:, -kv_heads:], key_cache, value_cache, slots)
    return rotated[:, :-kv_heads]


def silu_gate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    return (functional.silu(gate) * up).to(gate_up.dtype)


def add_low_rank(inputs: Tensor, outputs: Tensor, adapters: Tensor, layers: range) -> None:
    for address in filter(None, adapters.unique().tolist()):
        tokens = adapters == address
        for layer in layers:
            down, up, start = PackedAdapter.at(address).update_of(layer, inputs.shape[1])
            change = inputs[tokens].float() @ down.float().T @ up.float()
            columns = outputs[:, start : start + up.shape[1]]
            columns[tokens] = (columns[tokens] + change).to(outputs.dtype)


def pack_groups(weights: Tensor | Quantized) -> Tensor | Quantized:
    return (
        weights.map(Tensor.contiguous) if isinstance(weights, Quantized) else weights.contiguous()
    )


def grouped_product(inputs: Tensor, packed: Tensor | Quantized, starts: Tensor, out: int) -> Tensor:
    def product(group: int, rows: Tensor) -> Tensor:
        if isinstance(packed, Tensor):
            return functional.linear(rows, packed[group])
        if not len(rows):
            return rows.new_empty(0, out)
        return quantized_product(rows, packed.map(itemgetter(group)), None, rows.dtype)

    *groups, rest = inputs.tensor_split(starts[1:].tolist())
    return torch.cat([*map(product, range(len(groups)), groups), rest.new_zeros(len(rest), out)])


def prepare_linear(
    weight: Tensor | Quantized, bias: Tensor | None, dtype: torch.dtype | None = None
) -> Linear:
    if isinstance(weight, Quantized):
        return QuantizedLinear(weight, bias, dtype or torch.float32)
    return PlainLinear(weight, bias)
