import subprocess

import numpy as np
import pytest

from beamwright.errors import ConfigError
from beamwright.launch.addresses import Addresses
from beamwright.launch.tritonserver import TritonServer
from beamwright.launch.workspace import Workspace


def test_the_wheels_server_is_refused_under_numpy_2(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)
    monkeypatch.setattr(np, "__version__", "2.1.0")
    with Workspace() as workspace, pytest.raises(ConfigError, match=r"NumPy 2\.1\.0.*numpy<2"):
        TritonServer(workspace)


def test_a_folder_gets_an_ascii_name_only_if_it_needs_one(tmp_path, monkeypatch):
    folder = tmp_path / "josé" / "model"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder.parent)
    with Workspace() as workspace:
        assert workspace.ascii_name_for(str(tmp_path)) == str(tmp_path)
        link = workspace.ascii_name_for("model")
        assert link.isascii()
        assert folder.samefile(link)
    assert folder.is_dir()


def test_a_server_on_path_comes_first_and_keeps_its_own_backends(tmp_path, monkeypatch):
    (tmp_path / "tritonserver").symlink_to("/bin/echo")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    addresses = Addresses(host="127.0.0.1", http_port=1, grpc_port=2, metrics_port=3)
    with Workspace() as workspace:
        process = TritonServer(workspace).start(
            tmp_path, addresses, flags=[], environment={}, output=subprocess.PIPE
        )
        flags, _ = process.communicate()
    assert process.args[0] == str(tmp_path / "tritonserver")
    assert "--metrics-address=127.0.0.1" in flags
    assert "--backend-directory" not in flags
