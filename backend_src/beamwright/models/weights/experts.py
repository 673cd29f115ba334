"""Runs a mixture's tokens grouped by expert. The host never learns which went where."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.interface import ModelKernels
from beamwright.kernels.quantized import Quantized
from beamwright.models.weights.quantized_tensor import unwrapped
from beamwright.models.weights.shard import shard_of

_LLAMA4_EXPERTS = {"is_transposed": True, "has_gate": True}
_LLAMA4_EXPERTS |= {"has_bias": False, "has_post_expert_norm": False}
"""What the experts interface would say of them. Only the paged path calls them that way."""


class ExpertWeight:
    """One projection of every expert, held as the kernel set wants it."""

    def __init__(self, experts: Any, name: str, kernels: ModelKernels) -> None:
        self._kernels, self._is_transposed = kernels, experts.is_transposed
        self._bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
        weight = self._oriented(getattr(experts, name).data)
        self.shape, self._dtype = weight.shape, weight.dtype
        held, self._order = unwrapped(weight), None
        self.is_quantized = isinstance(held, Quantized)
        if isinstance(held, Quantized):
            held, self._order = replace(held, order=None), held.order
        self.packed, self._device = kernels.pack_groups(held), weight.device
        setattr(experts, name, None)

    def project(self, inputs: Tensor, starts: Tensor, owners: Tensor) -> Tensor:
        if self._order is not None:
            inputs = inputs.gather(1, self._order[owners])
        outputs = self._kernels.grouped_product(inputs, self.packed, starts, self.shape[1])
        return outputs if self._bias is None else outputs.add_(self._bias.index_select(0, owners))

    def assign(self, weight: Tensor) -> None:
        held = unwrapped(self._oriented(weight).to(self._device, self._dtype))
        if isinstance(held, Quantized):
            self.packed.copy_(held)
        elif (packed := self._kernels.pack_groups(held)).dtype == self.packed.dtype:
            self.packed.copy_(packed)
        else:  # A CPU holds float32 in 16 bits where it can, and has no graph that could miss this.
            self.packed = packed

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.mT if self._is_transposed else weight


class GroupedExperts:
    """Takes the place of `forward` in a module of transformers' experts interface."""

    def __init__(self, experts: Any, kernels: ModelKernels) -> None:
        names = expert_weights(experts)
        self.weights = {name: ExpertWeight(experts, name, kernels) for name in names}
        self._stock, self._shard = experts, shard_of(experts)

    def __call__(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        return self.mix(hidden[:, None].expand(*choices.shape, -1), choices, weights)

    def mix(self, inputs: Tensor, choices: Tensor, weights: Tensor | None = None) -> Tensor:
        """From `[tokens, choices, hidden]` to each token's sum over its experts."""
        if shard := self._shard:
            places, is_foreign = shard.localize(choices)
            # Past the last expert, where no kernel computes anything.
            outputs = self._run(inputs, places.masked_fill(is_foreign, shard.cut.size))
            outputs.masked_fill_(is_foreign[..., None], 0)
        else:
            outputs = self._run(inputs, choices)
        mixed = (outputs if weights is None else outputs * weights[..., None]).sum(1)
        return shard.combine(mixed.to(inputs.dtype)) if shard else mixed.to(inputs.dtype)

    def _run(self, inputs: Tensor, choices: Tensor) -> Tensor:
        stock, (up, down), count = self._stock, self.weights.values(), choices.shape[1]
        owners, order = choices.flatten().sort(stable=True)
        numbers = torch.arange(up.shape[0] + 1, device=owners.device, dtype=owners.dtype)
        starts = torch.searchsorted(owners, numbers, out_int32=True)
        owners = owners.clamp(max=up.shape[0] - 1) if self._shard else owners
        inner = up.project(inputs[order // count, order % count], starts, owners)
        inner = stock._apply_gate(inner) if stock.has_gate else stock.act_fn(inner)
        outputs = down.project(inner.to(inputs.dtype), starts, owners)
        if stock.has_post_expert_norm:
            outputs = stock._apply_post_expert_norm(outputs, owners)
        return torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, choices.shape)


def expert_weights(module: Any) -> dict[str, bool]:
    """Their names, if it holds experts, and whether each is `[experts, in, out]`."""
    traits = _LLAMA4_EXPERTS if type(module).__name__ == "Llama4TextExperts" else {}
    has_gate, is_transposed = (
        getattr(module, name, traits.get(name)) for name in ("has_gate", "is_transposed")
    )
    if has_gate is None or is_transposed is None:
        return {}
    return dict.fromkeys(("gate_up_proj" if has_gate else "up_proj", "down_proj"), is_transposed)


def group_experts(model: Any, kernels: ModelKernels, is_paged: bool) -> dict[str, ExpertWeight]:
    """Changes `model` in place, a weight at a time. Returns them by their names."""
    weights: dict[str, ExpertWeight] = {}
    for path, module in model.named_modules():
        if is_paged and type(module).__name__ == "Llama4TextExperts":
            vars(module).update(
                _LLAMA4_EXPERTS, _apply_gate=partial(_gate_by_halves, module.act_fn)
            )
        if hasattr(module, "is_transposed") and hasattr(module, "has_gate"):
            module.forward = grouped = GroupedExperts(module, kernels)
            weights |= {f"{path}.{name}": each for name, each in grouped.weights.items()}
    return weights


def _gate_by_halves(activation: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return activation(gate) * up
