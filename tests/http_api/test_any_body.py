"""Any shape, value or byte string gives a result or a client error, never a 500."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from beamwright import InvalidRequestError
from beamwright.http_api.anthropic.routes import message_writer
from beamwright.http_api.anthropic.schemas import MessagesBody
from beamwright.http_api.bodies import parse_body
from beamwright.http_api.errors import ApiError
from beamwright.http_api.openai.plans import chat_plan, completion_plan
from beamwright.http_api.openai.schemas import ChatBody, CompletionBody
from beamwright.http_api.responses.routes import response_writer
from beamwright.http_api.responses.schemas import ResponsesBody
from beamwright.http_api.responses.store import ResponseStore
from tests.support.marks import extended
from tests.support.openai_api import CLOCK, WEATHER, fetch, user

CALL = {"id": "1", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
SCHEMA = {"name": "n", "schema": {"type": "array", "items": {"type": "integer"}, "maxItems": 2}}
TAG = {"type": "tag", "begin": "<", "content": {"type": "any_text"}, "end": ">"}
COMPLETIONS = [
    {"prompt": "a", "logprobs": 2, "echo": True, "stop": ["b"], "logit_bias": {"5": 1}},
    {"prompt": [[1, 2], [3]], "n": 2, "stream": True, "stream_options": {"include_usage": True}},
    {"prompt": [1], "use_beam_search": True, "best_of": 2, "return_log_probs": True},
]
CHATS = [
    {
        "messages": [
            *user([{"type": "text", "text": "a"}]),
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "b"},
        ],
        "tools": [CLOCK, WEATHER],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "stream": True,
    },
    {"messages": user("a"), "response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    {"messages": user("a"), "response_format": {"type": "structural_tag", "format": TAG}},
    {"messages": user("a"), "logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {}},
]
PARAMETERS = WEATHER["function"]["parameters"]
MESSAGES = [
    {
        "system": "s",
        "messages": [
            *user("a"),
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
            },
            *user([{"type": "tool_result", "tool_use_id": "1", "content": "b"}]),
        ],
        "tools": [{"name": "f", "input_schema": PARAMETERS}],
        "tool_choice": {"type": "any"},
    },
    {"messages": user("a"), "thinking": {"type": "enabled", "budget_tokens": 1}, "stream": True},
]
RESPONSES = [
    {
        "input": [
            *user("a"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{"},
            {"type": "function_call_output", "call_id": "1", "output": "c"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": PARAMETERS}],
    },
    {"input": "a", "text": {"format": {"type": "json_schema", **SCHEMA}}, "stream": True},
]
ROUTES = {
    "/v1/messages": (MessagesBody, lambda *both: message_writer(*both).plan, MESSAGES),
    "/v1/responses": (
        ResponsesBody,
        lambda *both: response_writer(*both, ResponseStore()).plan,
        RESPONSES,
    ),
    "/v1/completions": (CompletionBody, completion_plan, COMPLETIONS),
    "/v1/chat/completions": (ChatBody, chat_plan, CHATS),
}

CLIENT_ERRORS = ("invalid_request_error", "not_found_error", "invalid_prompt")
EDGES = [0, 1, 2, -1, 0.5, 2**31 - 1, 2**31, 2**64, -(2**63), 10**400, 1e38, 1e-45, True, False]
WORDS = ["", "a", "\0", "\ud800", "<|im_end|>", "{{ 1 }}", "auto", "required", "type", "self"]
SCALARS = st.none() | st.sampled_from(EDGES + WORDS) | st.floats() | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2)
    ),
    max_leaves=5,
)


@st.composite
def changed(draw, value):
    """The value with one part of it, at any depth, replaced."""
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 5)) == 5:
        return draw(VALUES)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    copy[key] = draw(changed(copy[key]))
    return copy


def bodies(path):
    kind, _, valid = ROUTES[path]
    names = st.sampled_from([*kind.model_fields, *kind.forwarded_keys])
    good = st.sampled_from(valid)
    enlarged = st.builds(dict.__or__, good, st.dictionaries(names, VALUES, min_size=1, max_size=2))
    return (good.flatmap(changed) | enlarged).map(_short) | st.binary(max_size=30)


def _short(body):
    """A valid request for thousands of tokens would only make the test slow."""
    if isinstance(body, dict) and body.get("max_tokens") in (None, 2**31 - 1):
        body = body | {"max_tokens": 2}
    return json.dumps(body).encode()


def for_some_bodies(path, count, check):
    options = {"derandomize": True, "database": None, "deadline": None}
    seeded = settings(max_examples=count, suppress_health_check=list(HealthCheck), **options)
    seeded(given(bodies(path))(check))()


@pytest.mark.parametrize("count", [150, extended(400)])
@pytest.mark.parametrize("path", ROUTES)
def test_a_body_becomes_a_job_or_a_client_error(tag_model, path, count):
    kind, plan, _ = ROUTES[path]

    def check(body):
        try:
            job = plan(parse_body(kind, body), tag_model)
        except (ApiError, InvalidRequestError) as error:
            fault = ApiError.of(error)
            assert fault.status in (400, 404)
            assert str(fault).encode()
        else:
            assert job.prompts

    for_some_bodies(path, count, check)


@pytest.mark.parametrize("count", [30, extended(90)])
@pytest.mark.parametrize("path", ROUTES)
def test_the_server_answers_with_a_result_or_a_client_error(chat_server, path, count):
    def check(body):
        status, documents = fetch(chat_server, path, body)
        assert status in (200, 400, 404)
        for document in documents:
            if error := document.get("response", document).get("error"):
                assert error.get("type", error["code"]) in CLIENT_ERRORS

    for_some_bodies(path, count, check)
