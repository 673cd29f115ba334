"""One suite for every kernel set. BEAMWRIGHT_TEST_KERNELS names the sets to run it on."""

import os
from importlib import import_module

import pytest
import torch

SETS = os.environ.get("BEAMWRIGHT_TEST_KERNELS", "reference,cpu").split(",")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too slow for Triton's interpreter")


@pytest.fixture(params=SETS)
def set_name(request):
    return request.param


@pytest.fixture
def kernels(set_name, two_threads):
    torch.manual_seed(0)
    return import_module(f"beamwright.kernels.{set_name}")


@pytest.fixture
def device(set_name):
    is_real_gpu = set_name == "gpu" and os.environ.get("TRITON_INTERPRET") != "1"
    return torch.device("cuda" if is_real_gpu else "cpu")


@pytest.fixture
def moved(device):
    """Copies tensors to the set's device, keeping their strides. Other values pass through."""

    def move(value):
        if not isinstance(value, torch.Tensor):
            return value
        copy = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        return copy.copy_(value)

    return lambda *values: [move(value) for value in values]
