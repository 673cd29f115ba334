"""Libraries that only some users need."""

from importlib import import_module
from typing import Any

from beamwright.errors import ConfigError

_PACKAGES = {"av": "av", "gguf": "gguf", "compressed_tensors": "compressed-tensors"}


def import_extra(module: str, subject: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = _PACKAGES[module.partition(".")[0]]
        raise ConfigError(f"{subject} needs a library: run `pip install {package}`.") from error
