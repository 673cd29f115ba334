"""Servers for these tests. Each start takes a while, so tests share them and leave them idle."""

from pathlib import Path

import pytest

from tests.support.adapters import ROOM_FOR_TWO_ADAPTERS, adapted_oracle
from tests.support.field_walk import prepare_walk
from tests.support.server import running_server
from tests.support.tiny_models import save_tiny_model
from tests.support.wire import ENTRY_POINTS, GPT2, EntryPoint, Everywhere


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A tiny Llama's folder, and the flags that serve it for the field walk."""
    folder = save_tiny_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=32768)
    return folder, prepare_walk(folder)


@pytest.fixture(scope="session")
def tiny_adapters(tiny_model, tmp_path_factory):
    """peft's models by name, and the folder that holds them saved."""
    model, folder = tiny_model[0], tmp_path_factory.mktemp("adapters")
    oracles = {
        "pirate": adapted_oracle(model, seed=1),
        "poet": adapted_oracle(model, seed=2, r=2, target_modules=["v_proj"], use_rslora=True),
    }
    for name, oracle in oracles.items():
        oracle.save_pretrained(folder / name)
    return oracles, folder


@pytest.fixture(scope="session")
def tiny_server(tiny_model, tiny_adapters):
    (shop := Path(tiny_model[0], "shop.txt")).write_text("bread\nmilk\ntea\n")
    with running_server(
        *tiny_model[1],
        "--kv-cache-tokens=65536",
        f"--catalog=shop={shop}",
        f"--lora-cache-bytes={ROOM_FOR_TWO_ADAPTERS}",
        f"--lora=pirate={tiny_adapters[1] / 'pirate'}",
        f"--lora=poet={(tiny_adapters[1] / 'poet').relative_to('/')}",
    ) as server:
        yield server


@pytest.fixture(params=ENTRY_POINTS)
def tiny(request, tiny_server, tiny_model):
    """Each entry point of that server."""
    return EntryPoint(tiny_server, request.param, tiny_model[0])


@pytest.fixture(params=ENTRY_POINTS[:3])
def decoupled(request, tiny_server, tiny_model):
    """Each of those that can stream."""
    return EntryPoint(tiny_server, request.param, tiny_model[0])


@pytest.fixture(scope="session")
def all_tiny(tiny_server, tiny_model):
    return Everywhere(tiny_server, tiny_model[0], exclude_input_in_output=True, end_id=-1)


@pytest.fixture(scope="session")
def gpt2(gpt2_server):
    return Everywhere(gpt2_server, GPT2, exclude_input_in_output=True)
