"""The tensors of Triton's vLLM backend."""

import json

import pytest

from tests.support.docs import curl_request
from tests.support.field_proofs import ADAPTER
from tests.support.flat_wire import OUR_FIELDS, FlatModel
from tests.support.server import running_server
from tests.support.wire import EntryPoint, TritonError, post

PROMPT = "one, two"
ONLY_NEW = {"exclude_input_in_output": True}


@pytest.fixture(scope="module")
def vllm(tiny_model):
    with running_server(*tiny_model[1], "--pipeline=vllm") as server:
        yield FlatModel(server, "vllm_model", tiny_model[0])


@pytest.fixture(scope="module")
def ensemble(vllm):
    return EntryPoint(vllm.server, "ensemble", vllm.source, max_tokens=16, **ONLY_NEW)


def parameters(**values):
    return {"sampling_parameters": json.dumps(values)}


def test_vllms_defaults_and_every_way_to_send_parameters(vllm, ensemble):
    [text] = ensemble.ask(PROMPT, top_p=1, seed=1, lora_name=ADAPTER).texts
    assert vllm.only(PROMPT, **parameters(seed="1", lora_name=ADAPTER)) == {
        "text_output": [PROMPT + text]
    }
    stop = next(each for each in text[1:] if each not in text[0] + "\ufffd")
    body = {
        "text_input": PROMPT,
        "parameters": {"stream": False, "seed": 1, "stop": stop, "lora_name": ADAPTER},
    }
    status, answer = post(vllm.server, "models/vllm_model/generate", body)
    assert (status, json.loads(answer)["text_output"]) == (200, PROMPT + text.partition(stop)[0])


def test_the_manuals_example(vllm, ensemble):
    route, body = curl_request("docs/migration.md", "vllm_model")
    expected = body["text_input"] + ensemble.ask(body["text_input"]).texts[0]
    assert json.loads(post(vllm.server, route, body)[1])["text_output"] == expected


def test_a_stream_holds_new_text_for_each_sequence(vllm):
    asked = parameters(n=2, seed=5, logprobs=2, ignore_eos=True)
    for name in (
        "finish_reason",
        "cumulative_logprob",
        "logprobs",
        "num_input_tokens",
        "num_output_tokens",
    ):
        asked[f"return_{name}"] = True
    whole, pieces = (
        vllm.only(PROMPT, **asked, **ONLY_NEW),
        vllm.responses(PROMPT, stream=True, **asked),
    )
    assert whole["num_output_tokens"] == [16, 16]
    assert whole["num_input_tokens"] == [len(vllm.tokenizer.encode(PROMPT))]
    assert pieces[-1]["finish_reason"] == whole["finish_reason"] == ["length"] * 2
    for at in range(2):
        assert "".join(piece["text_output"][at] for piece in pieces) == whole["text_output"][at]
        entries = json.loads(whole["logprobs"][at])
        assert [e.keys() for p in pieces for e in json.loads(p["logprobs"][at])] == [
            e.keys() for e in entries
        ]
        assert all({1, 2} <= {each["rank"] for each in entry.values()} for entry in entries)
        picked = (next(iter(entry.values()))["logprob"] for entry in entries)
        assert sum(picked) == pytest.approx(whole["cumulative_logprob"][at], abs=1e-3)


@pytest.mark.parametrize("fields", OUR_FIELDS, ids=lambda fields: next(iter(fields)))
def test_our_fields_give_what_the_ensemble_gives(vllm, ensemble, fields):
    fields = {"seed": 1, "top_p": 1, **fields}
    expected = ensemble.ask(PROMPT, **fields).texts
    assert vllm.only(PROMPT, **fields, **ONLY_NEW)["text_output"] == expected
    if "bad_words_list" in fields:
        fields["bad_words_list"] = [[50]]
    pieces = [
        each["text_output"] for each in vllm.responses(PROMPT, stream=True, **parameters(**fields))
    ]
    assert list(map("".join, zip(*pieces, strict=True))) == expected


def test_vllms_own_names(vllm):
    choice = json.dumps({"choice": ["yes"]})
    assert vllm.only(PROMPT, **parameters(structured_outputs=choice), **ONLY_NEW)[
        "text_output"
    ] == ["yes"]
    bias = {vllm.tokenizer.encode("z")[0]: 100}
    assert vllm.only("a", **parameters(logit_bias=bias, max_tokens=2))["text_output"] == ["azz"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"stream": True, "exclude_input_in_output": False}, "exclude_input_in_output is False"),
        ({"sampling_parameters": "[1]"}, "sampling_parameters is"),
        (parameters(temprature=1), "nearest is temperature"),
        (parameters(temperature="hot"), "temperature is 'hot'"),
        (parameters(detokenize=False), "detokenize is False"),
        (parameters(top_k=2) | {"top_k": 3}, "top_k is given twice"),
        ({"image": ["AAAA"]}, "--pipeline multimodal"),
    ],
)
def test_refusals(vllm, inputs, message):
    with pytest.raises(TritonError, match=f"^INVALID_ARGUMENT.*{message}"):
        vllm.only(PROMPT, **inputs)
