"""What stock modules call in place of their own attention, convolution and recurrence."""

from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from beamwright.engine_config import BLOCK_SIZE
from beamwright.kernels.collectives import ALONE, Ranks
from beamwright.kernels.int8_cache import read_entries
from beamwright.kernels.interface import ModelKernels
from beamwright.models.caches.paged import Entries
from beamwright.models.context import setting
from beamwright.models.step_inputs import StepInputs

running_calls: ContextVar["LayerCalls | None"] = ContextVar("running_calls", default=None)
"""Unset, every module is as transformers wrote it."""


class LayerCalls:
    """One forward pass. Each call takes the next part of the cache. Tensors are `[tokens, ...]`."""

    def __init__(
        self,
        kernels: ModelKernels,
        step: StepInputs,
        attention: Iterable[Entries] = (),
        states: Iterable[Tensor] = (),
        ranks: Ranks = ALONE,
    ) -> None:
        self.kernels, self.step, self._ranks = kernels, step, ranks
        self._attention, self._states = deque(attention), deque(states)

    def running(self) -> AbstractContextManager[None]:
        return setting(running_calls, self)

    def store(self, key: Tensor, value: Tensor | None, **_: Any) -> Entries:
        """Takes the fields of `AttentionLayer` too. A latent layer has no value."""
        entries = layer, table, keys, values = self._attention.popleft()
        if layer.source is None:
            key = _for_kernel(key, keys)
            value, values = (key, keys) if value is None else (_for_kernel(value, key), values)
            self.kernels.write_cache(key, value, keys, values, self.step.slots[table])
        return entries

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        sinks: Tensor | None = None,
        slopes: Tensor | None = None,
        has_own_heads: bool = False,
        **traits: Any,
    ) -> Tensor:
        """Given every head, a rank still attends with and caches only its share."""
        ranks, heads = self._ranks, query.shape[1]
        if not (has_own_heads or ranks.size == 1 or heads % ranks.size) and ranks.can_share(
            key.shape[1]
        ):
            own, own_keys = ranks.share(heads), ranks.share(key.shape[1])
            value = None if value is None else value[:, own_keys]
            sinks, slopes = (None if each is None else each[own] for each in (sinks, slopes))
            shares = query[:, own], key[:, own_keys], value, sinks, slopes
            return ranks.concatenate(self.attend(*shares, has_own_heads=True, **traits), 1)
        traits.update(has_sinks=sinks is not None, has_slopes=slopes is not None)
        layer, table, keys, values = self.store(key, value, heads=query.shape[1], **traits)
        return self.kernels.paged_attention(
            *(_for_kernel(query, keys), keys, values, self.step.attention[table]),
            *(layer.scale, layer.reach.window, layer.softcap, layer.reach.is_chunked),
            *(sinks if sinks is None else sinks.float(), slopes),
        ).to(query.dtype)

    def gather(self, entries: Entries, tokens: slice, positions: Tensor) -> Tensor:
        """For each of these tokens, its sequence's first key head at a row of positions."""
        batch = self.step.attention[entries.table]
        indices = torch.arange(len(self.step.positions), device=positions.device)[tokens]
        owners = torch.searchsorted(batch.query_starts, indices.int(), right=True) - 1
        blocks = batch.blocks_at(owners[:, None], positions)
        return read_entries(entries.keys, blocks, 0, positions % BLOCK_SIZE)

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As the kernel `causal_conv`."""
        assert self.step.states
        return self.kernels.causal_conv(
            inputs, weight, bias, self._states.popleft(), self.step.states
        )

    def scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        rates: Tensor | None = None,
        beta: Tensor | None = None,
    ) -> Tensor:
        """As the kernel of this name."""
        assert self.step.states
        query, key, value, decay = (
            each.float().contiguous() for each in (query, key, value, decay)
        )
        states = self._states.popleft()
        return self.kernels.scan(query, key, value, decay, rates, beta, states, self.step.states)


def _for_kernel(heads: Tensor, cache: Tensor) -> Tensor:
    heads = heads if cache.dtype == torch.int8 else heads.to(cache.dtype)
    return heads if heads.stride(-1) == 1 else heads.contiguous()
