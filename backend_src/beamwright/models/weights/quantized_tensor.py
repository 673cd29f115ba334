"""A quantized weight that transformers takes for a plain tensor, until the kernels hold it.

So its loader can rename, stack and split quantized weights by its own rules. Whatever would cut
through a row, and all arithmetic, gets a plain copy that lasts for that one operation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from beamwright.kernels.quantized import Quantized, can_join, join

_aten = torch.ops.aten


class QuantizedTensor(Tensor):
    weight: Quantized
    is_transposed: bool
    """Its last two axes are the inputs and then the outputs."""

    def __new__(
        cls, weight: Quantized, dtype: torch.dtype, is_transposed: bool = False
    ) -> "QuantizedTensor":
        *groups, outputs, inputs = weight.shape
        shape = (*groups, inputs, outputs) if is_transposed else weight.shape
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=weight.device)
        tensor.weight, tensor.is_transposed = weight, is_transposed
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, _: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        first, named = arguments[0], named or {}
        if rule := _RULES.get(operation.overloadpacket):
            # Torch treats some results as views, which must be of the same mode as their source.
            with torch.inference_mode(isinstance(first, Tensor) and first.is_inference()):
                if (result := rule(*arguments, **named)) is not None:
                    return result
        # In inference mode, operations such as `mT` and `to` come whole.
        if (result := operation.decompose(*arguments, **named)) is not NotImplemented:
            return result
        if isinstance(first, cls) and operation._schema.is_mutable:
            raise ValueError(f"{operation} cannot change a quantized weight.")
        with torch.inference_mode(isinstance(first, Tensor) and first.is_inference()):
            arguments, named = tree_map_only(cls, cls.plain, (arguments, named))
        return operation(*arguments, **named)

    def plain(self) -> Tensor:
        weight = self.weight.dequantize(self.dtype)
        return weight.mT.contiguous() if self.is_transposed else weight

    def part(self, dim: int, start: int, stop: int) -> Tensor:
        """A copy. It is plain only if it cuts rows where no kernel can."""
        if (axis := self._axis(dim)) == -1:
            weight = self.weight.columns(start, stop)
        else:
            weight = self.weight.map(lambda each: each.narrow(axis, start, stop - start), axis)
        if weight is None:
            return self.plain().narrow(dim, start, stop - start).contiguous().clone()
        return self._with(weight.map(lambda plane: plane.contiguous().clone(), axis=0))

    def _with(self, weight: Quantized) -> "QuantizedTensor":
        return QuantizedTensor(weight, self.dtype, self.is_transposed)

    def _axis(self, dim: int) -> int:
        """The axis of `weight` that `dim` means, counted from the end: -1 is the inputs."""
        axis = dim % self.ndim - self.ndim
        return -3 - axis if self.is_transposed and axis > -3 else axis


def has_quantized_weights(model: torch.nn.Module) -> bool:
    return any(isinstance(weight, QuantizedTensor) for weight in model.parameters())


def unwrapped(weight: Tensor) -> Tensor | Quantized:
    """What a kernel set is given for `[..., out, in]`."""
    if not isinstance(weight, QuantizedTensor):
        return weight
    if weight.is_transposed:
        raise ValueError("its weights are quantized along their outputs.")
    return weight.weight


def _same(tensor: QuantizedTensor, *_: Any, **__: Any) -> Tensor:
    return tensor._with(tensor.weight)


def _converted(tensor: QuantizedTensor, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    weight, dtype = tensor.weight.to(device or tensor.device), dtype or tensor.dtype
    return QuantizedTensor(weight, dtype, tensor.is_transposed) if dtype.is_floating_point else None


def _transposed(tensor: QuantizedTensor, first: int = -2, second: int = -1) -> Tensor | None:
    if {tensor._axis(first), tensor._axis(second)} != {-1, -2}:
        return None
    return QuantizedTensor(tensor.weight, tensor.dtype, not tensor.is_transposed)


def _permuted(tensor: QuantizedTensor, dims: Sequence[int]) -> Tensor | None:
    moved = [dim for at, dim in enumerate(dims) if dim % tensor.ndim != at]
    return _transposed(tensor, *moved) if len(moved) == 2 else None


def _sliced(tensor: QuantizedTensor, dim: int = 0, *bounds: int) -> Tensor | None:
    if (axis := tensor._axis(dim)) == -1:
        return None
    return tensor._with(tensor.weight.map(lambda each: _aten.slice(each, axis, *bounds), axis))


def _split(tensor: QuantizedTensor, sizes: Any, dim: int = 0) -> list[Any] | None:
    if tensor._axis(dim) == -1:
        return None
    places = torch.arange(tensor.shape[dim], device="cpu").split(sizes)
    return [_sliced(tensor, dim, int(each[0]), int(each[-1]) + 1) for each in places]


def _selected(tensor: QuantizedTensor, dim: int, index: int) -> Tensor | None:
    if (axis := tensor._axis(dim)) > -3:
        return None
    return tensor._with(tensor.weight.map(lambda each: each.select(axis, index), axis))


def _joined(tensors: Sequence[Any], dim: int = 0) -> Tensor | None:
    if not all(isinstance(each, QuantizedTensor) for each in tensors):
        return None
    weights, axis = [each.weight for each in tensors], tensors[0]._axis(dim)
    if axis == -1 or len({each.is_transposed for each in tensors}) > 1:
        return None
    if not can_join(weights, axis):
        raise ValueError("Its parts are quantized in different ways.")
    return tensors[0]._with(join(weights, axis))


def _stacked(tensors: Sequence[Any], dim: int = 0) -> Tensor | None:
    if dim or not all(isinstance(each, QuantizedTensor) for each in tensors):
        return None
    return _joined([each._with(each.weight.map(lambda plane: plane[None], 0)) for each in tensors])


def _looked_up(table: Any, token_ids: Tensor, *_: Any) -> Tensor | None:
    if not isinstance(table, QuantizedTensor) or table.is_transposed:
        return None
    rows = table.weight.rows(token_ids.flatten()).dequantize(table.dtype)
    return rows.unflatten(0, token_ids.shape)


def _overwritten(target: Any, source: Any, *_: Any) -> Tensor | None:
    if not isinstance(target, QuantizedTensor) or not isinstance(source, QuantizedTensor):
        return None
    target.weight.copy_(source.weight)
    return target


_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((_aten.detach, _aten.alias), _same),
    **dict.fromkeys((_aten.t, _aten.transpose), _transposed),
    **dict.fromkeys((_aten.split, _aten.split_with_sizes), _split),
    _aten._to_copy: _converted,
    _aten.permute: _permuted,
    _aten.slice: _sliced,
    _aten.select: _selected,
    _aten.cat: _joined,
    _aten.stack: _stacked,
    _aten.embedding: _looked_up,
    _aten.copy_: _overwritten,
}
"""The operations that keep a tensor quantized. A rule returns None where it cannot."""
