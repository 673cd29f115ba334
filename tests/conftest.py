"""Servers that all tests share, since each start takes a while. Tests must leave them idle."""

import pytest

from tests.support.server import running_server

_SMALL_CACHE = "--kv-cache-tokens=16384"


@pytest.fixture(scope="session")
def gpt2_server():
    flags = ("--model=openai-community/gpt2", "--dtype=float32", _SMALL_CACHE)
    with running_server(*flags, openai=True) as server:
        yield server


@pytest.fixture(scope="session")
def chat_server():
    with running_server(_SMALL_CACHE, openai=True) as server:
        yield server
