"""Child processes and scratch files that cannot outlive the process that made them."""

import contextlib
import fcntl
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from beamwright.launch import janitor

_DYING_SECONDS = 30
"""A killed process holds its memory, on a GPU too, until the kernel has taken it apart."""
_POLL_SECONDS = 0.02


class Workspace:
    """On exit, kills all that `start` started, their children too, and removes `folder`.

    Shared-memory regions whose names start with the folder's name are removed as well.
    """

    def __init__(self, inside: "Workspace | None" = None) -> None:
        """A workspace `inside` another may close first, and at the latest closes with the
        outer one.
        """
        outer = inside.folder if inside else None
        prefix = f"{outer.name}-" if outer else "beamwright-"
        self.folder: Path = Path(tempfile.mkdtemp(prefix=prefix, dir=outer))
        # systemd removes old files from /tmp, but not from a folder that is locked.
        self._lock = os.open(self.folder, os.O_RDONLY)
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, fcntl.LOCK_SH)
        # In a group of their own, the children miss the terminal's Ctrl-C and can be stopped in
        # order. The idle leader keeps the group's id from passing to a stranger.
        self._leader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=0)
        self._janitor = subprocess.Popen(
            [sys.executable, "-I", "-S", janitor.__file__, str(self._leader.pid), self.folder],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        self._children: list[subprocess.Popen[str]] = []
        self._inner: list[Workspace] = []
        self._is_closed = False
        if inside:
            inside._inner = [*(one for one in inside._inner if not one._is_closed), self]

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

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        for inner in self._inner:
            inner.close()
        self._janitor.communicate()
        self._leader.communicate()
        for child in self._children:
            child.wait()
        _wait_for_group(self._leader.pid)
        os.close(self._lock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def python_module(name: str, *arguments: str) -> list[str]:
    """The command that runs one of our modules, whatever the working directory holds."""
    return [sys.executable, "-P", "-m", name, *arguments]


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _wait_for_group(group: int) -> None:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group:
                members.append(psutil.Process(pid))
    deadline = time.monotonic() + _DYING_SECONDS
    while any(map(_has_threads, members)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    # A container's first process inherits the orphans, and nobody else would reap them.
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            pass


def _has_threads(process: psutil.Process) -> bool:
    """A process shows as a zombie as soon as its first thread has gone."""
    try:
        return is_alive(process) or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
