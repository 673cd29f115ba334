"""Tool loops through both SDKs with their default settings, on all three dialects."""

import json
from typing import Literal
from urllib.request import urlopen

import anthropic
import openai
import pytest
from pydantic import BaseModel

from tests.support.agent_model import ANSWER, CONTEXT, KEY, NAME, THOUGHT
from tests.support.openai_api import WEATHER, fetch, user

ASK = user("What is the weather?")
SAID = ANSWER + "!"
FLAT_WEATHER = {"type": "function", **WEATHER["function"]}
SCHEMA = WEATHER["function"]["parameters"]
CITIES = ({"city": "Paris"}, {"city": "Tokyo"})
HEADERS = {"x-api-key": KEY}


class Verdict(BaseModel):
    answer: Literal["yes", "no"]


@pytest.fixture(scope="module")
def claude(agent_server):
    with anthropic.Anthropic(base_url=agent_server.openai_url[:-3], api_key=KEY) as sdk:
        yield sdk


@pytest.fixture(params=["whole", "streamed"])
def respond(agent_sdk, request):
    def respond(**body):
        if request.param == "whole":
            return agent_sdk.responses.create(model=NAME, **body)
        with agent_sdk.responses.stream(model=NAME, **body) as stream:
            events = list(stream)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        texts = (event.delta for event in events if event.type == "response.output_text.delta")
        assert "".join(texts) == response.output_text
        return response

    return respond


@pytest.fixture(params=["whole", "streamed"])
def message(claude, request):
    def message(**body):
        body = {"model": NAME, "max_tokens": 99, **body}
        if request.param == "whole":
            return claude.messages.create(**body)
        with claude.messages.stream(**body) as stream:
            return stream.get_final_message()

    return message


def test_a_loop_on_chat_completions(agent_sdk, agent_server):
    create = agent_sdk.chat.completions.create
    first = create(model=NAME, messages=ASK, tools=[WEATHER]).choices[0]
    [call] = first.message.tool_calls
    assert first.finish_reason == "tool_calls" and json.loads(call.function.arguments) in CITIES
    # This server leaves the reasoning in the content, and says how to change that.
    assert first.message.content == f"[THINK]{THOUGHT}[/THINK]"
    assert "--reasoning-end auto" in agent_server.log()
    result = {"role": "tool", "tool_call_id": call.id, "content": "Warm."}
    second = create(model=NAME, messages=[*ASK, first.message, result], tools=[WEATHER])
    assert second.choices[0].message.content == SAID


def test_a_loop_on_responses(respond):
    first = respond(input=ASK, tools=[FLAT_WEATHER])
    reasoning, call = first.output
    assert (reasoning.content[0].text, call.name) == (THOUGHT, "get_weather")
    assert json.loads(call.arguments) in CITIES
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Warm."}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    answers = [
        respond(input=[*ASK, *first.output, result], tools=[FLAT_WEATHER]),
        respond(input=[*ASK, *references, result], tools=[FLAT_WEATHER]),
        respond(input=[result], previous_response_id=first.id, tools=[FLAT_WEATHER]),
    ]
    for answer in answers:  # It never opens its reasoning.
        assert ([item.type for item in answer.output], answer.output_text) == (["message"], SAID)
        assert answer.usage.output_tokens_details.reasoning_tokens == 0
        assert answer.usage.input_tokens == answers[0].usage.input_tokens
    assert answers[2].usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_a_loop_on_messages(message, claude):
    tools = [{"name": "get_weather", "input_schema": SCHEMA}]
    first = message(system="Be brief.", messages=ASK, tools=tools)
    thinking, call = first.content
    assert (thinking.thinking, call.name, first.stop_reason) == (THOUGHT, "get_weather", "tool_use")
    assert call.input in CITIES
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "Warm."}])
    messages = [*ASK, {"role": "assistant", "content": first.content}, *result]
    second = message(system="Be brief.", messages=messages, tools=tools)
    assert ([block.text for block in second.content], second.stop_reason) == ([SAID], "end_turn")
    count = claude.messages.count_tokens(
        model=NAME, system="Be brief.", messages=messages, tools=tools
    )
    assert count.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_own_loop_on_messages(claude, stream):
    asked = []

    @anthropic.beta_tool
    def get_weather(city: Literal["Paris", "Tokyo"]) -> str:
        """The weather in a city."""
        asked.append({"city": city})
        return "Warm."

    options = {"model": NAME, "max_tokens": 99, "messages": ASK, "stream": stream}
    final = claude.beta.messages.tool_runner(tools=[get_weather], **options).until_done()
    assert final.content[-1].text == SAID and len(asked) == 1 and asked[0] in CITIES


