"""All the layers of a Llama as one native call.

A step is hundreds of kernel calls. Made from Python, they cost a lone stream a quarter of its
speed, and each must win the GIL back. The results are the same to the bit.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from beamwright.kernels.composed import JoinedLinear, ReorderedLinear
from beamwright.kernels.cpu.attention import attention_kernel, beam_arguments, cache_arguments
from beamwright.kernels.cpu.cache import rotate_kernel
from beamwright.kernels.cpu.elementwise import gate_kernel, head_norm_kernel, norm_kernel
from beamwright.kernels.cpu.linear import PackedLinear
from beamwright.kernels.cpu.low_rank import low_rank_kernel
from beamwright.kernels.cpu.native.launch import Call, Program, Variable
from beamwright.kernels.cpu.quantized_linear import QuantizedLinear, new_scratch
from beamwright.kernels.interface import AttentionBatch
from beamwright.kernels.llama_layer import LlamaLayer

_TOKENS, _POSITIONS, _ADAPTERS = map(Variable, ("tokens", "positions", "adapters"))
_STARTS, _LENGTHS, _SEQUENCES, _WIDTH = map(Variable, ("starts", "lengths", "sequences", "width"))
_RESIDUAL, _HIDDEN, _WIDE, _NARROW = map(Variable, ("residual", "hidden", "wide", "narrow"))
"""`hidden` holds normed inputs and updates in turn; the last two, a block's inner activations."""
_SCRATCH = Variable("scratch")
_BEAMS = "readers", "shared_lengths", "ancestors"


class LayerStack:
    def __init__(
        self, layers: Sequence[LlamaLayer], final_norm: Tensor, cos_sin: Tensor, epsilon: float
    ) -> None:
        self._cos_sin, self._epsilon = cos_sin, epsilon
        self._wide = max(max(one.qkv.out_features, one.gate_up.out_features) for one in layers)
        self._narrow = max(max(one.output.in_features, one.down.in_features) for one in layers)
        self._layers, self._final_norm = layers, final_norm
        self._scratch = max(piece.scratch_words for piece in _pieces(layers))
        self._programs: dict[bool, Program] = {}
        self._relocations = PackedLinear.relocations

    def _program(self, has_adapters: bool) -> Program:
        if self._relocations != PackedLinear.relocations:
            self._programs, self._relocations = {}, PackedLinear.relocations
        if has_adapters not in self._programs:
            self._programs[has_adapters] = self._encode(has_adapters)
        return self._programs[has_adapters]

    def _encode(self, has_adapters: bool) -> Program:
        calls: list[Call] = []
        for index, layer in enumerate(self._layers):
            calls += chain(self._attention(layer, _HIDDEN if index else None), self._mlp(layer))
        kept = [call for call in calls if has_adapters or call[0] is not low_rank_kernel]
        return Program(self._final_norm.dtype, [*kept, self._norm(_HIDDEN, self._final_norm)])

    @staticmethod
    def fits(layers: Sequence[LlamaLayer]) -> bool:
        """Whether one program can run these layers.

        It cannot pad or reorder a row between kernels.
        """
        for linear in _linears(layers):
            if isinstance(linear, JoinedLinear):
                if not all(isinstance(piece, QuantizedLinear) for piece in linear.pieces):
                    return False
            elif (
                isinstance(linear, ReorderedLinear)
                or linear.in_features * linear.dtype.itemsize % 4
            ):
                return False
        return True

    def __call__(
        self,
        residual: Tensor,
        positions: Tensor,
        slots: Sequence[Tensor],
        batches: Sequence[AttentionBatch],
        adapters: Tensor | None,
    ) -> Tensor:
        """Takes the embeddings, which it overwrites, and returns the final norm's output."""
        tokens, hidden = residual.shape[0], residual.new_empty(residual.shape)
        batch = batches[0]
        self._program(adapters is not None).run(
            **{f"slots{table}": each for table, each in enumerate(slots)},
            **{f"blocks{table}": each.block_tables for table, each in enumerate(batches)},
            **{
                f"{name}{table}": 0 if value is None else value
                for table, each in enumerate(batches)
                for name, value in zip(_BEAMS, beam_arguments(each), strict=True)
            },
            tokens=tokens,
            positions=positions,
            adapters=0 if adapters is None else adapters,
            starts=batch.query_starts,
            lengths=batch.context_lengths,
            sequences=batch.block_tables.shape[0],
            width=batch.block_tables.shape[1],
            residual=residual,
            hidden=hidden,
            wide=residual.new_empty(tokens * self._wide),
            narrow=residual.new_empty(tokens * self._narrow),
            scratch=new_scratch(tokens, self._scratch),
        )
        return hidden

    def _norm(self, update: Variable | None, weight: Tensor) -> Call:
        rows = _RESIDUAL, _TOKENS, len(weight)
        return norm_kernel, (*rows, update, weight, self._epsilon, _HIDDEN)

    def _attention(self, layer: LlamaLayer, update: Variable | None) -> Iterator[Call]:
        _, kv_heads, _, head_dim = layer.key_cache.shape
        sizes = layer.output.in_features // head_dim, kv_heads, head_dim
        caches = cache_arguments(layer.key_cache, layer.value_cache)
        slots, blocks = Variable(f"slots{layer.table}"), Variable(f"blocks{layer.table}")
        yield self._norm(update, layer.attention_norm)
        yield from _project(layer, layer.qkv, _HIDDEN, _WIDE)
        if layer.head_norms:
            yield head_norm_kernel, (_WIDE, _TOKENS, *sizes, *layer.head_norms, self._epsilon)
        yield rotate_kernel, (_WIDE, _TOKENS, *sizes, _POSITIONS, self._cos_sin, slots, *caches[:3])
        queries = _WIDE, layer.qkv.out_features, sizes[0]
        batch = _STARTS, _LENGTHS, blocks, _SEQUENCES, _WIDTH
        beams = [Variable(f"{name}{layer.table}") for name in _BEAMS]
        options = layer.scale, layer.window, layer.softcap, False, None, None, True, None, 0
        yield attention_kernel, (*queries, *caches, *batch, *options, *beams, _NARROW)
        yield from _project(layer, layer.output, _NARROW, _HIDDEN)

    def _mlp(self, layer: LlamaLayer) -> Iterator[Call]:
        yield self._norm(_HIDDEN, layer.mlp_norm)
        yield from _project(layer, layer.gate_up, _HIDDEN, _WIDE)
        yield gate_kernel, (_WIDE, _TOKENS, layer.down.in_features, _NARROW)
        yield from _project(layer, layer.down, _NARROW, _HIDDEN)


def _linears(layers: Sequence[LlamaLayer]) -> Iterator[Any]:
    return chain(*((one.qkv, one.output, one.gate_up, one.down) for one in layers))


def _pieces(layers: Sequence[LlamaLayer]) -> Iterator[Any]:
    return chain(*(getattr(linear, "pieces", [linear]) for linear in _linears(layers)))


def _project(layer: LlamaLayer, linear: Any, inputs: Variable, output: Variable) -> Iterator[Call]:
    if isinstance(linear, JoinedLinear):
        for piece, first in zip(linear.pieces, linear.starts, strict=False):
            yield from piece.calls(_TOKENS, inputs, output, _SCRATCH, first, linear.out_features)
    else:
        yield from linear.calls(_TOKENS, inputs, output, _SCRATCH)
    adapted = layer.lora_layers[linear]
    sizes = _TOKENS, linear.in_features, linear.out_features, adapted.start, len(adapted)
    yield low_rank_kernel, (inputs, output, _ADAPTERS, *sizes)
