"""Servers for these tests. Each start takes a while, so tests share them and leave them idle."""

import pytest

from tests.support.field_walk import prepare_walk
from tests.support.server import running_server
from tests.support.tiny_models import save_tiny_model
from tests.support.wire import ENTRY_POINTS, EntryPoint


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A tiny Llama's folder, and the flags that serve it for the field walk."""
    folder = save_tiny_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=8192)
    return folder, prepare_walk(folder)


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with running_server(*tiny_model[1]) as server:
        yield server


@pytest.fixture(params=ENTRY_POINTS)
def tiny(request, tiny_server, tiny_model):
    """Each entry point of that server."""
    return EntryPoint(tiny_server, request.param, tiny_model[0])
