"""Each request's id, and its line in the log."""

import json
import os
from contextlib import closing
from itertools import count

import pytest

from beamwright.triton_backend import request_log
from beamwright.triton_backend.request_log import RequestLog, Tally
from tests.support.agent_model import KEY
from tests.support.openai_api import fetch, start_request, user
from tests.support.request_log import logged, parse, summary
from tests.support.server import wait_until
from tests.support.wire import ENTRY_POINTS, GPT2, EntryPoint, TritonError, post, wait_for_open

SECRET = "My secret is zanzibar"
BODY = {"prompt": SECRET, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
FORGERY = 'a" status=200\ntime=2020-01-01T00:00:00.000Z id=b\r\x1b[2J\u2028é'
new_id = map("logged-{}".format, count()).__next__


def send(server, path, body, key=KEY):
    """The status, the answer's documents, and the line."""
    headers = {"X-Request-Id": (request_id := new_id()), "x-api-key": key}
    return *fetch(server, path, body, headers), logged(server, request_id)


def id_given_back(server, path="/v1/models", **headers):
    with closing(start_request(server, path, None, headers, "GET")) as connection:
        response = connection.getresponse()
        response.read()
    return response.headers["X-Request-Id"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "more", [{}, {"prompt": [SECRET, "b"], "n": 2, "temperature": 1}, {"beam_width": 2, "n": 2}]
)
def test_a_line_agrees_with_the_usage(gpt2_server, stream, more):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    _, documents, line = send(gpt2_server, "/v1/completions", BODY | more | options)
    sizes = [documents[-1]["usage"][f"{kind}_tokens"] for kind in ("prompt", "completion")]
    assert summary(line) == ("POST /v1/completions", 200, "length", *sizes)
    assert 0 <= line.get("queue_ms", 0) <= line["first_token_ms"] <= line["total_ms"]
    assert "outputs" not in documents[0]["choices"][0] and "zanzibar" not in gpt2_server.log()


def test_each_dialect_leaves_one_line_and_triton_adds_none(agent_server):
    bodies = {
        "/v1/chat/completions": {"messages": user(SECRET)},
        "/v1/messages": {"messages": user(SECRET), "max_tokens": 9},
        "/v1/responses": {"input": SECRET},
    }
    first = send(agent_server, "/tokenize", {"prompt": SECRET})[-1]
    id_given_back(agent_server, "/health")
    for path, body in bodies.items():
        _, [reply], line = send(agent_server, path, body)
        assert summary(line)[:3] == (f"POST {path}", 200, "end_id") and line["output_tokens"] == 2
    logged(agent_server, id_given_back(agent_server, f"/v1/responses/{reply['id']}"))
    lines = parse(agent_server.log())
    assert [line["entry"] for line in lines[lines.index(first) + 1 :]] == [
        *(f"POST {path}" for path in bodies),
        "GET /v1/responses/{response_id}",
    ]
    assert not any(text in agent_server.log() for text in ("zanzibar", reply["id"], KEY))


@pytest.mark.parametrize(
    ("path", "body", "key", "expected"),
    [
        ("/v1/completions", {"prompt": [SECRET, 1]}, KEY, 400),
        ("/v1/completions", {"prompt": "a", "lora_name": SECRET, "stream": True}, KEY, 400),
        ("/v1/completions", BODY, "wrong", 401),
        ("/v1/absent", BODY, KEY, 404),
    ],
)
def test_a_refusal_is_logged_without_its_message(agent_server, path, body, key, expected):
    status, _, line = send(agent_server, path, body, key)
    assert status == expected and summary(line) == (f"POST {path}", status, "error", 0, 0)
    assert "zanzibar" not in agent_server.log()


def test_an_id_is_made_up_or_kept_as_bounded_text(gpt2_server):
    made_up = {id_given_back(gpt2_server) for _ in range(2)}
    assert len(made_up) == 2
    for given, kept in (
        ('a" status=5', 'a" status=5'),
        ("é\tb", "%E9%09b"),
        ("x" * 999, "x" * 128),
    ):
        assert id_given_back(gpt2_server, **{"X-Request-Id": given}) == kept
        assert logged(gpt2_server, kept)["status"] == 200


def test_a_shared_id_stops_nobody_and_a_caller_who_leaves_is_logged(gpt2_server):
    headers = {"X-Request-Id": (shared := new_id())}
    long = BODY | {"max_tokens": 1000, "stream": True}
    connection = start_request(gpt2_server, "/v1/completions", long, headers)
    with closing(connection), connection.getresponse() as response:
        response.readline()
        EntryPoint(gpt2_server, "tensorrt_llm", GPT2).ask(request_id=shared, stop=True)
        assert fetch(gpt2_server, "/v1/completions", BODY, headers)[0] == 200
        assert logged(gpt2_server, shared)["output_tokens"] == 3
    wait_for_open(gpt2_server, 0)
    wait_until(lambda: gpt2_server.log().count(f"id={shared} ") == 2)
    left = [line for line in parse(gpt2_server.log()) if line.get("id") == shared][1]
    assert summary(left)[1:3] == (499, "cancelled")


def test_what_an_abandoned_reply_had_generated_is_not_logged_as_nothing(gpt2_server):
    headers, body = {"X-Request-Id": new_id()}, BODY | {"max_tokens": 1000, "prompt": [5, 6, 7]}
    with closing(start_request(gpt2_server, "/v1/completions", body, headers)):
        wait_for_open(gpt2_server, 1)
    line = logged(gpt2_server, headers["X-Request-Id"])
    assert (line["status"], line["prompt_tokens"]) == (499, 3) and "output_tokens" not in line
    wait_for_open(gpt2_server, 0)


@pytest.mark.parametrize("model", ENTRY_POINTS)
def test_tritons_entry_points_leave_one_line_each(gpt2_server, model):
    point = EntryPoint(gpt2_server, model, GPT2, max_tokens=3, end_id=-1)
    size, ids = len(point.tokenizer.encode(SECRET)), [new_id() for _ in range(3)]
    point.ask(SECRET, request_id=ids[0], stream=point.is_decoupled)
    point.ask(SECRET, request_id=ids[1], beam_width=2, outputs=["text_output"])
    with pytest.raises(TritonError):
        point.ask(SECRET, request_id=ids[2], lora_name=SECRET)
    lines = [logged(gpt2_server, each) for each in ids]
    assert list(map(summary, lines)) == [
        (model, "OK", "length", size, 3),
        (model, "OK", "length", size, 6),
        (model, "INVALID_ARG", "error", 0, 0),
    ]
    assert 0 <= lines[0]["queue_ms"] <= lines[0]["first_token_ms"] <= lines[0]["total_ms"]
    log = gpt2_server.log()
    assert "id=bls-" not in log and "zanzibar" not in log


def test_another_servers_wire_leaves_one_line(agent_server):
    body = {"id": new_id(), "text_input": "<|say|>", "sampling_param_max_tokens": 1}
    assert post(agent_server, "models/tensorrt_llm/generate", body)[0] == 200
    line = logged(agent_server, body["id"])
    assert summary(line)[:3] == ("tensorrt_llm", "OK", "length") and line["output_tokens"] == 1


def test_an_ensemble_that_fails_in_its_first_step_is_logged_with_its_id_as_text(gpt2_server):
    body = {"id": FORGERY, "max_tokens": 1}
    assert post(gpt2_server, "models/ensemble/generate", body)[0] == 400
    assert summary(logged(gpt2_server, FORGERY)) == ("ensemble", "INVALID_ARG", "error", 0, 0)


@pytest.mark.parametrize("form", request_log.FORMS)
def test_the_forms_hold_the_same_values(tmp_path, form):
    tally = Tally(prompt_tokens=5, output_tokens=2, finish_reasons=["end_id", "length"])
    with open(tmp_path / "log", "w") as file, closing(RequestLog(form, file.fileno())) as log:
        log.request(FORGERY + "x" * 999, "ensemble", "OK", 0, tally)
    text = (tmp_path / "log").read_text("ascii")
    if form == "off":
        assert text == ""
        return
    (line,) = parse(text)
    assert summary(line) == ("ensemble", "OK", "end_id,length", 5, 2)
    assert line["id"] == FORGERY.ljust(128, "x") and text[:-1].isprintable()
    assert form == "text" or json.loads(text) == line


def test_a_log_that_nobody_reads_drops_lines_and_says_how_many(monkeypatch):
    monkeypatch.setattr(request_log, "MAX_WAITING_LINES", 4)
    reader, writer = os.pipe()
    with open(reader) as pipe, open(writer, "w"), closing(RequestLog("json", writer)) as log:
        for _ in range(unaccounted := 2000):
            log.request("a", "ensemble", "OK", 0, Tally())
        events = set()
        while unaccounted:
            line = json.loads(pipe.readline())
            unaccounted -= int(line.get("message", "1").split()[0])
            events.add(line["event"])
    assert events == {"request", "notice"}
