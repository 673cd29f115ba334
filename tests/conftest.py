"""Servers that all tests share, since each start takes a while. Tests must leave them idle."""

import fcntl
import gc
import os
from pathlib import Path

import pytest

from tests.support.server import running_server

# Read when torch loads. The cores are the test processes', so a second thread mostly waits.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

_SMALL_CACHE = "--kv-cache-tokens=16384"
_SLOWEST_FOLDERS = "gpu", "launch", "end_to_end", "release", "ranks", "engine", "http_api"
_FREEZING = {"freeze": gc.freeze, "unfreeze": gc.unfreeze}
_SHARED_SERVERS = {"gpt2_server", "chat_server", "tiny_server", "agent_server"}


def pytest_configure(config):
    config.addinivalue_line("markers", "extended: a sweep, a soak or a large model; in test-all")
    config.addinivalue_line("markers", "alone: the other test process waits while this one runs")
    config.option.loadscopereorder = False  # It would take many tests for much time.


def pytest_unconfigure():
    """What stays frozen is never freed, and the kernel language's bindings report it as leaks."""
    gc.unfreeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A file stays in one process, and so do all that share a server, so none starts twice.

    The long runs come first, which lets the processes end together.
    """
    if hasattr(config, "workerinput"):
        sharing = {item.path for item in items if _SHARED_SERVERS.intersection(item.fixturenames)}
        for item in items:
            group = "shared-servers" if item.path in sharing else item.nodeid.partition("::")[0]
            # These fork their followers from one process, which takes a while to start.
            group = "ranks" if item.path.parent.name == "ranks" else group
            item.add_marker(pytest.mark.xdist_group(group))
        ranks = {folder: rank for rank, folder in enumerate(_SLOWEST_FOLDERS)}
        items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))
        items.sort(key=lambda item: item.path not in sharing)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if not hasattr(item.config, "workerinput"):
        return (yield)
    folder = Path(item.config.option.basetemp).parent
    with open(folder / "running.lock", "w") as running:
        # Without the queue, a run of short tests could keep the lock from a waiting one for ever.
        with open(folder / "queue.lock", "w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            is_alone = item.get_closest_marker("alone")
            fcntl.flock(running, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            # Closing is not enough while a forked child has the file.
            fcntl.flock(running, fcntl.LOCK_UN)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave no garbage worth looking for."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """An engine collects garbage as it starts and ends, and thaws what is frozen for that.

    With torch imported, that takes longer than a tiny engine's whole life. So the tests freeze
    what earlier files left, and engines leave it so. `engines_freeze` gives them back their say.
    """
    gc.collect()
    gc.freeze()
    with pytest.MonkeyPatch.context() as patches:
        for name in _FREEZING:
            patches.setattr(gc, name, lambda: None)
        yield


@pytest.fixture
def two_threads():
    """For the CPU kernels, which share out their work."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def engines_freeze(monkeypatch):
    for name, function in _FREEZING.items():
        monkeypatch.setattr(gc, name, function)


@pytest.fixture(scope="session")
def gpt2_server():
    flags = ("--model=openai-community/gpt2", "--dtype=float32", _SMALL_CACHE)
    with running_server(*flags, openai=True) as server:
        yield server


@pytest.fixture(scope="session")
def chat_server():
    cities = Path(__file__).parent / "support" / "cities.txt"
    with running_server(_SMALL_CACHE, f"--catalog=cities={cities}", openai=True) as server:
        yield server


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    from tests.support.agent_model import save_agent_model  # It imports torch.

    flags = save_agent_model(tmp_path_factory.mktemp("agent"))
    with running_server(*flags, "--pipeline=llmapi", openai=True) as server:
        yield server
