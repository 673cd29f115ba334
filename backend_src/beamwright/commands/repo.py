"""Write a configured model repository for a Triton server of your own."""

import argparse
import os
import shlex
import tempfile
from pathlib import Path

from beamwright.commands import engine_flags
from beamwright.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="may hold other models already")
    parser.add_argument(
        "--force", action="store_true", help="replace files of the same names that differ"
    )
    engine_flags.add_repository_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    # The server will have another working directory.
    config = engine_flags.with_folders_renamed(
        engine_flags.engine_config_from(arguments), os.path.abspath
    )
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        engine_flags.write_repository_from(arguments, config, draft)
        files = {
            arguments.folder / path.relative_to(draft): path.read_bytes()
            for path in sorted(draft.rglob("*"))
            if path.is_file()
        }
    changed = {path: content for path, content in files.items() if not _holds(path, content)}
    taken = [path for path in changed if os.path.lexists(path)]
    if taken and not arguments.force:
        raise ConfigError(
            f"Nothing was written, since these exist and differ: {', '.join(map(str, taken))}. "
            "--force replaces them."
        )
    for path, content in changed.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # Or the write would go through a link, into its target.
        path.write_bytes(content)
    command = ["tritonserver", f"--model-repository={arguments.folder.resolve()}"]
    print(f"Wrote the models for {config.model}. Serve them with:\n  {shlex.join(command)}")


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
