"""The tensors of TensorRT-LLM's LLM API model."""

import json

import pytest

from beamwright_client import Client
from tests.support.agent_model import ANSWER
from tests.support.docs import curl_request
from tests.support.flat_wire import OUR_FIELDS, FlatModel
from tests.support.wire import EntryPoint, TritonError, post, wait_for_active

PROMPT, SAID = "one<|say|>", ANSWER + "!"
REASONS = {"return_finish_reason": True, "return_stop_reason": True}
ONLY_NEW = {"sampling_param_exclude_input_from_output": True}


@pytest.fixture(scope="module")
def llm(agent_server):
    return FlatModel(agent_server, "tensorrt_llm", "")


def test_generate_with_its_defaults(agent_server):
    status, body = post(agent_server, "models/tensorrt_llm/generate", {"text_input": PROMPT})
    expected = {"model_name": "tensorrt_llm", "model_version": "1", "text_output": PROMPT + SAID}
    assert (status, json.loads(body)) == (200, expected)


def test_the_manuals_example(agent_server):
    status, body = post(agent_server, *curl_request("docs/migration.md", "tensorrt_llm"))
    assert status == 200 and len(json.loads(body)["text_output"]) == 2


def test_reasons_and_figures(llm):
    stopped = llm.only(PROMPT, sampling_param_stop=["x", "shi"], **REASONS, **ONLY_NEW)
    assert stopped == {"text_output": ["Sun"], "finish_reason": ["stop"], "stop_reason": ["shi"]}
    asked = {"sampling_param_return_perf_metrics": True, "return_cumulative_logprob": True}
    _, again = (
        llm.only("y" * 40, sampling_param_max_tokens=1, ignore_eos=True, **asked, **REASONS)
        for _ in range(2)
    )
    assert (again["finish_reason"], again["stop_reason"]) == (["length"], ["None"])
    assert (again["kv_cache_reused_block"], again["kv_cache_missed_block"]) == ([2], [1])
    assert again["kv_cache_hit_rate"] == [pytest.approx(2 / 3)]
    assert again["cumulative_logprob"][0] <= 0 < again["arrival_time_ns"][0]


def test_each_streamed_response_holds_the_whole_text(llm):
    fields = {"temperature": 50, "seed": 1, "num_return_sequences": 2, "ignore_eos": True}
    whole = llm.only(PROMPT, **fields, **ONLY_NEW)["text_output"]
    *earlier, last = (
        each["text_output"] for each in llm.responses(PROMPT, streaming=True, **fields)
    )
    assert earlier and last == whole
    assert all(
        text.startswith(start) for row in earlier for start, text in zip(row, last, strict=True)
    )


def test_best_of_returns_the_likeliest(llm):
    fields = {"sampling_param_temperature": 60, "sampling_param_seed": 3, "ignore_eos": True}
    fields["return_cumulative_logprob"] = True
    sums = llm.only(PROMPT, num_return_sequences=4, **fields)["cumulative_logprob"]
    assert llm.only(PROMPT, sampling_param_best_of=4, **fields)["cumulative_logprob"] == [max(sums)]


@pytest.mark.parametrize("fields", OUR_FIELDS, ids=lambda fields: next(iter(fields)))
def test_our_fields_give_what_the_ensemble_gives(llm, fields):
    fields = {"max_tokens": 6, "exclude_input_in_output": True, "return_log_probs": True, **fields}
    expected, answer = (
        EntryPoint(llm.server, "ensemble", "").ask(PROMPT, **fields),
        llm.only(PROMPT, **fields),
    )
    assert answer["text_output"] == expected.texts
    assert len(answer["cum_log_probs"]) == len(expected.texts)


def test_the_start_token_can_be_left_out(llm):
    with Client(llm.server.grpc_url) as client:
        for adds in (True, False):
            fields = {"add_special_tokens": adds, "max_tokens": 1}
            assert client.generate("one", **fields).num_input_tokens == 2 + adds
            assert llm.only("one", **fields, return_num_input_tokens=True)["num_input_tokens"] == [
                2 + adds
            ]
        assert client.generate([5, 6, 7], max_tokens=1).num_input_tokens == 3


@pytest.mark.parametrize("streaming", [False, True])
def test_a_stopped_request_is_cancelled(llm, streaming):
    slow = {"ignore_eos": True, "max_tokens": 4000, "num_return_sequences": 7, "temperature": 50}
    call = llm.start(text_input="a", request_id="mine", streaming=streaming, **slow)
    wait_for_active(llm.server, 1)
    assert list(llm.start(request_id="mine", stop=True)) == []
    with pytest.raises(TritonError, match=r"^CANCELLED"):
        list(call)
    wait_for_active(llm.server, 0)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"sampling_param_top_k": 2, "top_k": 3}, "sampling_param_top_k and top_k"),
        ({"sampling_param_best_of": 2}, "best_of is 2"),
        ({"sampling_param_top_p": 2}, "top_p is 2"),
        ({"prompt": ["a", "b"]}, "text_input has 2 texts"),
        ({"prompt": None, "streaming": True}, "text_input is required"),
        ({"parameters": {"temprature": 1}}, "nearest is temperature"),
    ],
)
def test_refusals(llm, inputs, message):
    with pytest.raises(TritonError, match=f"^INVALID_ARGUMENT.*{message}"):
        llm.only(**{"prompt": "a", **inputs})
