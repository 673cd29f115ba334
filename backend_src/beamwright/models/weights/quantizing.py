"""`--quantization`: which weights are quantized as they load, and to what."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from beamwright.kernels.quantized import Kind, can_quantize, quantize
from beamwright.models.weights.converting import converting
from beamwright.models.weights.experts import expert_weights
from beamwright.models.weights.projections import READ_DIRECTLY, ROUTERS, is_linear
from beamwright.models.weights.quantized_tensor import QuantizedTensor


def quantized_like(weight: Tensor, kind: Kind, is_transposed: bool) -> QuantizedTensor:
    plain = weight.detach().mT if is_transposed else weight.detach()
    return QuantizedTensor(quantize(plain, kind), weight.dtype, is_transposed)


@contextmanager
def quantizing(model: Any, kind: Kind) -> Iterator[None]:
    """Meanwhile each weight is quantized as it is set, so only one is ever held whole."""
    chosen = dict(_choose(model, kind))
    if not chosen:
        raise ValueError(f"quantization is {kind}, but no layer's inputs are a multiple of 32.")

    def convert(module: nn.Module, name: str, weight: Tensor) -> Tensor | None:
        if (module, name) not in chosen or isinstance(weight, QuantizedTensor):
            return None
        return quantized_like(weight, *chosen[module, name])

    with converting(convert):
        yield


def _choose(model: Any, kind: Kind) -> Iterator[tuple[tuple[nn.Module, str], tuple[Kind, bool]]]:
    """The output layer is int8 either way: at 4 bits it costs more than all the others."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = bool(model.all_tied_weights_keys)
    for path, module in model.named_modules():
        names = expert_weights(module)
        if module is embedding and isinstance(module, nn.Embedding):
            names = {"weight": False}
        elif is_linear(module) and path.rpartition(".")[2] not in (*ROUTERS, *READ_DIRECTLY):
            names = {"weight": isinstance(module, Conv1D)}
        own: Kind = "int8" if module is head or (module is embedding and is_tied) else kind
        for name, is_transposed in names.items():
            if can_quantize(getattr(module, name).shape[-2 if is_transposed else -1]):
                yield (module, name), (own, is_transposed)