def test_structured_answers(agent_sdk, claude):
    answers = [
        agent_sdk.responses.parse(model=NAME, input=ASK, text_format=Verdict).output_parsed,
        claude.messages.parse(
            model=NAME, messages=ASK, max_tokens=99, output_format=Verdict
        ).parsed_output,
    ]
    assert all(isinstance(answer, Verdict) for answer in answers)


def test_how_a_message_ends(message):
    stopped = message(messages=ASK, stop_sequences=["x", "shi"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("Sun", "shi")
    assert message(messages=ASK, max_tokens=1).stop_reason == "max_tokens"
    continued = message(messages=[*ASK, {"role": "assistant", "content": ANSWER}])
    assert continued.content[0].text == "!"


def test_reasoning_can_be_turned_off_where_the_template_cannot(message, respond):
    tools = [{"name": "get_weather", "input_schema": SCHEMA}]
    blocks = message(messages=ASK, tools=tools, thinking={"type": "disabled"}).content
    items = respond(input=ASK, tools=[FLAT_WEATHER], reasoning={"effort": "none"}).output
    assert [each.type for each in (*blocks, *items)] == ["tool_use", "function_call"]


def test_a_response_cut_short_is_incomplete(respond):
    response = respond(input=ASK, max_output_tokens=1)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )


def test_stored_responses(agent_sdk):
    kept, unkept = (
        agent_sdk.responses.create(model=NAME, input="a", store=s) for s in (True, False)
    )
    assert agent_sdk.responses.retrieve(kept.id) == kept
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        agent_sdk.responses.retrieve(kept.id, stream=True)
    agent_sdk.responses.delete(kept.id)
    for gone in (kept, unkept):
        with pytest.raises(openai.NotFoundError, match="no stored response"):
            agent_sdk.responses.create(model=NAME, input="a", previous_response_id=gone.id)


def test_a_guide_past_its_limits_does_not_fail_a_tool_that_is_not_strict(agent_sdk):
    deep = json.loads('{"items": ' * 140 + "{}" + "}" * 140)
    tool = {"type": "function", "name": "f", "parameters": {"properties": {"a": deep}}}
    call = agent_sdk.responses.create(model=NAME, input=ASK, tools=[tool]).output[-1]
    assert isinstance(json.loads(call.arguments), dict)
    with pytest.raises(openai.BadRequestError, match="nested deeper"):
        agent_sdk.responses.create(model=NAME, input=ASK, tools=[tool | {"strict": True}])


@pytest.mark.parametrize("length", [CONTEXT, 2**22])
@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("completions", "prompt"),
        ("chat/completions", "messages"),
        ("responses", "input"),
        ("messages", "messages"),
    ],
)
def test_an_overlong_prompt_has_the_words_that_frameworks_match(agent_server, path, key, length):
    text = "z" * (length + 1)
    body = {key: user(text) if key == "messages" else text, "stream": True}
    status, [document] = fetch(agent_server, f"/v1/{path}", body, HEADERS)
    assert (status, document["error"]["code"]) == (400, "context_length_exceeded")
    assert "maximum context length" in document["error"]["message"]


def test_the_key_guards_all_but_health_and_metrics(agent_server):
    paths = [
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/tokenize",
        "/detokenize",
    ]
    for path in paths:
        status, [document] = fetch(agent_server, path, {}, {"x-api-key": "wrong"})
        assert (status, document["error"]["type"]) == (401, "authentication_error")
        assert fetch(agent_server, path, {}, HEADERS)[0] == 400
    assert fetch(agent_server, "/v1/responses/a", method="GET")[0] == 401
    with urlopen(agent_server.openai_url.replace("/v1", "/metrics")) as page:
        assert b"nv_trt_llm_request_metrics" in page.read()
