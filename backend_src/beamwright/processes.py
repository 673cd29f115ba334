"""Starts one of Beamwright's modules in a process of its own, from inside an engine."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def start_module(
    module: str, *arguments: object, stdin: Any, environment: Mapping[str, str] | None = None
) -> "subprocess.Popen[bytes]":
    # Inside Triton's stub, sys.executable need not be Python.
    python = Path(sys.exec_prefix, "bin", "python{}.{}".format(*sys.version_info))
    return subprocess.Popen(
        [python, "-P", "-m", module, *map(str, arguments)],
        stdin=stdin,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **(environment or {})},
    )
