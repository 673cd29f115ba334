"""Finds `tritonserver` and starts it: the one on PATH, else the one in NVIDIA's wheel."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from beamwright.errors import ConfigError
from beamwright.launch.addresses import Addresses, bracketed
from beamwright.launch.workspace import Workspace

STUB_NAME = "triton_python_backend_stub"


class TritonServer:
    """An installed server that can run this interpreter's packages."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        # A stub takes its site-packages from the first Python on PATH.
        programs = Path(sys.executable).parent
        prefix = Path(workspace.ascii_name_for(str(programs.parent)))
        self._environment = {"PATH": _prepended("PATH", prefix / programs.name)}
        if on_path := shutil.which("tritonserver"):
            self._command = [on_path]
            return
        root = _wheel_root()
        backends = _link_backends(root, workspace.folder / "backends")
        self._command = [str(root / "bin" / "tritonserver"), f"--backend-directory={backends}"]
        self._environment["LD_LIBRARY_PATH"] = _prepended(
            "LD_LIBRARY_PATH",
            root.parents[1] / "nvidia_pytriton.libs",
            Path(sysconfig.get_config_var("LIBDIR")),
        )

    def start(
        self,
        repository: Path,
        addresses: Addresses,
        workspace: Workspace | None = None,
        *,
        flags: Sequence[str],
        environment: Mapping[str, str],
        output: int | IO[str],
    ) -> subprocess.Popen[str]:
        """`workspace` gets the processes and shared memory, if not the one that has the files."""
        workspace = workspace or self._workspace
        # The notation of libevhtp, which is Triton's HTTP server.
        http_host = f"ipv6:{addresses.host}" if ":" in addresses.host else addresses.host
        command = [
            *self._command,
            f"--model-repository={repository}",
            f"--backend-config=python,shm-region-prefix-name={workspace.folder.name}-",
            f"--http-address={http_host}",
            f"--grpc-address={bracketed(addresses.host)}",
            f"--metrics-address={http_host}",
            f"--http-port={addresses.http_port}",
            f"--grpc-port={addresses.grpc_port}",
            f"--metrics-port={addresses.metrics_port}",
            *flags,
        ]
        return workspace.start(
            command,
            env={**os.environ, **self._environment, **environment},
            stdout=output,
            stderr=subprocess.STDOUT,
        )


def _wheel_root() -> Path:
    package = importlib.util.find_spec("pytriton")
    if package is None or package.origin is None:
        raise ConfigError(
            "There is no tritonserver on PATH, and nvidia-pytriton, which brings one for Linux, "
            "is not installed."
        )
    if np.lib.NumpyVersion(np.__version__).major >= 2:
        raise ConfigError(
            f"The server in nvidia-pytriton returns empty tensors under NumPy {np.__version__}. "
            "Run: pip install 'numpy<2'"
        )
    return Path(package.origin).parent / "tritonserver"


def _link_backends(root: Path, backends: Path) -> Path:
    """The wheel has a stub for each Python version, and none where the backend looks for it."""
    python = backends / "python"
    python.mkdir(parents=True)
    stub = root / "python_backend_stubs" / sysconfig.get_python_version() / STUB_NAME
    for source in (stub, *(root / "backends" / "python").iterdir()):
        (python / source.name).symlink_to(source)
    return backends


def _prepended(variable: str, *folders: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
