"""Carries the leader's messages to every follower."""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from beamwright.kernels.collectives import Ranks

_FRAME_BYTES = 2048
"""Sent at once, with the message's length. A step's plan mostly fits."""
_WORD = 8


class Channel:
    """A message's tensors go from device to device in one piece, so the host never waits."""

    def __init__(self, hosts: Ranks, devices: Ranks, device: torch.device) -> None:
        self._hosts, self._devices, self._device = hosts, devices, device

    def send(self, message: object) -> None:
        pickler = _Pickler(stream := io.BytesIO(), self._device)
        pickler.dump(message)
        sizes = stream.tell().to_bytes(_WORD) + pickler.tensor_bytes.to_bytes(_WORD)
        raw = bytearray(sizes + stream.getvalue()).ljust(_FRAME_BYTES)
        for part in torch.frombuffer(raw, dtype=torch.uint8).tensor_split([_FRAME_BYTES]):
            self._hosts.broadcast(part)
        if pickler.pieces:
            self._devices.broadcast(torch.cat(pickler.pieces))

    def receive(self) -> Any:
        raw = self._receive_bytes(_FRAME_BYTES)
        length, tensor_bytes = int.from_bytes(raw[:_WORD]), int.from_bytes(raw[_WORD : 2 * _WORD])
        raw = raw[2 * _WORD :]
        raw += self._receive_bytes(max(length - len(raw), 0))
        packed = torch.empty(tensor_bytes, dtype=torch.uint8, device=self._device)
        return _Unpickler(io.BytesIO(raw), self._devices.broadcast(packed)).load()

    def _receive_bytes(self, count: int) -> bytes:
        return self._hosts.broadcast(torch.empty(count, dtype=torch.uint8)).numpy().tobytes()


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, device: torch.device) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.pieces: list[Tensor] = []
        self.tensor_bytes, self._device = 0, device

    def persistent_id(self, each: object) -> tuple | None:
        if not isinstance(each, Tensor) or each.device != self._device:
            return None
        offset, raw = self.tensor_bytes, each.detach().reshape(-1).contiguous()
        self.pieces.append(raw := raw.as_strided(raw.shape, [1]).view(torch.uint8))
        if padding := -len(raw) % _WORD:
            self.pieces.append(raw.new_empty(padding))
        self.tensor_bytes += len(raw) + padding
        return offset, len(raw), each.dtype, tuple(each.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, packed: Tensor) -> None:
        super().__init__(stream)
        self._packed = packed

    def persistent_load(self, place: Any) -> Tensor:
        offset, size, dtype, shape = place
        return self._packed[offset : offset + size].view(dtype).view(shape)
