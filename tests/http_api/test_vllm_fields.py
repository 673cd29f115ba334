"""What programs written for vLLM's server send."""

import json

import pytest

from tests.support.agent_model import ANSWER, CONTEXT, KEY
from tests.support.openai_api import CLOCK, fetch, user

PROMPT = "The capital of France is"
BOOLEAN = {"type": "boolean"}
ROUTERS_ADD = {
    **dict.fromkeys(("no_stop_trim", "ignore_eos", "continue_final_message"), False),
    **dict.fromkeys(("skip_special_tokens", "separate_reasoning", "stream_reasoning"), True),
    "return_hidden_states": False,
    "include_reasoning": True,
}


@pytest.fixture
def complete(gpt2_server):
    def complete(**body):
        body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 4, **body}
        status, [document] = fetch(gpt2_server, "/v1/completions", body)
        assert status == 200, document
        return document["choices"][0]

    return complete


@pytest.fixture
def post(agent_server):
    return lambda path, **body: fetch(agent_server, path, body, {"x-api-key": KEY})[1]


@pytest.mark.parametrize(
    ("kind", "guide"),
    [
        ("json", BOOLEAN),
        ("json", json.dumps(BOOLEAN)),
        ("regex", "true|false"),
        ("choice", ["true", "false"]),
        ("grammar", 'root ::= "true" | "false"'),
    ],
)
def test_guides_under_both_names(complete, kind, guide):
    for body in ({f"guided_{kind}": guide}, {"structured_outputs": {kind: guide}}):
        assert complete(**body)["text"] in ("true", "false")


def test_what_routers_add_changes_nothing(complete, post):
    assert complete(**ROUTERS_ADD, verbosity="low") == complete()
    [reply] = post("/v1/chat/completions", messages=user("a"), **ROUTERS_ADD)
    assert reply["choices"][0]["message"]["content"] == ANSWER + "!"


def test_token_ids_and_prompt_scores(complete):
    choice = complete(
        prompt_logprobs=2, logprobs=1, return_token_ids=True, truncate_prompt_tokens=3
    )
    scored = complete(prompt=choice["prompt_token_ids"], echo=True, logprobs=0)
    assert scored["text"] == " of France is" + choice["text"] and len(choice["token_ids"]) == 4
    assert all(len(top) == 1 for top in choice["logprobs"]["top_logprobs"])
    first, *entries = choice["prompt_logprobs"]
    assert first is None
    expected = zip(
        choice["prompt_token_ids"][1:], scored["logprobs"]["token_logprobs"][1:], strict=False
    )
    for entry, (token, value) in zip(entries, expected, strict=True):
        assert entry[str(token)]["logprob"] == pytest.approx(value, abs=1e-4)
        assert {1, 2} <= {each["rank"] for each in entry.values()}


@pytest.mark.parametrize("path", ["/v1/load_lora_adapter", "/v1/unload_lora_adapter"])
def test_adapters_change_only_with_a_lora_dir(post, path):
    assert "--lora-dir" in post(path, lora_name="a")[0]["error"]["message"]


def test_render_gives_the_prompts_that_a_reply_gets(agent_server, post):
    chat = {"messages": user("a"), "tools": [CLOCK], "max_tokens": 1, "return_token_ids": True}
    [reply] = post("/v1/chat/completions", **chat)
    rendered = post("/v1/chat/completions/render", **chat, **ROUTERS_ADD)
    assert rendered == [{"token_ids": reply["prompt_token_ids"]}]
    texts = {"prompt": ["a b", "c"], "max_tokens": 1, "return_token_ids": True}
    [reply] = post("/v1/completions", **texts)
    expected = [{"token_ids": choice["prompt_token_ids"]} for choice in reply["choices"]]
    assert post("/v1/completions/render", **texts) == [expected]
    assert fetch(agent_server, "/v1/completions/render", texts)[0] == 401


def test_tokenize_gives_the_prompt_that_a_reply_gets(post):
    chats = [{}, {"add_generation_prompt": False}, {"continue_final_message": True}]
    texts = []
    for options in chats:
        [tokens] = post("/tokenize", messages=user("one"), **options)
        [reply] = post(
            "/v1/chat/completions", messages=user("one"), return_token_ids=True, **options
        )
        assert tokens["tokens"] == reply["prompt_token_ids"] and tokens["max_model_len"] == CONTEXT
        texts.append(post("/detokenize", tokens=tokens["tokens"])[0]["prompt"].partition("one")[2])
    assert texts == ["<|im_end|><|say|>", "<|im_end|>", ""]
    assert "token id 9999" in post("/detokenize", tokens=[9999])[0]["error"]["message"]


def test_the_start_token_can_be_left_out(post):
    for adds, names in ((True, ["<s>", "▁o", "ne"]), (False, ["▁o", "ne"])):
        body = {"prompt": "one", "add_special_tokens": adds}
        assert post("/tokenize", **body, return_token_strs=True)[0]["token_strs"] == names
        assert post("/v1/completions", **body)[0]["usage"]["prompt_tokens"] == len(names)


def test_a_load_generators_stream(post):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": user("a"), "max_completion_tokens": 9, "ignore_eos": True, "stream": True}
    chunks = post("/v1/chat/completions", **body, stream_options=options, return_token_ids=True)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == 9
    assert sum(len(each["token_ids"]) for chunk in chunks for each in chunk["choices"]) == 9
