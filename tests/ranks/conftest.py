from functools import cache

import pytest

from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return cache(lambda kind="llama": save_tiny_model(tmp_path_factory.mktemp(kind), kind))
