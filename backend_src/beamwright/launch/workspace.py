"""Child processes and scratch files that cannot outlive the process that made them."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from beamwright.launch import janitor


class Workspace:
    """On exit, kills all that `start` started, their children too, and removes `folder`.

    Shared-memory regions whose names start with the folder's name are removed as well.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="beamwright-"))
        # In a group of their own, the children miss the terminal's Ctrl-C and can be stopped in
        # order. The idle leader keeps the group's id from passing to a stranger.
        self._leader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0)
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__, str(self._leader.pid), self.folder],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._children: list[subprocess.Popen[str]] = []

    def start(self, command: Sequence[str], **popen_options: Any) -> subprocess.Popen[str]:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            process_group=self._leader.pid,
            errors="replace",
            **popen_options,
        )
        self._children.append(child)
        return child

    def ascii_name_for(self, folder: str) -> str:
        """Triton's Python ignores the locale, and opens no path that has other characters."""
        if os.path.abspath(folder).isascii():
            return folder
        link = Path(tempfile.mkdtemp(dir=self.folder), "link")
        link.symlink_to(os.path.abspath(folder))
        return str(link)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._janitor.communicate()
        self._leader.communicate()
        for child in self._children:
            child.wait()


def python_module(name: str, *arguments: str) -> list[str]:
    """The command that runs one of our modules, whatever the working directory holds."""
    return [sys.executable, "-P", "-m", name, *arguments]
