"""What a launcher can rely on when a model loads and when it is told to end."""

import gc
import json
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from beamwright.errors import BeamwrightError, ConfigError
from beamwright.triton_backend.repository import DRAIN_SECONDS, LOAD_FAILURE_PREFIX
from beamwright.triton_backend.wire.model_log import ModelLog


@contextmanager
def loading(args: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """Yields the model's config. A failure inside also leaves one line that names its cause."""
    try:
        if int(np.__version__.split(".")[0]) >= 2:
            raise ConfigError(
                f"Triton's Python backend returns empty tensors under NumPy {np.__version__}. "
                "Install 'numpy<2'."
            )
        # Triton's interpreter ignores the environment.
        sys.path += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        # Each open BLS call takes a socket at both of its ends.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        ModelLog.open(args["model_name"])
        yield json.loads(args["model_config"])
    except Exception as error:
        cause = str(error) if isinstance(error, BeamwrightError) else repr(error)
        sys.stderr.write(f"\n{LOAD_FAILURE_PREFIX}{' '.join(cause.split())}\n")
        sys.stderr.flush()
        raise


@contextmanager
def importing() -> Iterator[None]:
    """Modules stay for good. Walking them for garbage would take a sixth of their import."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def drain_on_sigterm(shut_down: Callable[[float], None]) -> None:
    """The first SIGTERM calls `shut_down` with time to drain, and later ones with none."""
    # The stub's main thread waits in C++, where no Python handler runs. The wake-up file does.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.set_wakeup_fd(writer.detach())

    def listen() -> None:
        seconds = DRAIN_SECONDS
        while received := reader.recv(1):
            if received[0] == signal.SIGTERM:
                threading.Thread(target=shut_down, args=(seconds,), daemon=True).start()
                seconds = 0

    threading.Thread(target=listen, name="beamwright-sigterm", daemon=True).start()
