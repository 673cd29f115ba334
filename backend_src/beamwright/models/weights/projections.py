"""Replaces a model's linear layers with ones whose weights the kernel set holds."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from beamwright.kernels.composed import ReorderedLinear, linear_for
from beamwright.kernels.interface import Linear, ModelKernels
from beamwright.kernels.transfers import upload
from beamwright.models.context import setting
from beamwright.models.weights.quantized_tensor import QuantizedTensor, unwrapped
from beamwright.models.weights.shard import Cut, shard_of

READ_DIRECTLY = ("dt_proj", "kv_b_proj")
"""Layers whose weights are multiplied without calling them, so they are held plain."""
ROUTERS = ("gate", "router", "shared_expert_gate")
"""Held plain and whole: they are small, and an error in one sends a token to other experts."""

step_adapters: ContextVar[Tensor | None] = ContextVar("step_adapters", default=None)
"""The address of each token's adapter, or one for all. Stock modules would not pass it down."""
_scored_tokens: ContextVar[np.ndarray | None] = ContextVar("scored_tokens", default=None)
_MOST_NARROW_HEADS = 16


applying = partial(setting, step_adapters)
scoring_only = partial(setting, _scored_tokens)


class Projection(nn.Module):
    """One or several of the checkpoint's linear layers, with their outputs side by side."""

    def __init__(self, layers: Sequence[nn.Linear | Conv1D], kernels: ModelKernels) -> None:
        super().__init__()
        self._is_transposed = isinstance(layers[0], Conv1D)
        weights = [self._oriented(layer.weight.data) for layer in layers]
        biases = [layer.bias.data for layer in layers if layer.bias is not None]
        self.bias = torch.cat(biases) if biases else None
        self.out_features, self.in_features = sum(map(len, weights)), weights[0].shape[1]
        self.device, self.dtype = weights[0].device, weights[0].dtype
        self.is_quantized = any(isinstance(weight, QuantizedTensor) for weight in weights)
        self.linear = linear_for(kernels, list(map(unwrapped, weights)), self.bias, self.dtype)
        edges = accumulate(map(len, weights), initial=0)
        cuts = [shard.cut if shard else None for shard in map(shard_of, layers)]
        self.parts = [
            Part(self, *span, cut) for span, cut in zip(pairwise(edges), cuts, strict=True)
        ]
        self.shard = shard_of(layers[0])
        self._kernels = kernels
        self.lora_layers = range(0)
        """The numbers of its parts among the layers that adapters can change."""

    def project(self, inputs: Tensor) -> Tensor:
        """Takes contiguous `[tokens, in_features]`."""
        outputs, adapters = self.linear(inputs), step_adapters.get()
        if adapters is not None and not adapters.ndim:
            adapters = adapters.repeat(len(inputs))
        # A layer whose rows are not the step's tokens cannot tell whose they are.
        if adapters is not None and self.lora_layers and inputs.shape[0] == adapters.shape[0]:
            self._kernels.add_low_rank(inputs, outputs, adapters, self.lora_layers)
        return self.shard.combine(outputs) if self.shard else outputs

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self.project(inputs.reshape(-1, self.in_features).contiguous())
        return outputs.view(*inputs.shape[:-1], outputs.shape[1])

    @property
    def weight(self) -> Tensor:
        """The plain weight, for stock modules that look inside their layers."""
        return _Unpacked(self)

    def assign(self, changes: Sequence[tuple["Part", str, Tensor]]) -> None:
        """Each change names a part's "weight" or "bias", laid out as in the checkpoint."""
        weight = self.linear.read()
        for part, kind, tensor in changes:
            if kind == "weight" and self.is_quantized:
                weight.rows(slice(part.start, part.stop)).copy_(unwrapped(self._oriented(tensor)))
            elif kind == "weight":
                weight[part.start : part.stop] = self._oriented(tensor)
            elif self.bias is not None:
                self.bias[part.start : part.stop] = tensor
        self.linear.assign(weight, self.bias)

    def _read(self) -> Tensor:
        return self.linear.read_rows(torch.arange(self.out_features, device=self.device))

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.T if self._is_transposed else weight


class _Unpacked(Tensor):
    """A projection's weight, copied out only if it is computed with: most ask just its dtype."""

    projection: Projection

    def __new__(cls, projection: Projection) -> "_Unpacked":
        shape = projection.out_features, projection.in_features
        shape = shape[::-1] if projection._is_transposed else shape
        layout = {"dtype": projection.dtype, "device": projection.device}
        weight = Tensor._make_wrapper_subclass(cls, shape, **layout)  # type: ignore[arg-type]
        weight.projection = projection
        return weight

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        def unpack(weight: _Unpacked) -> Tensor:
            return weight.projection._oriented(weight.projection._read())

        arguments, named = tree_map_only(cls, unpack, (arguments, named or {}))
        return operation(*arguments, **named)


