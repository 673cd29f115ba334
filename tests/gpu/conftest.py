import os
from contextlib import nullcontext

import pytest
import torch

from tests.gpu.simulated_card import simulated_cards


def pytest_configure(config):
    config.addinivalue_line("markers", "interpreted: also run in Triton's interpreter")


@pytest.fixture
def card():
    """The last GPU, which shows code that assumes the first. With none, a simulated one."""
    is_real = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
    with nullcontext() if is_real else simulated_cards():
        yield f"cuda:{torch.cuda.device_count() - 1}"
