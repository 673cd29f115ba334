"""A LoRA adapter as one buffer, so that a kernel reaches all of it from a single address."""

from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from beamwright.kernels.transfers import upload

ENTRY_WORDS = 4
OFFSET_BYTES = 16
"""The unit of an entry's offset, which keeps the matrices aligned for vector loads."""


class LowRankUpdate(NamedTuple):
    """Adds `inputs @ down.T @ up` to a projection's outputs, from column `start` on."""

    down: Tensor
    """`[rank, inputs]`."""
    up: Tensor
    """`[rank, width]`."""
    start: int


class PackedAdapter:
    """The buffer opens with an int32 entry for each layer: offset, rank, start and width.

    At the offset lie `down` and then `up`. A layer that the adapter leaves alone has rank 0.
    """

    def __init__(
        self, updates: Mapping[int, LowRankUpdate], num_layers: int, device: torch.device
    ) -> None:
        """`updates` are on the host, by layer number, in the dtype of the activations."""
        self._entries = np.zeros((num_layers, ENTRY_WORDS), np.int32)
        self._dtype = next(iter(updates.values())).down.dtype
        pieces, size = [self._entries.view(np.uint8).ravel()], self._entries.nbytes
        for layer, (down, up, start) in updates.items():
            self._entries[layer] = size // OFFSET_BYTES, len(up), start, up.shape[1]
            matrices = torch.cat([down.flatten(), up.flatten()]).view(torch.uint8).numpy()
            pieces += [matrices, np.zeros(-len(matrices) % OFFSET_BYTES, np.uint8)]
            size += len(matrices) + len(pieces[-1])
        # A tensor's own memory is aligned, where NumPy's need not be.
        self._buffer = upload(np.concatenate(pieces), np.uint8, device).clone()
        self.address, self.num_bytes = self._buffer.data_ptr(), size
        _by_address[self.address] = self

    @staticmethod
    def at(address: int) -> "PackedAdapter":
        """Finds the adapter at an address, for the reference kernels, which cannot follow
        a pointer.
        """
        return _by_address[address]

    def update_of(self, layer: int, in_features: int) -> LowRankUpdate:
        offset, rank, start, width = self._entries[layer].tolist()
        values = self._buffer[offset * OFFSET_BYTES :].view(self._dtype)
        down, up = values[: rank * (in_features + width)].split([rank * in_features, rank * width])
        return LowRankUpdate(down.view(rank, in_features), up.view(rank, width), start)


_by_address: WeakValueDictionary[int, PackedAdapter] = WeakValueDictionary()
