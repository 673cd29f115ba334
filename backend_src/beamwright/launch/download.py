"""Brings a model's files into the Hugging Face cache, in a process of its own.

Checking an architecture imports torch, which the launcher should not hold for the server's life.
The process shows progress on standard error, and gives a refusal on standard output.
"""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.gguf_files import is_gguf, open_gguf

_LISTING_SECONDS = 10
_SETTINGS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken")
_TRAINING_RECORDS = ("_results.json", "trainer_state.json")
_TEMPLATE_FOLDER = "additional_chat_templates/"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS_BY_PREFERENCE = (
    "model.safetensors",
    "model-*.safetensors",
    "model.safetensors-*.safetensors",
    "pytorch_model*.bin",
    *_ADAPTER_WEIGHTS,
)


def choose_files(
    listing: Iterable[str], with_code: bool, is_adapter: bool = False
) -> tuple[list[str], list[str]]:
    """The small files, and the weights in one format: a repository may hold them in five.

    An adapter's repository may also hold the model that it was merged into.
    """
    names = [name for name in listing if "/" not in name.removeprefix(_TEMPLATE_FOLDER)]
    names = [name for name in names if not name.endswith(_TRAINING_RECORDS)]
    patterns = (*_SETTINGS, "*.py") if with_code else _SETTINGS
    settings = [name for name in names if any(fnmatch(name, pattern) for pattern in patterns)]
    kinds = _ADAPTER_WEIGHTS if is_adapter else _WEIGHTS_BY_PREFERENCE
    formats = ([name for name in names if fnmatch(name, kind)] for kind in kinds)
    return settings, next(filter(None, formats), [])


def download(
    name: str,
    revision: str | None = None,
    *,
    is_adapter: bool,
    trust_remote_code: bool,
    ranks: int = 1,
) -> None:
    if is_gguf(name) and not is_adapter:
        open_gguf(name, revision)
        return
    try:
        listing = hub.model_info(name, revision=revision, timeout=_LISTING_SECONDS).siblings or []
    except Exception as error:  # Which HTTP library raises it depends on the hub's version.
        if not _is_cached(name, revision, "adapter_config.json" if is_adapter else "config.json"):
            raise ConfigError(_why_not_found(name, revision, error)) from None
        return
    files = (file.rfilename for file in listing)
    settings, weights = choose_files(files, trust_remote_code, is_adapter)
    choices = [file.rfilename for file in listing if file.rfilename.endswith(".gguf")]
    if choices and not weights:
        raise ConfigError(f"{name} holds GGUF files. Name one, as in {name}:{choices[0]}.")
    if not weights:
        wanted = " or ".join(_ADAPTER_WEIGHTS) if is_adapter else "safetensors or PyTorch weights"
        raise ConfigError(f"{name} has no {wanted}.")
    if not is_adapter and not all(_is_cached(name, revision, file) for file in weights):
        from beamwright.models.loading import check_divisible
        from beamwright.models.support import check_supported

        _fetch(name, revision, settings)
        check_supported(name, trust_remote_code, revision)
        if ranks > 1:
            source = EngineConfig(
                model=name, revision=revision, trust_remote_code=trust_remote_code
            )
            check_divisible(replace(source, tensor_parallel_size=ranks))
    _fetch(name, revision, settings + weights)


def _fetch(name: str, revision: str | None, files: list[str]) -> None:
    missing = [file for file in files if not _is_cached(name, revision, file)]
    if missing:
        print(f"Downloading from {name}: {', '.join(missing)}", file=sys.stderr)
    for file in files:
        try:
            hub.hf_hub_download(name, file, revision=revision)
        except Exception as error:
            raise ConfigError(
                f"Cannot get {file}: {_why_not_found(name, revision, error)}"
            ) from None


def _is_cached(name: str, revision: str | None, file: str) -> bool:
    try:
        return isinstance(hub.try_to_load_from_cache(name, file, revision=revision), str)
    except hub_errors.HFValidationError:
        return False


def _why_not_found(name: str, revision: str | None, error: Exception) -> str:
    if isinstance(error, hub_errors.RevisionNotFoundError):
        return f"{name} has no revision {revision or 'main'} on the Hugging Face Hub."
    if isinstance(error, hub_errors.GatedRepoError):
        return f"{name} is gated: accept its terms on the Hugging Face Hub, then set HF_TOKEN."
    if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
        return (
            f"{name} is neither a folder nor a model on the Hugging Face Hub "
            "(a private one needs HF_TOKEN)."
        )
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    source = f"{name} at revision {revision}" if revision else name
    return f"{source} is not a folder, is not cached, and could not be downloaded: {reason}"


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model")
    parser.add_argument("--revision", help="of the model")
    parser.add_argument("--ranks", type=int, default=1, help="that will hold the model")
    parser.add_argument("--draft-model")
    parser.add_argument("--adapter", action="append", default=[])
    parser.add_argument("--trust-remote-code", action="store_true")
    arguments = parser.parse_args()
    fetch = partial(download, trust_remote_code=arguments.trust_remote_code)
    try:
        if arguments.model:
            fetch(arguments.model, arguments.revision, is_adapter=False, ranks=arguments.ranks)
        if arguments.draft_model:
            fetch(arguments.draft_model, is_adapter=False)
        for name in arguments.adapter:
            fetch(name, is_adapter=True)
    except ConfigError as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
