"""Reads an adapter that a caller names while the engine serves, and only from inside one folder."""

import os
import shutil
import tempfile
from pathlib import Path

from torch import Tensor

from beamwright.errors import InvalidRequestError, NotFoundError
from beamwright.models.lora.peft_files import CONFIG_FILE, WEIGHTS_FILE, read_peft_adapter

MAX_CONFIG_BYTES = 2**20
_MAX_PATH_LENGTH = 4096


class LoraDir:
    def __init__(self, folder: str, max_weights_bytes: int) -> None:
        self._folder = folder
        self._limits = {CONFIG_FILE: MAX_CONFIG_BYTES, WEIGHTS_FILE: max_weights_bytes}

    def find(self, lora_path: str) -> Path:
        """A relative path starts at the folder. The answer tells nothing of what lies outside."""
        if not (0 < len(lora_path) <= _MAX_PATH_LENGTH and lora_path.isprintable()):
            allowed = f"1 to {_MAX_PATH_LENGTH} printable characters"
            raise InvalidRequestError.for_field("lora_path", lora_path, allowed)
        # Triton's Python takes file names to be ASCII, and other bytes only in this form.
        found = self._resolve(Path(self._folder, os.fsdecode(lora_path.encode())))
        if found is None:
            raise InvalidRequestError(f"lora_path {lora_path!r} leads outside --lora-dir.")
        if not os.path.isdir(found):
            raise NotFoundError(f"No adapter found: --lora-dir has no folder {lora_path!r}.")
        return found

    def read(self, adapter_folder: Path) -> dict[str, tuple[Tensor, Tensor]]:
        """Reads only safetensors: a pickle's size does not bound the memory that it takes."""
        # From a copy: a mapped file that a trainer saves over would crash the process.
        with tempfile.TemporaryDirectory(prefix="beamwright-lora-") as copy:
            for name, limit in self._limits.items():
                if (file := self._resolve(adapter_folder / name)) is None:
                    raise ValueError(f"its {name} leads outside --lora-dir.")
                if not os.path.isfile(file):
                    raise ValueError(f"it has no {name}.")
                if (size := file.stat().st_size) > limit:
                    raise ValueError(f"its {name} has {size} bytes, but the limit is {limit}.")
                shutil.copyfile(file, Path(copy, name))
            return read_peft_adapter(copy)

    def _resolve(self, path: Path) -> Path | None:
        # At a loop of links, realpath stops following them. A second pass then finds more.
        real = Path(os.path.realpath(path))
        is_whole = os.path.realpath(real) == str(real)
        return real if is_whole and real.is_relative_to(os.path.realpath(self._folder)) else None
