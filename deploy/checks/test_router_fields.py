"""What vllm-router does to a request. docs/deployment.md lists the exceptions found here."""

import json
import re
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import numpy as np
import pytest
import urllib3

from beamwright.fields import FIELDS_BY_SPELLING, WORD_LIST
from beamwright.http_api.openai.schemas import ChatBody, CompletionBody
from deploy.checks.programs import running_router
from tests.support.field_walk import prepare_walk, walk_fields
from tests.support.openai_api import CLOCK, WEATHER, user
from tests.support.server import HOST, running_server
from tests.support.tiny_models import save_tiny_model
from tests.support.wire import EntryPoint

KEY = "the-key"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
_VARYING = re.compile(r"id|created|\w*cached_tokens|\w+_time_ns|kv_cache_\w+")
_POOL = urllib3.PoolManager(maxsize=8, retries=False, timeout=120)

_SCHEMA = {"type": "object", "properties": {"z": {"const": 1}, "a": {"const": 2}}}
_CALL = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
_SHARED = {
    "model": "a-name",
    "stream": True,
    "n": 2,
    "best_of": 3,
    "use_beam_search": True,
    "stop": ["a"],
    "logit_bias": {"7": 1.5},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
    "stream_options": {"include_usage": True},
    "prompt_logprobs": 1,
    "return_token_ids": True,
    "no_stop_trim": True,
    "structured_outputs": {"json": _SCHEMA},
    "guided_decoding": {"json": _SCHEMA},
    "guided_json": _SCHEMA,
    "guided_regex": "a+",
    "guided_choice": ["a"],
    "guided_grammar": 'root ::= "a"',
}
OPENAI_FIELDS = {
    COMPLETIONS: {**_SHARED, "prompt": [[1, 2], [3]], "echo": True, "logprobs": 2},
    CHAT: {
        **_SHARED,
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]},
            {"role": "assistant", "tool_calls": [_CALL], "reasoning": "Hm."},
            {"role": "tool", "content": "Rain.", "tool_call_id": "1"},
        ],
        "tools": [WEATHER],
        "tool_choice": {"type": "function", "function": {"name": "get_weather"}},
        "parallel_tool_calls": False,
        "chat_template_kwargs": {"enable_thinking": False},
        "add_generation_prompt": False,
        "continue_final_message": True,
        "max_completion_tokens": 3,
        "logprobs": True,
        "top_logprobs": 2,
        "reasoning_effort": "low",
        "modalities": ["text"],
    },
}


def post(url, body):
    return _POOL.request("POST", url, json=body, headers={"authorization": f"Bearer {KEY}"})


def body_for(route, prompt="one", **fields):
    return ({"prompt": prompt} if route == COMPLETIONS else {"messages": user(prompt)}) | fields


class _Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        page = json.dumps({"body": body, "key": self.headers["authorization"]}).encode()
        self.send_response(200)
        self.send_header("content-length", len(page))
        self.end_headers()
        self.wfile.write(page)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def echo_url():
    """A replica that answers with what reached it."""
    with ThreadingHTTPServer((HOST, 0), _Echo) as replica:
        threading.Thread(target=replica.serve_forever, daemon=True).start()
        yield f"http://{HOST}:{replica.server_port}"
        replica.shutdown()


@pytest.fixture(scope="module")
def echoing(echo_url):
    with running_router([echo_url]) as url:
        yield url


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def replica(folder):
    with running_server(*prepare_walk(folder), f"--api-key={KEY}", openai=True) as server:
        yield server


@pytest.fixture(scope="module")
def both_ways(replica):
    direct = replica.openai_url.removesuffix("/v1")
    with running_router([direct]) as routed:
        yield direct, routed


@pytest.fixture(scope="module")
def walked(replica, folder):
    """The requests by which the field walk proves that each field acts, as JSON."""
    requests = set()

    class Recorder(EntryPoint):
        def start(self, prompt, **fields):
            given = {name: _as_json(name, v) for name, v in fields.items() if v is not None}
            requests.add(json.dumps({"prompt": prompt, **given}))
            return super().start(prompt, **fields)

    walk_fields(Recorder(replica, "tensorrt_llm_bls", folder))
    return [json.loads(request) for request in sorted(requests)]


def _as_json(name, value):
    field = FIELDS_BY_SPELLING[name]
    if field.wire_type == "BOOL":
        return bool(value)
    if field.dims == WORD_LIST:
        tokens, ends = value
        return [tokens[start:end] for start, end in pairwise([0, *ends]) if end > 0]
    if name == "seed" and value >= 2**63:  # The router reads OpenAI's seed, which is signed.
        return value - 2**64
    return np.asarray(value).tolist()


