"""Other people's programs, run for the length of a check."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

from tests.support.docs import ROOT
from tests.support.server import HOST, START_SECONDS, free_ports, wait_until

ROUTER = ROOT / ".venv-router/bin/vllm-router"
_LOG_LINES_SHOWN = 60


@contextmanager
def running(command, is_ready=lambda: True, **popen_options):
    """Prints the end of its log afterwards, which pytest shows if the check failed."""
    with tempfile.NamedTemporaryFile("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, **popen_options)
        try:
            wait_until(lambda: process.poll() is not None or is_ready(), START_SECONDS)
            assert process.poll() is None, f"{command[0]} ended with {process.returncode}."
            yield process
        finally:
            process.kill()
            process.wait()
            lines = Path(log.name).read_text(errors="replace").splitlines()
            print(f"The log of {command[0]}:", *lines[-_LOG_LINES_SHOWN:], sep="\n")


def answers(url, headers=None, context=None):
    try:
        with urlopen(Request(url, headers=headers or {}), timeout=5, context=context):
            return True
    except OSError:
        return False


@contextmanager
def running_router(replica_urls, *flags):
    """Yields its URL. It has the flags that docs/deployment.md gives."""
    port, metrics_port = free_ports(2)
    url = f"http://{HOST}:{port}"
    command = [
        *(ROUTER, f"--host={HOST}", f"--port={port}", f"--prometheus-port={metrics_port}"),
        *("--worker-startup-check-interval=1", "--health-check-interval-secs=1"),
        *(*flags, "--worker-urls", *replica_urls),
    ]
    with running(command, lambda: answers(f"{url}/readiness")):
        yield url
