"""Starts the sandbox's helper process without torch and transformers.

xgrammar imports both, which takes seconds and hundreds of megabytes, for functions that a trial
never calls.
"""

import importlib
import sys
from types import ModuleType

from beamwright.text.tokenizer import keep_torch_out


class _Unused:
    """Stands for any class, function or constant."""

    def __init__(self, *arguments: object, **keywords: object) -> None: ...


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> type[_Unused]:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unused


if __name__ == "__main__":
    # xgrammar's bindings do without torch, but would use a stand-in.
    keep_torch_out()
    importlib.import_module("tvm_ffi")
    sys.modules.update({name: _StandIn(name) for name in ("torch", "transformers")})

    from beamwright.constraints.grammars.trials import main

    main()