def as_float32(document):
    """No field has more precision, and the router may change a number's last digits."""
    return json.loads(json.dumps(document), parse_float=np.float32)


def outcome(url, body):
    response = post(url, body)
    if not response.headers["content-type"].startswith("text/event-stream"):
        return response.status, json.loads(response.data, object_pairs_hook=_without_varying)
    texts = defaultdict(str)
    *events, done = re.findall("^data: (.*)", response.data.decode(), re.MULTILINE)
    for event in events:
        for choice in json.loads(event)["choices"]:
            texts[choice["index"]] += choice.get("delta", choice).get(
                "content", choice.get("text", "")
            )
    return response.status, texts, done


def _without_varying(pairs):
    return {name: value for name, value in pairs if not _VARYING.fullmatch(name)}


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_every_field_of_the_table_arrives_as_it_was_sent(echoing, walked, route):
    assert {name for fields in walked for name in fields} >= FIELDS_BY_SPELLING.keys()
    for fields in walked:
        body = body_for(route, **fields)
        arrived = post(echoing + route, body).json()["body"]
        assert as_float32({name: arrived.get(name) for name in body}) == as_float32(body)


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT])
def test_every_answer_equals_the_direct_one(both_ways, walked, route):
    def compare(fields):
        seed = {} if fields.keys() & {"seed", "random_seed"} else {"seed": 1}
        return [outcome(url + route, body_for(route, **fields, **seed)) for url in both_ways]

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(zip(walked, pool.map(compare, walked), strict=True))
    for fields, (direct, routed) in outcomes:
        if fields.get("streaming"):  # The router adds `"stream": false`.
            assert routed[0] == 400 and "streaming is True" in routed[1]["error"]["message"]
        else:
            assert routed == direct, fields
    served = {name for fields, (direct, _) in outcomes if direct[0] == 200 for name in fields}
    assert FIELDS_BY_SPELLING.keys() - served == {"decoder_text_input"}  # It needs an encoder.
    print(f"{len(outcomes)} requests to {route}, with {len(FIELDS_BY_SPELLING)} spellings.")


@pytest.mark.parametrize(("route", "schema"), [(COMPLETIONS, CompletionBody), (CHAT, ChatBody)])
def test_openais_and_vllms_fields_arrive_with_their_keys_in_order(echoing, route, schema):
    body = OPENAI_FIELDS[route]
    arrived = post(echoing + route, body).json()["body"]
    assert {name: arrived.get(name) for name in body} == body
    assert json.dumps(arrived).count(json.dumps(_SCHEMA)) == 4
    has_one_value = {n for n, f in schema.model_fields.items() if "Literal" in str(f.annotation)}
    assert schema.model_fields.keys() - body.keys() - has_one_value == set()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("strict", {"tools": [{**WEATHER, "function": {**WEATHER["function"], "strict": True}}]}),
        ("continuous_usage_stats", {"stream_options": {"continuous_usage_stats": True}}),
        ("catalog", {"structured_outputs": {"catalog": "items"}}),
    ],
)
def test_what_the_router_drops_from_a_chat(echoing, name, fields):
    response = post(echoing + CHAT, body_for(CHAT, **fields))
    assert response.status == 200 and name not in response.data.decode()


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 2**63},
        {"tools": [CLOCK]},
        {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}},
        {"response_format": {"type": "structural_tag", "format": {}}},
    ],
)
def test_what_the_router_refuses_in_a_chat(echoing, fields):
    assert post(echoing + CHAT, body_for(CHAT, **fields)).status == 422


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages", "/tokenize"])
def test_other_routes_keep_their_body_but_lose_the_key(echoing, walked, route):
    body = {name: value for fields in walked for name, value in fields.items()}
    arrived = post(echoing + route, body).json()
    assert (as_float32(arrived["body"]), arrived["key"]) == (as_float32(body), None)


def test_the_router_refuses_a_form(echoing):
    form = {"file": ("speech.wav", b"RIFF")}
    assert _POOL.request("POST", f"{echoing}/v1/audio/transcriptions", fields=form).status == 400


def test_the_routers_own_key_goes_to_a_caller_without_one(echo_url):
    with running_router([echo_url], "--api-key=own") as url:
        arrived = _POOL.request("POST", f"{url}/v1/messages", json={}).json()
    assert arrived["key"] == "Bearer own"
