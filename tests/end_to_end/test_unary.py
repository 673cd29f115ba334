"""`--no-decoupled`, on a server that also has a draft model and speculates by default."""

import json

import pytest

from tests.support.server import running_server
from tests.support.wire import ENTRY_POINTS, GPT2, Everywhere, infer, wait_for_open

COUNTING = "one, two, three, four,"


@pytest.fixture(scope="module")
def unary():
    flags = [f"--model={GPT2}", "--dtype=float32", "--kv-cache-tokens=2048", "--no-decoupled"]
    flags += ["--draft-model=distilbert/distilgpt2", "--num-draft-tokens=3"]
    with running_server(*flags, "--exclude-input-in-output") as server:
        yield Everywhere(server, GPT2)


@pytest.mark.parametrize("model", ENTRY_POINTS)
def test_http_infer_works_on_every_entry_point(unary, model):
    ids = unary.core.tokenizer.encode(COUNTING)
    prompt = {"input_ids": ids} if model == "tensorrt_llm" else {"text_input": COUNTING}
    assert infer(unary.server, model, max_tokens=0, **prompt)[0] == 400
    status, text = infer(unary.server, model, max_tokens=2, **prompt)
    assert (status, json.loads(text)["outputs"][0]["data"]) == (200, [" five,"])


def test_streams_and_batches_are_refused(unary):
    unary.assert_refuses("stream.*not decoupled", COUNTING, max_tokens=1, streaming=True)
    unary.assert_refuses("2 rows", [COUNTING] * 2, max_tokens=1)


def test_more_requests_than_triton_has_threads_run_together_and_can_be_stopped(unary):
    bls = unary.points[2]
    calls = [bls.start("one", request_id="many", max_tokens=500, end_id=-1) for _ in range(36)]
    calls.append(unary.points[1].start("one", request_id="many", max_tokens=500, end_id=-1))
    wait_for_open(unary.server, len(calls))
    bls.ask(request_id="many", stop=True)
    assert {call.answer().reasons[0] for call in calls} == {"cancelled"}


def test_the_draft_model_changes_no_token(unary):
    fields = {"max_tokens": 8, "return_perf_metrics": True}
    drafted, plain = (unary.ask(COUNTING, num_draft_tokens=n, **fields) for n in (None, 0))
    assert drafted.texts == plain.texts == [" five, six, seven, eight,"]
    assert drafted["total_accepted_draft_tokens"] > 0 == plain["total_draft_tokens"]


def test_the_servers_default_drafts_skip_beams(unary):
    beams = unary.ask(COUNTING, max_tokens=2, beam_width=2, return_perf_metrics=True)
    assert (beams.texts[0], beams["total_draft_tokens"]) == (" five,", 0)
