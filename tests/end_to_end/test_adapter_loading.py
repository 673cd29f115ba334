"""Loading and unloading adapters on the real server, beside peft."""

import json
import shutil
import socket
import subprocess
from contextlib import closing
from types import SimpleNamespace

import openai
import pytest

from beamwright import EngineConfig
from beamwright.triton_backend.repository import write_repository
from tests.end_to_end.test_adapters import DEFAULTS, PROMPT, assert_equals
from tests.support.adapters import adapted_oracle
from tests.support.docs import blocks
from tests.support.openai_api import sdk_for, start_request
from tests.support.request_log import parse
from tests.support.server import running_repository, running_server, wait_until
from tests.support.tiny_models import save_tiny_model
from tests.support.wire import EntryPoint, TritonError, post, stubs_of

KEY = "key-for-adapters"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model = save_tiny_model(folder / "model")
    oracles = {
        "pirate": adapted_oracle(model, seed=1),
        "poet": adapted_oracle(model, seed=2, r=2, target_modules=["v_proj"]),
    }
    for name, oracle in oracles.items():
        oracle.save_pretrained(folder / name)
    with running_server(
        f"--model={model}",
        "--dtype=float32",
        "--kv-cache-tokens=4096",
        f"--lora=poet={folder / 'poet'}",
        f"--lora-dir={folder.relative_to('/')}",
        f"--api-key={KEY}",
        "--served-model-name=base",
        "--request-log=off",
        openai=True,
    ) as server:
        yield SimpleNamespace(server=server, model=model, lora_dir=folder, oracles=oracles)


def test_the_documented_commands_load_and_unload(served):
    (script,) = blocks("docs/lora.md", "bash")
    script = script.replace("localhost:9000/v1", served.server.openai_url)
    output = subprocess.check_output(["bash", "-ec", f"BEAMWRIGHT_API_KEY={KEY}\n{script}"])
    assert b"'bard' added successfully" in output and b"'bard' removed successfully" in output


def call(served, route, key=KEY, **body):
    path, headers = f"/v1/{route}_lora_adapter", {"x-api-key": key}
    with closing(start_request(served.server, path, body, headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_an_adapter_is_loaded_replaced_and_unloaded_while_serving(served):
    core = EntryPoint(served.server, "tensorrt_llm", served.model, **DEFAULTS)
    sdk, name, tokens = sdk_for(served.server, KEY), "née 1", core.tokenizer.encode(PROMPT)
    shutil.copytree(served.lora_dir / "pirate", served.lora_dir / "pirät")
    long = {"model": name, "prompt": PROMPT, "temperature": 0, "max_tokens": 200}
    long["extra_body"] = {"ignore_eos": True}

    def listed():
        return [model.id for model in sdk.models.list()][1:]

    answer = call(served, "load", lora_name=name, lora_path="pirät")
    assert answer == (200, f"Success: LoRA adapter '{name}' added successfully.")
    assert listed() == ["poet", name]
    assert_equals(core.ask(PROMPT, lora_name=name), served.oracles["pirate"], tokens)
    alone = sdk.completions.create(**long).choices[0].text
    stream = sdk.completions.create(**long, stream=True)
    path = str(served.lora_dir / "poet")
    assert call(served, "load", lora_name=name, lora_path=path, load_inplace=True)[0] == 200
    assert_equals(core.ask(PROMPT, lora_name=name), served.oracles["poet"], tokens)
    answer = call(served, "unload", lora_name=name, lora_int_id=3)
    assert answer == (200, f"Success: LoRA adapter '{name}' removed successfully.")
    assert "".join(chunk.choices[0].text for chunk in stream) == alone
    assert listed() == ["poet"]
    with pytest.raises(openai.NotFoundError):
        sdk.completions.create(**long)
    wait_until(lambda: "is unloaded" in served.server.log())
    assert {line["event"] for line in parse(served.server.log())} == {"notice"}


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("load", {"lora_name": "a", "lora_path": "poet", "key": "wrong"}, 401, "API key"),
        ("unload", {"lora_name": "poet", "key": "wrong"}, 401, "API key"),
        ("load", {"lora_name": "poet", "lora_path": "pirate"}, 400, "already been loaded"),
        ("load", {"lora_name": "base", "lora_path": "poet"}, 400, "the base model"),
        ("load", {"lora_name": "a\nb", "lora_path": "poet"}, 400, "printable"),
        ("load", {"lora_name": "a", "lora_path": "poet\0"}, 400, "printable"),
        ("load", {"lora_name": "a", "lora_path": ".."}, 400, "outside --lora-dir"),
        ("load", {"lora_name": "a", "lora_path": "model"}, 400, "no adapter_config.json"),
        ("load", {"lora_name": "a", "lora_path": "absent"}, 404, "no folder"),
        ("load", {"lora_name": "a"}, 400, "lora_path"),
        ("unload", {"lora_name": "a"}, 404, "cannot be found"),
    ],
)
def test_a_change_is_refused_with_its_cause(served, route, body, status, cause):
    found, text = call(served, route, **body)
    assert found == status and cause in json.loads(text)["error"]["message"]


def test_only_tritons_own_models_reach_an_engines_adapters(served):
    triton = stubs_of(served.server, "tensorrt_llm")[0].ppid()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(f"\0beamwright/{triton}/tensorrt_llm/adapters/0")
        assert connection.recv(1) == b""


@pytest.mark.extended
def test_every_engine_of_a_pipeline_gets_a_change(served, tmp_path):
    settings = {"dtype": "float32", "kv_cache_tokens": 1024, "lora_dir": str(served.lora_dir)}
    config = EngineConfig(model=str(served.model), **settings)
    write_repository(tmp_path, config, pipeline="disaggregated")
    context, generation = (tmp_path / name / "config.pbtxt" for name in ("context", "generation"))
    context.write_text(context.read_text().replace("count: 1", "count: 2"))
    generation.write_text(generation.read_text().replace(str(2**30), "30000"))
    with running_repository(tmp_path) as server:

        def change(**body):
            status, text = post(server, "models/lora_adapters/generate", body)
            return status, json.loads(text)

        point = EntryPoint(server, "ensemble", served.model, **DEFAULTS)
        tokens = point.tokenizer.encode(PROMPT)
        status, answer = change(action="load", lora_name="a", lora_path="poet")
        assert (status, answer["lora_names"]) == (200, "a")
        # Only the engine that generates lacks the room, and then no engine may take it.
        status, answer = change(action="load", lora_name="a", lora_path="pirate", load_inplace=True)
        assert status == 400 and "lora_cache_bytes is 30000" in answer["error"]
        for call in [point.start(PROMPT, lora_name="a") for _ in range(8)]:
            assert_equals(call.answer(), served.oracles["poet"], tokens)
        assert change(action="list", lora_name="a")[0] == 400
        assert change(action="unload", lora_name="a")[0] == 200
        wait_until(lambda: server.log().count("Adapter a is unloaded") == 3)
        with pytest.raises(TritonError, match="none is loaded"):
            point.ask(PROMPT, lora_name="a")
