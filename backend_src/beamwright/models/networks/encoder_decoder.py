"""The paged path for encoder-decoders.

A decoder layer's part of a block holds its own keys and values in a sequence's blocks, and those
of its cross-attention in the source's blocks. So both draw on one pool, with one layout.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from torch import Tensor, nn

from beamwright.kernels.collectives import Ranks
from beamwright.kernels.interface import AttentionBatch, ModelKernels
from beamwright.models.caches.layers import AttentionLayer, Layers
from beamwright.models.caches.paged import Entries, PagedCache
from beamwright.models.families.stacks import Attention, FeedForward, Stack, Stacks
from beamwright.models.step_inputs import StepInputs

_Sublayer = tuple[Any, Callable[[Tensor], Tensor]]
"""A norm, and what gives the update to the residual."""


def layers_of(stacks: Stacks, ranks: Ranks) -> Layers:
    decoder = stacks.decoder
    layer = AttentionLayer(
        heads=decoder.heads // ranks.size,
        kv_heads=decoder.heads // ranks.size,
        head_dim=decoder.head_dim,
        value_dim=decoder.head_dim,
        scale=decoder.scale,
        num_biases=decoder.biases().shape[1] if decoder.biases else 0,
        has_cross_attention=True,
    )
    return Layers((layer,) * len(decoder.attentions))


class EncoderDecoderNetwork:
    def __init__(self, stacks: Stacks, kernels: ModelKernels, ranks: Ranks) -> None:
        self._stacks, self._kernels, self._ranks = stacks, kernels, ranks
        self._own_heads = ranks.share(stacks.decoder.heads)

    def __call__(self, step: StepInputs, cache: PagedCache) -> Tensor:
        hidden = self._run(self._stacks.decoder, step, cache.attention)
        return self._stacks.logits(hidden if step.logit_rows is None else hidden[step.logit_rows])

    def encode(self, step: StepInputs, cache: PagedCache) -> None:
        """Fills the sources' blocks. Until then they hold each encoder layer's own keys in turn."""
        encoder, decoder = self._stacks.encoder, self._stacks.decoder
        hidden = self._run(encoder, step, cache.attention[:1] * len(encoder.attentions))
        for attention, entries in zip(decoder.cross_attentions, cache.attention, strict=True):
            self._store(attention, entries, step.slots[0], hidden)

    def _run(self, stack: Stack, step: StepInputs, caches: Sequence[Entries]) -> Tensor:
        residual, update = stack.embed(step), None
        for norm, sublayer in self._sublayers(stack, step, caches):
            if stack.final_norm is None:
                residual = self._add_norm(sublayer(residual), residual, norm)
            else:
                update = sublayer(self._add_norm(update, residual, norm))
        return residual if update is None else self._add_norm(update, residual, stack.final_norm)

    def _sublayers(
        self, stack: Stack, step: StepInputs, caches: Sequence[Entries]
    ) -> Iterator[_Sublayer]:
        biases = stack.biases()[self._own_heads] if stack.biases else None
        layers: Any = zip_longest(
            stack.attentions, stack.cross_attentions, stack.feed_forwards, caches
        )
        for own, cross, feed_forward, entries in layers:
            yield own.norm, partial(self._attend_to_self, own, entries, step, biases)
            if cross and step.cross_attention:
                yield cross.norm, partial(self._attend, cross, entries, step.cross_attention, None)
            yield feed_forward.norm, partial(_feed_forward, feed_forward)

    def _attend_to_self(
        self,
        attention: Attention,
        entries: Entries,
        step: StepInputs,
        biases: Tensor | None,
        hidden: Tensor,
    ) -> Tensor:
        self._store(attention, entries, step.slots[0], hidden)
        return self._attend(attention, entries, step.attention[0], biases, hidden)

    def _store(self, attention: Attention, entries: Entries, slots: Tensor, hidden: Tensor) -> None:
        key, value = (self._heads(each, hidden) for each in (attention.key, attention.value))
        self._kernels.write_cache(key, value, entries.keys, entries.values, slots)

    def _attend(
        self,
        attention: Attention,
        entries: Entries,
        batch: AttentionBatch,
        biases: Tensor | None,
        hidden: Tensor,
    ) -> Tensor:
        query, scale = self._heads(attention.query, hidden), entries.layer.scale
        mixed = self._kernels.paged_attention(
            query, entries.keys, entries.values, batch, scale, 0, 0.0, biases=biases
        )
        return attention.output.project(self._ranks.concatenate(mixed.flatten(1), 1))

    def _heads(self, projection: Any, hidden: Tensor) -> Tensor:
        decoder = self._stacks.decoder
        heads = projection.project(hidden).view(-1, decoder.heads, decoder.head_dim)
        return heads[:, self._own_heads]

    def _add_norm(self, update: Tensor | None, residual: Tensor, norm: Any) -> Tensor:
        """As `add_rms_norm`, for either kind of norm."""
        if isinstance(norm, nn.LayerNorm):
            return norm.forward(residual if update is None else residual.add_(update))
        return self._kernels.add_rms_norm(update, residual, norm.weight, norm.variance_epsilon)


def _feed_forward(layer: FeedForward, hidden: Tensor) -> Tensor:
    inner = layer.activation(layer.up.project(hidden))
    if layer.multiplier is not None:
        inner *= layer.multiplier.project(hidden)
    return layer.down.project(inner)
