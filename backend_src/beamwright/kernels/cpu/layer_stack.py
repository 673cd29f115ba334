"""All the layers of a Llama as one native call.

A step is hundreds of kernel calls. Made from Python, they cost a lone stream a quarter of its
speed, and each must win the GIL back. The results are the same to the bit.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

from torch import Tensor

from beamwright.kernels.cpu.attention import attention_kernel
from beamwright.kernels.cpu.cache import rotate_kernel
from beamwright.kernels.cpu.elementwise import gate_kernel, head_norm_kernel, norm_kernel
from beamwright.kernels.cpu.native.launch import Call, Program, Variable
from beamwright.kernels.interface import AttentionBatch
from beamwright.kernels.llama_layer import LlamaLayer

_TOKENS, _POSITIONS, _SLOTS = map(Variable, ("tokens", "positions", "slots"))
_BATCH = tuple(map(Variable, ("starts", "lengths", "tables", "sequences", "table_width")))
_RESIDUAL, _HIDDEN, _WIDE, _NARROW = map(Variable, ("residual", "hidden", "wide", "narrow"))
"""`hidden` holds normed inputs and updates in turn; the last two, a block's inner activations."""


class LayerStack:
    def __init__(
        self, layers: Sequence[LlamaLayer], final_norm: Tensor, cos_sin: Tensor, epsilon: float
    ) -> None:
        self._cos_sin, self._epsilon = cos_sin, epsilon
        self._wide = max(max(one.qkv.out_features, one.gate_up.out_features) for one in layers)
        self._narrow = max(max(one.output.in_features, one.down.in_features) for one in layers)
        calls = [
            chain(self._attention(layer, _HIDDEN if index else None), self._mlp(layer))
            for index, layer in enumerate(layers)
        ]
        self._program = Program(final_norm.dtype, [*chain(*calls), self._norm(_HIDDEN, final_norm)])

    @staticmethod
    def fits(layers: Sequence[LlamaLayer]) -> bool:
        """Between kernels nothing pads a row to whole words."""
        linears = chain(*((one.qkv, one.output, one.down) for one in layers))
        return all(linear.in_features * linear.dtype.itemsize % 4 == 0 for linear in linears)

    def __call__(
        self, residual: Tensor, positions: Tensor, slots: Tensor, batch: AttentionBatch
    ) -> Tensor:
        """Takes the embeddings, which it overwrites, and returns the final norm's output."""
        tokens, hidden = residual.shape[0], residual.new_empty(residual.shape)
        self._program.run(
            tokens=tokens,
            positions=positions,
            slots=slots,
            starts=batch.query_starts,
            lengths=batch.context_lengths,
            tables=batch.block_tables,
            sequences=batch.block_tables.shape[0],
            table_width=batch.block_tables.shape[1],
            residual=residual,
            hidden=hidden,
            wide=residual.new_empty(tokens * self._wide),
            narrow=residual.new_empty(tokens * self._narrow),
        )
        return hidden

    def _norm(self, update: Variable | None, weight: Tensor) -> Call:
        rows = _RESIDUAL, _TOKENS, len(weight)
        return norm_kernel, (*rows, update, weight, self._epsilon, _HIDDEN)

    def _attention(self, layer: LlamaLayer, update: Variable | None) -> Iterator[Call]:
        _, kv_heads, _, head_dim = layer.key_cache.shape
        sizes = layer.output.in_features // head_dim, kv_heads, head_dim
        caches = layer.key_cache, layer.value_cache
        yield self._norm(update, layer.attention_norm)
        yield layer.qkv.call(_TOKENS, _HIDDEN, _WIDE)
        if layer.head_norms:
            yield head_norm_kernel, (_WIDE, _TOKENS, *sizes, *layer.head_norms, self._epsilon)
        yield rotate_kernel, (_WIDE, _TOKENS, *sizes, _POSITIONS, self._cos_sin, _SLOTS, *caches)
        queries = _WIDE, layer.qkv.out_features
        options = layer.scale, layer.window, layer.softcap
        yield attention_kernel, (*queries, *caches, *sizes, *_BATCH, *options, _NARROW)
        yield layer.output.call(_TOKENS, _NARROW, _HIDDEN)

    def _mlp(self, layer: LlamaLayer) -> Iterator[Call]:
        yield self._norm(_HIDDEN, layer.mlp_norm)
        yield layer.gate_up.call(_TOKENS, _HIDDEN, _WIDE)
        yield gate_kernel, (_WIDE, _TOKENS, layer.down.in_features, _NARROW)
        yield layer.down.call(_TOKENS, _NARROW, _HIDDEN)
