"""How every kernel here is declared and launched."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


def kernel(*, vectorized: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised on its constants and on the `vectorized` arguments alone.

    Left to itself, Triton compiles again whenever an integer is 1 or a multiple of 16, or a
    pointer changes alignment. That would stall a running batch for seconds.
    """

    def decorate(function: Callable[..., None]) -> Any:
        varying = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if parameter.annotation is not tl.constexpr and name not in vectorized
        ]
        return triton.jit(function, do_not_specialize=varying)

    return decorate


def launch(function: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **options: Any) -> None:
    """Runs on the device of `first`, which need not be the calling thread's current one.

    Only the grid's first axis may pass 65,535.
    """
    if all(grid):
        with torch.cuda.device_of(first):
            function[grid](first, *rest, **options)


def dense(*tensors: Tensor) -> list[Tensor]:
    """Kernels take no strides for their small inputs."""
    return [tensor.contiguous() for tensor in tensors]


@triton.jit
def program_index(AXIS: tl.constexpr) -> tl.tensor:
    """As int64, since an offset into a cache or into logits may pass 2**31."""
    return tl.program_id(AXIS).to(tl.int64)
