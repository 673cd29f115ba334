"""The path for all else: the model's own forward and cache, one sequence at a time.

To the scheduler this is a model with a state, and a slot holds a sequence's whole cache. The calls
are those that transformers' `generate` makes.
"""

import copy
import inspect
import io
import pickle
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig
from transformers.generation import GenerationMode

from beamwright.engine_config import BLOCK_SIZE
from beamwright.models.networks.hooks import TokenHooks
from beamwright.models.networks.paged import set_attention
from beamwright.models.step_inputs import StepInputs
from beamwright.models.weights.projections import applying, step_adapters
from beamwright.scheduling.plan import Source

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Mode(NamedTuple):
    uses_cache: bool
    takes_chunks: bool
    """Whether one call gives the logits of several new tokens."""


MODES = (Mode(True, True), Mode(True, False), Mode(False, True), Mode(False, False))
"""Fastest first. A model gets the first in which its logits are right."""


@dataclass
class _Sequence:
    token_ids: Tensor
    given: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Positions, and their rows of a prompt table."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """What `generate` carries from one call to the next, the cache above all."""
    source: Source | None = None

    def fork(self) -> "_Sequence":
        """What comes from an encoder never changes, so it is shared."""
        crossing = (getattr(e, "cross_attention_cache", None) for e in self.arguments.values())
        shared = self.source, self.arguments.get("encoder_outputs"), *crossing
        return copy.deepcopy(self, {id(each): each for each in shared})


class OwnCaches:
    nbytes = 0

    def __init__(self) -> None:
        self.by_slot: dict[int, _Sequence] = {}

    def copy_blocks(self, copies: Tensor) -> None:
        """Blocks only count tokens here."""

    def copy_states(self, copies: Tensor) -> None:
        for source, target in copies.tolist():
            if source != target:
                self.by_slot[target] = self.by_slot[source].fork()

    def release_states(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.by_slot.pop(slot, None)


def block_bytes_of(caches: OwnCaches) -> int:
    """About what a block's worth of tokens takes, judged by a short sequence."""
    sequence, sizes = caches.by_slot[0], dict[int, int]()
    length = len(sequence.token_ids)

    def note(each: object) -> int | None:
        if isinstance(each, Tensor) and each.is_floating_point() and length in each.shape:
            sizes[id(each)] = each.nbytes
        return 0 if isinstance(each, Tensor | nn.Module | PreTrainedConfig) else None

    # Pickling visits every tensor, whatever classes the cache is made of.
    walker = type("Walker", (pickle.Pickler,), {"persistent_id": staticmethod(note)})
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        walker(io.BytesIO()).dump(sequence.arguments)
    return sum(sizes.values()) * BLOCK_SIZE // length


