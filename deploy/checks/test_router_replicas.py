"""Two replicas behind vllm-router: where requests go, and what is lost when one ends."""

import json
import re
import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from deploy.checks.programs import answers, running_router
from tests.support.openai_api import user
from tests.support.server import running_server, wait_until
from tests.support.tiny_models import save_tiny_model

CALLERS = 16
DELAY_SECONDS, DRAIN_SECONDS = 10, 60
_FINISHED = "beamwright_time_to_first_token_seconds_count"
_POOL = urllib3.PoolManager(maxsize=CALLERS, retries=False, timeout=120)


@pytest.fixture(scope="module")
def replica_flags(tmp_path_factory):
    return [
        f"--model={save_tiny_model(tmp_path_factory.mktemp('model'))}",
        "--dtype=float32",
        "--kv-cache-tokens=8192",
        f"--shutdown-delay-seconds={DELAY_SECONDS}",
        f"--drain-seconds={DRAIN_SECONDS}",
    ]


@pytest.fixture(scope="module")
def survivor(replica_flags):
    with running_server(*replica_flags, openai=True) as server:
        yield server


@pytest.fixture(scope="class")
def doomed(replica_flags):
    with running_server(*replica_flags, openai=True) as server:
        yield server


def root_of(server):
    return server.openai_url.removesuffix("/v1")


def complete(url, caller, stream):
    """The whole text, or None. A caller has a prefix of its own, and never tries twice."""
    body = {"prompt": chr(ord("a") + caller) * 48, "seed": caller, "max_tokens": 128, "end_id": -1}
    try:
        response = _POOL.request("POST", f"{url}/v1/completions", json=body | {"stream": stream})
    except urllib3.exceptions.ProtocolError:
        return None
    page = response.data.decode()
    if response.status != 200 or (stream and not page.endswith("data: [DONE]\n\n")):
        return None
    documents = re.findall(r"^data: (\{.*)", page, re.MULTILINE) if stream else [page]
    choices = [json.loads(document).get("choices") for document in documents]
    return "".join(choice[0]["text"] for choice in choices) if all(choices) else None


def lost_around(end, survivor, doomed):
    """Calls `end` under load. Gives each unanswered request's phase, and if it was a stream."""
    expected = [complete(root_of(survivor), caller, False) for caller in range(CALLERS)]
    assert all(expected)
    phase, is_over = "before", threading.Event()

    def call(caller):
        own = Counter()
        while not is_over.is_set():
            sent_in, stream = phase, bool((caller + own.total()) % 2)
            text = complete(url, caller, stream)
            assert text in (None, expected[caller])
            own[sent_in, "stream" if stream else "whole", "lost" if text is None else "right"] += 1
        return own

    with (
        running_router([root_of(survivor), root_of(doomed)]) as url,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        calls = [pool.submit(call, caller) for caller in range(CALLERS)]
        try:
            wait_until(lambda: doomed.metric(_FINISHED) > 4 * CALLERS, 200)
            wait_until(lambda: doomed.metric('request_type="active"') >= 2, 200)
            phase = "during"
            end()
            doomed.process.wait(DELAY_SECONDS + DRAIN_SECONDS + 10)
            wait_until(lambda: not answers(f"{root_of(doomed)}/live"))
            phase, so_far = "after", survivor.metric(_FINISHED)
            wait_until(lambda: survivor.metric(_FINISHED) > so_far + 8 * CALLERS, 200)
        finally:
            is_over.set()
    outcomes = sum((finished.result() for finished in calls), Counter())
    print(outcomes.total(), "requests:", dict(outcomes))
    return [key[:2] for key in outcomes.elements() if key[2] == "lost"]


class TestUntilOneIsStopped:
    @pytest.mark.parametrize(
        ("route", "fields"),
        [
            ("completions", {}),
            ("chat/completions", {}),
            ("chat/completions", {"response_format": {"type": "text"}}),
        ],
    )
    def test_a_request_goes_where_its_prefix_is_cached(self, survivor, doomed, route, fields):
        def cached_tokens(text):
            body = {"prompt": text} if route == "completions" else {"messages": user(text)}
            body |= {"max_tokens": 64, "end_id": -1, **fields}
            usage = _POOL.request("POST", f"{url}/v1/{route}", json=body).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        prefixes = [uuid.uuid4().hex * 6 for _ in range(8)]
        before = {replica: replica.metric(_FINISHED) for replica in (survivor, doomed)}
        with running_router([root_of(survivor), root_of(doomed)]) as url:
            with ThreadPoolExecutor(8) as pool:  # A new prefix goes to the less busy replica.
                assert max(pool.map(cached_tokens, prefixes)) < 128
            assert min(cached_tokens(f"{prefix} more") for prefix in prefixes) > 128
        assert all(replica.metric(_FINISHED) > count for replica, count in before.items())

    def test_a_stop_loses_nothing(self, survivor, doomed):
        assert lost_around(doomed.process.terminate, survivor, doomed) == []
        assert doomed.process.returncode == 0


def test_a_kill_loses_only_the_streams_that_were_open(survivor, doomed):
    # The launcher's janitor then kills all the rest.
    lost = lost_around(doomed.process.kill, survivor, doomed)
    assert len(lost) <= CALLERS
    assert set(lost) <= {("before", "stream"), ("during", "stream")}
