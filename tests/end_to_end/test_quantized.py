"""One server on a GGUF file in two parts, with an int8 cache and an adapter."""

import pytest

from beamwright import LLM
from beamwright_client import Client
from tests.support.adapters import adapted_oracle
from tests.support.gguf_files import save_gguf
from tests.support.paged import load_oracle
from tests.support.server import running_server
from tests.support.tiny_models import save_tiny_model

SETTINGS = {"dtype": "float32", "kv_cache_dtype": "int8", "kv_cache_tokens": 512}
REQUESTS = [
    {},
    {"lora_name": "tuned"},
    {"beam_width": 3},
    {"top_p": 0.9, "seed": 1, "repetition_penalty": 1.3},
]


@pytest.fixture
def gguf_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", assets := str(tmp_path / "assets"))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", assets)
    oracle = load_oracle(folder := save_tiny_model(tmp_path / "modèle"))
    save_gguf(f"{folder}/a.gguf", oracle, folder, lambda _: "Q4_0", split_max_tensors=12)
    adapted_oracle(None, base=oracle).save_pretrained(tmp_path / "adapter")
    return f"{folder}/a-00001-of-00002.gguf", str(tmp_path / "adapter")


def test_the_server_gives_what_the_library_gives(gguf_model):
    (model, adapter), fields = gguf_model, {"max_tokens": 12, "exclude_input_in_output": True}
    with LLM(model, loras={"tuned": adapter}, **SETTINGS) as llm:
        expected = [llm.generate("one, two", **fields, **each).text for each in REQUESTS]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    with (
        running_server(f"--model={model}", f"--lora=tuned={adapter}", *flags) as server,
        Client(server.grpc_url) as client,
    ):
        assert [client.generate("one, two", **fields, **each).text for each in REQUESTS] == expected
    assert len(set(expected)) == len(expected)