@dataclass(frozen=True)
class Part:
    """The outputs of a projection that one of the checkpoint's layers became."""

    projection: Projection
    start: int
    stop: int
    cut: Cut | None
    """What this rank holds of the layer, if not all."""

    @property
    def shape(self) -> tuple[int, int]:
        """The whole layer's outputs and inputs."""
        sizes = {"outputs": self.stop - self.start, "inputs": self.projection.in_features}
        sizes |= {self.cut.along: self.cut.length} if self.cut else {}
        return sizes["outputs"], sizes["inputs"]


class Head(Projection):
    def __init__(self, layers: Sequence[nn.Linear | Conv1D], kernels: ModelKernels) -> None:
        super().__init__(layers, kernels)
        self._narrow_heads: dict[bytes, tuple[Tensor, Linear]] = {}

    def project(self, inputs: Tensor) -> Tensor:
        if self.shard:
            return self.shard.combine(self.linear.float32(inputs))
        token_ids = _scored_tokens.get()
        if token_ids is None or isinstance(self.linear, ReorderedLinear):
            return self.linear.float32(inputs)
        columns, narrow = self._narrowed(token_ids)
        logits = inputs.new_empty(len(inputs), self.out_features, dtype=torch.float32)
        return logits.index_copy_(1, columns, narrow.float32(inputs))

    def assign(self, changes: Sequence[tuple["Part", str, Tensor]]) -> None:
        super().assign(changes)
        self._narrow_heads.clear()

    def _narrowed(self, token_ids: np.ndarray) -> tuple[Tensor, Linear]:
        """A copy of those tokens' rows, in the same form, so that their logits are the same."""
        if (key := token_ids.tobytes()) not in self._narrow_heads:
            if len(self._narrow_heads) == _MOST_NARROW_HEADS:
                del self._narrow_heads[next(iter(self._narrow_heads))]
            rows, whole = upload(token_ids, np.int64, self.device), self.linear
            weight = whole.read().rows(rows) if self.is_quantized else whole.read_rows(rows)
            bias = None if self.bias is None else self.bias[rows]
            self._narrow_heads[key] = rows, linear_for(self._kernels, [weight], bias, self.dtype)
        return self._narrow_heads[key]


class _TiedEmbedding(nn.Module):
    """Looks tokens up in the head, so that the matrix they share is held once."""

    def __init__(self, head: Projection, scale: Tensor | float | None) -> None:
        super().__init__()
        self._read_rows, self.weight = head.linear.read_rows, head.weight
        self._shard = head.shard
        self._scale = None if scale is None else torch.as_tensor(scale).to(head.device, head.dtype)

    def forward(self, token_ids: Tensor) -> Tensor:
        shard = self._shard
        return shard.look_up(self._embed, token_ids) if shard else self._embed(token_ids)

    def _embed(self, token_ids: Tensor) -> Tensor:
        rows = self._read_rows(token_ids.flatten()).unflatten(0, token_ids.shape)
        return rows if self._scale is None else rows * self._scale


def prepare_projections(
    model: Any, kernels: ModelKernels, merges: Mapping[str, Sequence[str]]
) -> dict[str, Part]:
    """Changes `model` in place, a layer at a time, and tells where each layer's outputs went.

    `merges` maps a new layer's name to the sibling layers that it takes the place of.
    """
    parts = _prepare_head(model, kernels)
    for path in [path for path, module in model.named_modules() if any(module.children())]:
        parent = model.get_submodule(path)
        names = {name for name, child in parent.named_children() if _is_plain(child, model.dtype)}
        for layer in (getattr(parent, name) for name in names.intersection(READ_DIRECTLY)):
            if isinstance(layer.weight, QuantizedTensor):
                layer.weight = nn.Parameter(layer.weight.plain(), requires_grad=False)
        names.difference_update(READ_DIRECTLY)
        groups = {new: old for new, old in merges.items() if names.issuperset(old)}
        groups |= {name: [name] for name in sorted(names.difference(*groups.values()))}
        for new, old in groups.items():
            projection = Projection([getattr(parent, name) for name in old], kernels)
            for name, part in zip(old, projection.parts, strict=True):
                setattr(parent, name, None)
                parts[f"{path}.{name}".lstrip(".")] = part
            setattr(parent, new, projection)
    return parts


def is_linear(module: Any) -> bool:
    """Subclasses, such as routers, compute something else."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def _is_plain(module: Any, dtype: torch.dtype) -> bool:
    return is_linear(module) and module.weight.dtype == dtype


def _prepare_head(model: Any, kernels: ModelKernels) -> dict[str, Part]:
    stock, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if not _is_plain(stock, model.dtype):
        return {}
    name = next(name for name, module in model.named_modules() if module is stock)
    head = Head([stock], kernels)
    model.set_submodule(name, head)
    scale = getattr(embedding, "embed_scale", None)
    if embedding.weight is stock.weight and (type(embedding) is nn.Embedding or scale is not None):
        model.set_input_embeddings(_TiedEmbedding(head, scale))
    return {name: head.parts[0]}
