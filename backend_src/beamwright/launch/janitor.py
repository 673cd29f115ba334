"""Ends a process group and removes its files once standard input closes.

The kernel closes that pipe however the launcher ends, SIGKILL included. This file runs as a
script, with the standard library alone, so that it stays a few megabytes.
"""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")


def main() -> None:
    group, folder = int(sys.argv[1]), Path(sys.argv[2])
    # A service manager signals every process of a service at once.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.read()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
    for region in SHARED_MEMORY.glob(f"{folder.name}*"):
        region.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
