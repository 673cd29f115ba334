"""The ranks that hold one model between them, and how their tensors are put together."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Ranks:
    """Every rank makes the same calls in the same order.

    On a GPU none of them makes the host wait, so a CUDA graph can hold them.
    """

    rank: int = 0
    size: int = 1
    group: Any = None
    """A backend of `torch.distributed`: NCCL for tensors on a GPU, gloo for the others."""
    local_size: int = 1
    """The ranks on this machine, this one among them."""

    def stack(self, tensor: Tensor) -> Tensor:
        """`[ranks, ...]`."""
        if self.group is None:
            return tensor[None]
        stacked = tensor.new_empty(self.size, *tensor.shape)
        if tensor.numel():
            self.group._allgather_base(stacked.view(-1), tensor.contiguous().view(-1)).wait()
        return stacked

    def concatenate(self, tensor: Tensor, dim: int) -> Tensor:
        dim %= tensor.ndim
        return self.stack(tensor).movedim(0, dim).flatten(dim, dim + 1)

    def sum(self, tensor: Tensor) -> Tensor:
        """May overwrite `tensor`."""
        if self.group is None or not tensor.numel():
            return tensor
        if tensor.device.type == "cuda":
            self.group.allreduce([tensor := tensor.contiguous()]).wait()
            return tensor
        # Gloo's own sum takes an order that depends on a row's place in the batch.
        total, *rest = self.stack(tensor).float()
        for part in rest:
            total += part
        return total.to(tensor.dtype, copy=True)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites a contiguous `tensor` with that of rank 0."""
        if self.group is not None and tensor.numel():
            self.group.broadcast([tensor]).wait()
        return tensor

    def can_share(self, heads: int) -> bool:
        return heads % self.size == 0 or self.size % heads == 0

    def share(self, heads: int) -> slice:
        """This rank's heads.

        If there are fewer heads than ranks, neighbouring ranks hold the same.
        """
        first = self.rank * heads // self.size
        return slice(first, first + max(heads // self.size, 1))

    def least(self, values: list[int], device: torch.device) -> list[int]:
        """Each value's least over the ranks. The host waits."""
        if self.group is None:
            return values
        return self.stack(torch.tensor(values, device=device)).amin(0).tolist()

    def wait_for_all(self, device: torch.device) -> None:
        self.least([0], device)


ALONE = Ranks()
