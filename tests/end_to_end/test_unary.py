"""`--no-decoupled`, on a server that has the other less usual settings too.

Its model is a GGUF file in two parts, with an int8 cache and an adapter. It speculates by default.
"""

import json
from types import SimpleNamespace

import pytest

from beamwright import LLM
from tests.support.adapters import adapted_oracle
from tests.support.gguf_files import save_gguf
from tests.support.paged import load_oracle
from tests.support.server import running_server
from tests.support.tiny_models import save_tiny_model
from tests.support.wire import ENTRY_POINTS, Everywhere, infer, wait_for_open

PROMPT = "one, two"
SETTINGS = {"dtype": "float32", "kv_cache_dtype": "int8", "kv_cache_tokens": 8192}
REQUESTS = [
    {},
    {"lora_name": "tuned"},
    {"beam_width": 3},
    {"top_p": 0.9, "seed": 1, "repetition_penalty": 1.3},
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("unary")
    folder = save_tiny_model(root / "modèle", max_position_embeddings=8192)
    oracle = load_oracle(folder)
    save_gguf(f"{folder}/a.gguf", oracle, folder, lambda _: "Q4_0", split_max_tensors=12)
    adapted_oracle(None, base=oracle).save_pretrained(adapter := str(root / "adapter"))
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("HF_ASSETS_CACHE", assets := str(root / "assets"))
        patches.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", assets)
        yield SimpleNamespace(plain=folder, gguf=f"{folder}/a-00001-of-00002.gguf", adapter=adapter)


@pytest.fixture(scope="module")
def library(files):
    with LLM(files.gguf, loras={"tuned": files.adapter}, **SETTINGS) as llm:
        yield llm


@pytest.fixture(scope="module")
def unary(files):
    with running_server(
        *(f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()),
        f"--model={files.gguf}",
        f"--lora=tuned={files.adapter}",
        f"--draft-model={files.plain}",
        "--num-draft-tokens=3",
        "--exclude-input-in-output",
        "--no-decoupled",
    ) as server:
        yield Everywhere(server, files.plain)


def test_the_server_gives_what_the_library_gives(library, unary):
    expected = [library.generate(PROMPT, max_tokens=12, **each).text for each in REQUESTS]
    assert [unary.ask(PROMPT, max_tokens=12, **each).texts[0] for each in REQUESTS] == expected
    assert len(set(expected)) == len(expected)


@pytest.mark.parametrize("model", ENTRY_POINTS)
def test_http_infer_works_on_every_entry_point(library, unary, model):
    ids = unary.core.tokenizer.encode(PROMPT)
    prompt = {"input_ids": ids} if model == "tensorrt_llm" else {"text_input": PROMPT}
    assert infer(unary.server, model, max_tokens=0, **prompt)[0] == 400
    status, text = infer(unary.server, model, max_tokens=4, **prompt)
    expected = library.generate(PROMPT, max_tokens=4).text
    assert (status, json.loads(text)["outputs"][0]["data"]) == (200, [expected])


def test_streams_and_batches_are_refused(unary):
    unary.assert_refuses("stream.*not decoupled", PROMPT, max_tokens=1, streaming=True)
    unary.assert_refuses("2 rows", [PROMPT] * 2, max_tokens=1)


def test_more_requests_than_triton_has_threads_run_together_and_can_be_stopped(unary):
    bls, fields = unary.points[2], {"request_id": "many", "max_tokens": 8000, "end_id": -1}
    calls = [point.start("one", **fields) for point in (*[bls] * 36, unary.points[1])]
    wait_for_open(unary.server, len(calls))
    bls.ask(request_id="many", stop=True)
    assert {call.answer().reasons[0] for call in calls} == {"cancelled"}


def test_the_draft_model_changes_no_token(unary):
    fields = {"max_tokens": 30, "end_id": -1, "return_perf_metrics": True}
    drafted, plain = (unary.ask(PROMPT, num_draft_tokens=n, **fields) for n in (None, 0))
    assert drafted.ids == plain.ids
    assert drafted["total_accepted_draft_tokens"] > 0 == plain["total_draft_tokens"]


def test_the_servers_default_drafts_skip_beams(unary):
    beams = unary.ask(PROMPT, max_tokens=4, beam_width=2, return_perf_metrics=True)
    assert (len(beams.ids), beams["total_draft_tokens"]) == (2, 0)
