"""The engine's figures on Triton's metrics port."""

import re
import shutil
import subprocess

import pytest

from tests.support import docs
from tests.support.server import wait_until
from tests.support.wire import wait_for_active


def requests(kind):
    return f'nv_trt_llm_request_metrics{{model="tensorrt_llm",request_type="{kind}"'


def blocks(kind):
    return f'nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type="{kind}"'


def test_gauges_follow_the_engine(all_tiny):
    server, core = all_tiny.server, all_tiny.core
    call = core.start("one", request_id="watched", max_tokens=30000, stream=True)
    next(call)
    wait_until(lambda: server.metric(requests("scheduled")) == 1 and server.metric(blocks("used")))
    kinds = "active", "max", "context", "waiting"
    # The gauges may last have been read during the prompt's step.
    wait_until(lambda: [server.metric(requests(kind)) for kind in kinds] == [1, 256, 0, 0])
    assert server.metric(blocks("max")) * server.metric(blocks("tokens_per")) == 65536
    wait_until(lambda: 0 < server.metric(blocks("fraction")) < 1)
    core.ask(request_id="watched", stop=True)
    call.answer()
    wait_until(lambda: server.metric(blocks("free")) == server.metric(blocks("max")))
    wait_until(lambda: server.metric(requests("scheduled")) == server.metric(blocks("used")) == 0)


def test_counters_and_histograms_count_each_request_once(all_tiny):
    server, prompt = all_tiny.server, "metrics " * 8
    length = len(all_tiny.core.tokenizer.encode(prompt))
    # Once this request is seen to end, all that came before it has been counted.
    call = all_tiny.core.start(prompt, request_id="first", max_tokens=30000)
    wait_for_active(server, 1)
    all_tiny.core.ask(request_id="first", stop=True)
    call.answer()
    wait_for_active(server, 0)
    growth = {
        'token_type="prompt"': 4 * length,
        'token_type="generated"': 4 * 5,
        blocks("reused"): 4 * ((length - 1) // 16),
        'reason="invalid"': 4,
        "beamwright_queue_time_seconds_count": 4,
        "beamwright_time_to_first_token_seconds_count": 4,
        "beamwright_time_between_tokens_seconds_count": 4,
    }
    expected = {name: server.metric(name) + step for name, step in growth.items()}
    all_tiny.ask(prompt, max_tokens=5)
    all_tiny.assert_refuses("max_tokens", prompt, max_tokens=0)
    wait_until(lambda: all(server.metric(name) >= total for name, total in expected.items()))
    assert {name: server.metric(name) for name in expected} == expected


def test_every_documented_metric_exists(tiny_server):
    names = re.findall(
        r"^\| `((?:nv|beamwright)_\w+)`", (docs.ROOT / "docs/metrics.md").read_text(), re.M
    )
    assert len(names) == 9
    assert all(tiny_server.metric(name) >= 0 for name in names)


@pytest.mark.skipif(not shutil.which("perf_analyzer"), reason="perf_analyzer is not on PATH.")
def test_perf_analyzer_drives_the_ensemble(tiny_server, tmp_path):
    script = docs.blocks("docs/metrics.md", "bash")[-1]
    command = ["bash", "-ec", script.replace("localhost:8001", tiny_server.grpc_url)]
    report = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
    assert "Request count: 40" in report


def test_requests_that_end_together_on_both_senders_are_all_counted(all_tiny):
    """Two threads that observe one of Triton's metrics at once crash the server."""
    server, core = all_tiny.server, all_tiny.core
    first_tokens = "beamwright_time_to_first_token_seconds_count"
    expected = server.metric(first_tokens) + 8 * 32
    for _ in range(4):
        calls = [
            core.start(["one"] * 32, max_tokens=8, return_generation_logits=is_bulky)
            for is_bulky in (False, True)
        ]
        assert [len(list(call)) for call in calls] == [32, 32]
    wait_until(lambda: server.metric(first_tokens) >= expected)
