"""Changes weights as transformers' loader sets them, so that only one is ever held unchanged."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

Convert = Callable[[nn.Module, str, Tensor], Tensor | None]
"""Takes a layer, a weight's name and its value. Returns the new value, or None to keep it."""


def converting(convert: Convert) -> AbstractContextManager[Any]:
    """Applies `convert` to each weight that loads. When nested, the outermost acts first."""

    def register(module: nn.Module, name: str, weight: Any) -> Any:
        if (converted := convert(module, name, weight)) is None:
            return None
        parameter: Any = nn.Parameter(converted, requires_grad=False)
        parameter._is_hf_initialized = True
        return parameter

    return nn.modules.module.register_module_parameter_registration_hook(register)
