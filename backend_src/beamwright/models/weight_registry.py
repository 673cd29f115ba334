"""Keeps track of a model's weights by their checkpoint names, wherever they are now held."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from beamwright.kernels.interface import ModelKernels
from beamwright.models.loading import LoadedModel
from beamwright.models.weights.experts import group_experts
from beamwright.models.weights.projections import Part, Projection, prepare_projections
from beamwright.models.weights.quantized_tensor import QuantizedTensor
from beamwright.models.weights.quantizing import quantized_like

_SAMPLE_SIZE = 1024

_Names = tuple[str, ...]
"""Every name of one weight. Tied embeddings have two."""


class Weights:
    def __init__(
        self,
        loaded: LoadedModel,
        kernels: ModelKernels,
        merges: Mapping[str, Sequence[str]],
        is_paged: bool,
    ) -> None:
        """Hands the linear layers and the experts of `loaded` over to `kernels`."""
        self._local_name, self._can_quantize = loaded.local_name, bool(loaded.quantization)
        self._sharding = loaded.sharding
        self._take_stock(loaded.module.state_dict(keep_vars=True))
        self.parts = prepare_projections(loaded.module, kernels, merges)
        self.experts = group_experts(loaded.module, kernels, is_paged)
        self._others = loaded.module.state_dict()

    def _take_stock(self, state: Mapping[str, Tensor]) -> None:
        sharing = defaultdict(list)
        for name, tensor in state.items():
            sharing[id(tensor)].append(name)
        self._names = {name: tuple(sharing[id(tensor)]) for name, tensor in state.items()}
        self._layouts = {
            name: (self._sharding.whole_shape(name, tensor.shape), tensor.dtype)
            for name, tensor in state.items()
        }
        self._samples = {self._names[name]: _sample(tensor) for name, tensor in state.items()}
        packed = {name: each for name, each in state.items() if isinstance(each, QuantizedTensor)}
        self._quantized = {
            name: (each.weight.kind, each.is_transposed) for name, each in packed.items()
        }

    def digest(self) -> str:
        return hashlib.sha256(b"".join(self._samples.values())).hexdigest()

    def update(self, state_dict: Mapping[str, Tensor]) -> None:
        """Writes in place, and only once every entry has been checked."""
        self.write(self.check(state_dict))

    @torch.inference_mode()
    def write(self, checked: Mapping[_Names, Tensor]) -> None:
        """Takes whole weights, and keeps this rank's share."""
        changes: dict[Projection, list[tuple[Part, str, Tensor]]] = defaultdict(list)
        for names, tensor in checked.items():
            tensor = tensor.to(self._layouts[names[0]][1])
            if names[0] in self._quantized:
                tensor = quantized_like(tensor, *self._quantized[names[0]])
            tensor = self._sharding.share(names[0], tensor)
            self._samples[names] = _sample(tensor)
            for name in names:
                layer, _, kind = name.rpartition(".")
                if name in self._others:
                    self._others[name].copy_(tensor)
                elif name in self.experts:
                    self.experts[name].assign(tensor)
                elif part := self.parts.get(layer):
                    changes[part.projection].append((part, kind, tensor))
        for projection, its_changes in changes.items():
            projection.assign(its_changes)

    @torch.inference_mode()
    def check(self, state_dict: Mapping[str, Tensor]) -> dict[_Names, Tensor]:
        checked: dict[_Names, Tensor] = {}
        for name, tensor in state_dict.items():
            names = self._check(name, tensor)
            earlier = checked.setdefault(names, tensor)
            if earlier is not tensor and not torch.equal(earlier, tensor.to(earlier)):
                raise ValueError(
                    f"{' and '.join(names)} are tied, but were given different values."
                )
        return checked

    def _check(self, name: str, tensor: Tensor) -> _Names:
        names = self._names.get(self._local_name(str(name)))
        if names is None:
            raise ValueError(f"The served model has no weight named {name}.")
        shape, dtype = self._layouts[names[0]]
        layer, _, kind = names[0].rpartition(".")
        is_joined = (
            kind == "weight" and layer in self.parts and self.parts[layer].projection.is_quantized
        )
        if (names[0] in self._quantized or is_joined) and not self._can_quantize:
            raise ValueError(
                f"{name} cannot be replaced: the checkpoint came quantized, by a method that needs "
                "more than the weights. Serve a plain checkpoint with --quantization to update it."
            )
        if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor that holds values.")
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must be {list(shape)}.")
        if tensor.is_floating_point() != dtype.is_floating_point:
            raise ValueError(f"{name} is {tensor.dtype}, which cannot stand for {dtype}.")
        if not tensor.to(dtype).isfinite().all():
            raise ValueError(f"{name} holds a value that is not finite in {dtype}.")
        return names


def _sample(tensor: Tensor) -> bytes:
    if isinstance(tensor, QuantizedTensor):
        return b"".join(map(_sample, tensor.weight.planes.values()))
    # An odd stride, so that the sample does not stay in one column.
    picked = tensor.detach().flatten()[:: tensor.numel() // _SAMPLE_SIZE | 1]
    return repr(tuple(tensor.shape)).encode() + picked.float().cpu().numpy().tobytes()
