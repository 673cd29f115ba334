"""An adapter fitted to the loaded model."""

import hashlib
import re
from collections.abc import Mapping

from torch import Tensor

from beamwright.kernels.packed_adapter import LowRankUpdate, PackedAdapter
from beamwright.models.lora.directory import AdapterDirectory
from beamwright.models.weights.projections import Part

LAYER_PATH = re.compile(r"\.(?P<layer>\d+)\.(?P<module>.+)")


def make_adaptable(parts: Mapping[str, Part]) -> dict[str, Part]:
    """Numbers the linear layers that see every token, unlike the head and routed experts."""
    adaptable = {
        name: part
        for name, part in parts.items()
        if LAYER_PATH.search(name) and ".experts." not in name
    }
    count = 0
    for projection in dict.fromkeys(part.projection for part in adaptable.values()):
        projection.lora_layers = range(count, count + len(projection.parts))
        count += len(projection.parts)
    return adaptable


class Adapter:
    def __init__(
        self,
        matrices: Mapping[str, tuple[Tensor, Tensor]],
        parts: Mapping[str, Part],
        directory: AdapterDirectory,
    ) -> None:
        """`matrices` holds float32 A and B by layer name, with the scale already in B."""
        updates = dict(_fit(name, *pair, parts) for name, pair in matrices.items())
        self.packed = PackedAdapter(updates, len(parts), directory.device)
        self.num_layers = len(updates)
        is_shared = any(part.cut for part in parts.values())
        self.matrices = matrices if is_shared else {}
        """Kept for the other ranks, which get an adapter with its first request."""
        self.id = directory.enter(self)
        """Above 0. It names this adapter in a step for as long as this object is referenced."""
        digest = hashlib.sha256()
        for name, (down, up) in sorted(matrices.items()):
            digest.update(f"{name} {len(down)} ".encode())
            digest.update(down.contiguous().numpy().data)
            digest.update(up.contiguous().numpy().data)
        self.digest = digest.digest()


def _fit(
    name: str, down: Tensor, up: Tensor, parts: Mapping[str, Part]
) -> tuple[int, LowRankUpdate]:
    if name not in parts:
        raise ValueError(f"it adapts {name}, which is not a linear layer in the model's blocks.")
    part, rank = parts[name], len(down)
    projection, (outputs, inputs) = part.projection, part.shape
    shapes, needed = (down.shape, up.shape), ((rank, inputs), (outputs, rank))
    if shapes != needed:
        raise ValueError(
            f"its matrices for {name} are {list(down.shape)} and {list(up.shape)}, "
            f"but the model needs {list(needed[0])} and {list(needed[1])}."
        )
    down, up = down.to(projection.dtype), up.to(projection.dtype)
    if not (down.isfinite().all() and up.isfinite().all()):
        raise ValueError(f"its matrices for {name} are not finite in {projection.dtype}.")
    if cut := part.cut:
        own = slice(cut.start, cut.stop)
        down, up = (down[:, own], up) if cut.along == "inputs" else (down, up[own])
    layer = projection.lora_layers[projection.parts.index(part)]
    return layer, LowRankUpdate(down, up.T, part.start)
