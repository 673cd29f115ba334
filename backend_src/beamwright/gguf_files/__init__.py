"""Finds a GGUF model, and writes its config and tokenizer as a folder that transformers reads.

A file's header takes seconds to parse and several processes need it, so the folder is kept in the
Hugging Face cache. Nothing here imports torch.
"""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from beamwright.errors import ConfigError
from beamwright.extras import import_extra
from beamwright.gguf_files.config import build_config
from beamwright.gguf_files.vocabulary import save_tokenizer

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_TABLE = "gguf_tensors.json"


class TensorPlace(NamedTuple):
    file: str
    type: str
    shape: list[int]
    offset: int
    size: int


@dataclass(frozen=True)
class GgufModel:
    folder: Path
    """Holds the config and the tokenizer that were made from the file."""
    architecture: str
    tensors: Mapping[str, TensorPlace]


def is_gguf(model: str) -> bool:
    """No other kind of model is a single file."""
    return os.path.isfile(model) or (str(model).endswith(".gguf") and not os.path.isdir(model))


def settings_of(model: str, revision: str | None) -> tuple[str, str | None]:
    """The name and revision under which transformers finds any model's config and tokenizer."""
    if os.path.isdir(model) and not Path(model, "config.json").exists():
        for file in sorted(Path(model).glob("*.gguf")):
            raise ConfigError(f"{model} is a folder of GGUF files. Name one, such as {file}.")
    if ":" in str(model) and not (is_gguf(model) or os.path.exists(model)):
        raise ConfigError(f"{model} is no folder. A GGUF file on the hub is named repo:file.gguf.")
    return (str(open_gguf(model, revision).folder), None) if is_gguf(model) else (model, revision)


def gguf_library() -> Any:
    return import_extra("gguf", "A GGUF file")


def open_gguf(model: str, revision: str | None = None) -> GgufModel:
    """`model` is a path or `repo:file`. A hub's file is downloaded unless it is cached."""
    gguf_library()
    try:
        files = [_locate(name, revision) for name in _parts(str(model))]
        folder = _folder_for(files)
        if not (folder / _TABLE).exists():
            _write_folder(files, folder)
    except Exception as error:  # The hub's client and the parser raise many kinds.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(f"Cannot read {model}: {cause}") from error
    table = json.loads((folder / _TABLE).read_text())
    places = {name: TensorPlace(*place) for name, place in table["tensors"].items()}
    return GgufModel(folder, table["architecture"], places)


def _parts(model: str) -> list[str]:
    if os.path.islink(model) and not model.endswith(".gguf"):
        model = os.path.join(os.path.dirname(model), os.readlink(model))
    if not (split := _SPLIT.search(model)):
        return [model]
    stem, count = model[: split.start()], int(split[1])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _locate(name: str, revision: str | None) -> Path:
    repo, _, file = name.partition(":")
    if file and not os.path.exists(name):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repo, file, revision=revision)).resolve()
    if not os.path.isfile(name):
        raise ValueError(f"there is no file {name}. One on the hub is named as repo:file.")
    if revision:
        raise ValueError(f"revision is {revision!r}, but a local file has none.")
    return Path(name).resolve()


def _folder_for(files: list[Path]) -> Path:
    """A new file, or new code to read it, gets a new folder."""
    from importlib.metadata import version

    from huggingface_hub.constants import HF_ASSETS_CACHE

    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    digest = hashlib.sha256(repr((stamps, version("transformers"))).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return Path(HF_ASSETS_CACHE, "beamwright", "gguf", digest.hexdigest()[:24])


def _write_folder(files: list[Path], folder: Path) -> None:
    metadata: dict[str, Any] = {}
    tensors = {}
    for file in reversed(files):
        reader = _parse(file)
        metadata |= {key: field.contents() for key, field in reader.fields.items()}
        for each in reader.tensors:
            shape, sizes = each.shape[::-1].tolist(), (int(each.data_offset), int(each.n_bytes))
            tensors[each.name] = TensorPlace(str(file), each.tensor_type.name, shape, *sizes)
    config = build_config(metadata, {name: place.shape for name, place in tensors.items()})
    folder.parent.mkdir(parents=True, exist_ok=True)
    unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        (unfinished / "config.json").write_text(json.dumps(config))
        save_tokenizer(metadata, unfinished)
        table = {"architecture": metadata["general.architecture"], "tensors": tensors}
        (unfinished / _TABLE).write_text(json.dumps(table))
        unfinished.chmod(0o755)
        unfinished.rename(folder)
    except OSError:
        if not (folder / _TABLE).exists():  # Else another process was first.
            raise
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def _parse(file: Path) -> Any:
    with file.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ValueError("it is not a GGUF file.")
    try:
        reader = gguf_library().GGUFReader(file)
    except (ValueError, IndexError, KeyError) as error:
        raise ValueError("it is cut short, damaged or of an unknown version.") from error
    if reader.byte_order != "I":
        raise ValueError("its byte order is not this machine's.")
    return reader
