import pytest

from beamwright import LLM
from beamwright.kernels.transfers import Download
from beamwright.scheduling import plan
from tests.support.oracle import Oracle
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_oracle(tiny_folder):
    return Oracle(tiny_folder)


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    with LLM(tiny_folder, dtype="float32", kv_cache_tokens=8192, max_batch_size=64) as llm:
        yield llm


@pytest.fixture(params=[False, True], ids=["at once", "a step late"])
def results_arrive(request, monkeypatch):
    """On a CPU a step's result is there at once. On a GPU the next step is planned without it."""
    if request.param:
        monkeypatch.setattr(Download, "done", lambda _: False)
    return request.param


@pytest.fixture(params=["narrow", "wide"])
def searches_are(request, monkeypatch):
    """Small searches take the wide ones' paths: ancestors up to 14 new tokens, and else copies."""
    if request.param == "wide":
        monkeypatch.setattr(plan, "WIDE_BEAM_WIDTH", 3)
        monkeypatch.setattr(plan, "ANCESTOR_SPAN", 16 + 14)


@pytest.fixture
def start_tiny(tiny_folder):
    """Starts further engines, which end with the test."""
    started = []

    def start(model=tiny_folder, **settings):
        started.append(LLM(model, **{"dtype": "float32", "kv_cache_tokens": 2048, **settings}))
        return started[-1]

    yield start
    for llm in started:
        llm.close()
