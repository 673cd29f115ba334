"""/v1/chat/completions through OpenAI's SDK, on the default model."""

import json
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from beamwright_client import Client
from tests.support.openai_api import CLOCK, SMOLLM2, WEATHER, user

QUESTION = user("What is the capital of France?")
GREEDY = {"model": SMOLLM2, "temperature": 0}


class Place(BaseModel):
    country: Literal["France", "Japan"]


class Capital(BaseModel):
    city: str
    place: Place
    is_large: bool


def test_the_answer_is_the_cores_to_the_templates_prompt(chat_sdk, chat_server, plain_model):
    completion = chat_sdk.chat.completions.create(messages=QUESTION, **GREEDY)
    pretrained = plain_model.tokenizer.pretrained
    prompt = pretrained.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    with Client(chat_server.grpc_url) as core:
        expected = core.generate(prompt, max_tokens=200, exclude_input_in_output=True)
    [choice] = completion.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    assert "Paris" in choice.message.content
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(expected.token_ids))


def test_a_stream_adds_up_to_the_whole(chat_sdk):
    request = {"messages": QUESTION, "max_completion_tokens": 5, "logprobs": True, **GREEDY}
    whole = chat_sdk.chat.completions.create(**request)
    options = {"include_usage": True}
    with chat_sdk.chat.completions.stream(**request, stream_options=options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    assert streamed.usage == whole.usage
    for [choice] in (streamed.choices, whole.choices):
        assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
        assert choice.message.content == whole.choices[0].message.content
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def test_log_probabilities_have_the_bytes_of_split_characters(chat_sdk):
    guide = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": '["聪😊"]'}
    completion = chat_sdk.chat.completions.create(
        messages=QUESTION, logprobs=True, top_logprobs=3, extra_body=guide, **GREEDY
    )
    entries = completion.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == "聪😊".encode()
    for entry in entries:
        values = [alternative.logprob for alternative in entry.top_logprobs]
        assert len(values) == 3
        assert values == sorted(values, reverse=True)
        assert entry.logprob <= values[0] <= 0


def test_beam_search_needs_no_other_setting(chat_sdk):
    completion = chat_sdk.chat.completions.create(
        model=SMOLLM2, messages=QUESTION, n=2, extra_body={"use_beam_search": True, "best_of": 3}
    )
    first, second = (choice.message.content for choice in completion.choices)
    assert "Paris" in first
    assert first != second


def test_parse_returns_a_pydantic_model(chat_sdk):
    completion = chat_sdk.chat.completions.parse(
        messages=QUESTION, response_format=Capital, max_tokens=100, **GREEDY
    )
    assert completion.choices[0].message.parsed.city == "Paris"


def test_json_object(chat_sdk):
    completion = chat_sdk.chat.completions.create(
        messages=user('Copy this JSON: {"city": "Paris"}'),
        response_format={"type": "json_object"},
        max_tokens=100,
        **GREEDY,
    )
    assert "Paris" in json.loads(completion.choices[0].message.content).values()


def test_structural_tag(chat_sdk):
    content = {"type": "json_schema", "json_schema": {"type": "boolean"}}
    tag = {"type": "tag", "begin": "<a>", "content": content, "end": "</a>"}
    completion = chat_sdk.chat.completions.create(
        messages=QUESTION, response_format={"type": "structural_tag", "format": tag}, **GREEDY
    )
    assert completion.choices[0].message.content in ("<a>true</a>", "<a>false</a>")


def test_auto_is_served_on_a_template_that_knows_no_tools(chat_sdk):
    request = {"messages": QUESTION, "tools": [WEATHER], "max_tokens": 4, **GREEDY}
    first, second = (chat_sdk.chat.completions.create(**request) for _ in range(2))
    assert first.choices[0].message.content
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert second.usage.prompt_tokens - 16 <= cached < second.usage.prompt_tokens


def test_a_keyword_that_the_grammar_cannot_enforce_fails_a_strict_tool(chat_sdk):
    numbers = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    function = {"name": "f", "parameters": {"type": "object", "properties": {"a": numbers}}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems"):
        chat_sdk.chat.completions.create(
            messages=QUESTION,
            tools=[{"type": "function", "function": function | {"strict": True}}],
            tool_choice="required",
            stream=True,
            **GREEDY,
        )


def test_a_tool_call_round_trip(chat_sdk):
    messages = user("What is the weather in Tokyo?")
    request = {"tools": [WEATHER], "max_tokens": 60, **GREEDY}
    [choice] = chat_sdk.chat.completions.create(
        messages=messages, tool_choice="required", **request
    ).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Tokyo"}

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Tokyo."}
    [answer] = chat_sdk.chat.completions.create(
        messages=[*messages, choice.message, result], tool_choice="none", **request
    ).choices
    assert "23" in answer.message.content
    assert answer.message.tool_calls is None


@pytest.mark.parametrize("extra_body", [{}, {"beam_width": 2}])
def test_a_named_call_streams(chat_sdk, extra_body):
    with chat_sdk.chat.completions.stream(
        messages=QUESTION,
        tools=[CLOCK, WEATHER],
        tool_choice={"type": "function", "function": {"name": "get_weather"}},
        max_tokens=80,
        extra_body=extra_body,
        **GREEDY,
    ) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("get_weather", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
    assert not choice.message.content
