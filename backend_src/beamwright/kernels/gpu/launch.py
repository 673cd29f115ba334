"""How every kernel here is declared and launched."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ALIGNMENT = 16


class Kernel:
    """A function with two variants: one for when all its `vectorized` arguments are aligned.

    Left to itself, Triton compiles again whenever any integer is 1 or a multiple of 16, or any
    pointer changes alignment, as a slice of logits may. That would stall a batch for seconds.
    """

    def __init__(self, function: Callable[..., None], vectorized: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters
        varying = [name for name, each in parameters.items() if each.annotation is not tl.constexpr]
        self._places = [list(parameters).index(name) for name in vectorized]
        self._general = triton.jit(function, do_not_specialize=varying)
        self._aligned = triton.jit(
            function, do_not_specialize=[name for name in varying if name not in vectorized]
        )

    def variant_for(self, arguments: tuple[Any, ...]) -> Any:
        is_aligned = all(_is_aligned(arguments[place]) for place in self._places)
        return self._aligned if is_aligned else self._general


def _is_aligned(argument: Tensor | int | None) -> bool:
    value = argument.data_ptr() if isinstance(argument, Tensor) else argument or 0
    return value % _ALIGNMENT == 0


def kernel(*, vectorized: tuple[str, ...] = ()) -> Callable[[Callable[..., None]], Kernel]:
    return partial(Kernel, vectorized=vectorized)


def launch(function: Kernel, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Runs on the device of the first argument, which need not be the thread's current one.

    Only the grid's first axis may pass 65,535.
    """
    # Triton's own default changes between releases.
    options.setdefault("enable_fp_fusion", True)
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            function.variant_for(arguments)[grid](*arguments, **options)


def dense(*tensors: Tensor) -> list[Tensor]:
    """Kernels take no strides for their small inputs."""
    return [tensor.contiguous() for tensor in tensors]


@triton.jit
def program_index(AXIS: tl.constexpr) -> tl.tensor:
    """The program's id as int64, since an offset into a cache or into logits may pass 2**31."""
    return tl.program_id(AXIS).to(tl.int64)