class FallbackNetwork:
    def __init__(self, model: Any, vocab_size: int, mode: Mode) -> None:
        set_attention(model, "eager")
        self._model, self._vocab_size, self._mode = model, vocab_size, mode
        self._hooks = TokenHooks(model)
        self._encoded: WeakKeyDictionary[Source, Any] = WeakKeyDictionary()
        self._parameters = inspect.signature(model.forward).parameters
        # Code that comes with a checkpoint mostly has one of the older names.
        self._cache_name = next(filter(self._parameters.__contains__, _CACHE_NAMES), "cache")

    def __call__(self, step: StepInputs, cache: OwnCaches) -> Tensor:
        assert step.states
        token_ids, writes = step.ids_within(self._vocab_size), step.states.writes.tolist()
        wanted = range(len(token_ids)) if step.logit_rows is None else step.logit_rows.tolist()
        logits: dict[int, Tensor] = {}
        spans = pairwise(step.states.query_starts.tolist())
        reads = step.states.reads.tolist()
        for entry, ((first, stop), slot) in enumerate(zip(spans, reads, strict=True)):
            sequence = cache.by_slot.pop(slot) if slot >= 0 else _Sequence(token_ids[:0])
            if self._model.config.is_encoder_decoder:
                sequence.source = step.sources[entry]
            known = len(sequence.token_ids)
            sequence.token_ids = torch.cat([sequence.token_ids, token_ids[first:stop]])
            for tokens, rows in step.given_embeddings:
                if first <= tokens[0] < stop:
                    sequence.given.append((tokens - first + known, rows))
            positions = sorted(at - first + known for at in wanted if first <= at < stop)
            for position, row in self._advance(sequence, known, positions, step, first):
                logits[position - known + first] = row
            if writes[stop - 1] >= 0:
                cache.by_slot[writes[stop - 1]] = sequence
        if not wanted:
            return token_ids.new_empty((0, self._vocab_size), dtype=torch.float32)
        return torch.stack([logits[at] for at in wanted]).float()

    def _advance(
        self, sequence: _Sequence, known: int, wanted: list[int], step: StepInputs, token: int
    ) -> Iterator[tuple[int, Tensor]]:
        """Yields the logits at the wanted positions. `token` is its first in the step."""
        length, mode, adapters = len(sequence.token_ids), self._mode, step_adapters.get()
        if mode.takes_chunks:
            stops = [length] if mode.uses_cache or wanted else []
        elif mode.uses_cache:
            stops = list(range(1 + (known or [*wanted, length - 1][0]), length + 1))
        else:
            stops = [position + 1 for position in wanted]
        for done, stop in pairwise([known, *stops]):
            start, own = done * mode.uses_cache, [at for at in wanted if done <= at < stop]
            given = [_within(start, stop, *each) for each in sequence.given]
            is_long = None if step.has_long_rope is None else step.has_long_rope[token, None]
            adapter = None if adapters is None else adapters[token]
            with (
                self._hooks.applying(given, is_long),
                nullcontext() if adapter is None else applying(adapter),
            ):
                logits = self._forward(sequence, start, stop, stop - min(own, default=stop - 1))
            yield from ((at, logits[at - stop, : self._vocab_size]) for at in own)

    def _forward(self, sequence: _Sequence, start: int, stop: int, num_logits: int) -> Tensor:
        model, uses_cache = self._model, self._mode.uses_cache
        token_ids = sequence.token_ids[None, :stop]
        if not start:
            sequence.arguments = {"use_cache": uses_cache}
            if sequence.source:
                sequence.arguments["encoder_outputs"] = self._encode(sequence.source)
            settings = GenerationConfig(use_cache=uses_cache), sequence.arguments
            model._prepare_cache_for_generation(*settings, GenerationMode.GREEDY_SEARCH, 1, stop)
        optional = {
            "attention_mask": torch.ones_like(token_ids),
            "position_ids": torch.arange(stop, device=token_ids.device)[None],
            "logits_to_keep": num_logits,
        }
        if sequence.source:  # These would be taken for the encoder's.
            optional = {"attention_mask": token_ids.new_ones(1, sequence.source.length)}
        inputs = model.prepare_inputs_for_generation(
            token_ids,
            **({"next_sequence_length": stop - start} if start else {}),
            is_first_iteration=not start,
            **{name: each for name, each in optional.items() if name in self._parameters},
            **sequence.arguments,
        )
        if "cache" in inputs:
            inputs[self._cache_name] = inputs.pop("cache")
        outputs = model(**inputs, return_dict=True)
        if uses_cache:
            sequence.arguments = model._update_model_kwargs_for_generation(
                outputs, sequence.arguments, is_encoder_decoder=bool(sequence.source)
            )
        return outputs.logits[0]

    def _encode(self, source: Source) -> Any:
        if source not in self._encoded:
            token_ids = torch.tensor(source.inputs[None], device=self._model.device).long()
            self._encoded[source] = self._model.get_encoder()(
                input_ids=token_ids, attention_mask=torch.ones_like(token_ids), return_dict=True
            )
        return self._encoded[source]


def _within(start: int, stop: int, positions: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    is_inside = (positions >= start) & (positions < stop)
    return positions[is_inside] - start, rows[is_inside]
