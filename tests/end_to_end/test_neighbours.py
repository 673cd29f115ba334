"""What one request may take, and that it takes nothing from the others."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from beamwright import InvalidRequestError, SamplingConfig
from beamwright.engine_config import EngineConfig
from beamwright.logits_limit import check_logits_size
from beamwright.triton_backend.repository import write_repository
from tests.support.docs import ROOT
from tests.support.openai_api import fetch
from tests.support.server import running_repository
from tests.support.tiny_models import save_tiny_model
from tests.support.wire import GPT2, EntryPoint, TritonError, stubs_of

LONG_PROMPT = "a " * 2**20


def test_a_long_prompt_holds_up_no_shorter_one(gpt2):
    """The short ones are answered while the long one is still being tokenized."""
    preprocessing = EntryPoint(gpt2.server, "preprocessing", GPT2)
    (stub,) = stubs_of(gpt2.server, "preprocessing")
    idle = sum(stub.cpu_times()[:2])
    long = preprocessing.start(QUERY=LONG_PROMPT, outputs=["REQUEST_INPUT_LEN"])
    while sum(stub.cpu_times()[:2]) < idle + 0.1:
        time.sleep(0.01)
    for prompt in ("short", "a " * 40_000):
        assert preprocessing.ask(QUERY=prompt)["REQUEST_INPUT_LEN"] > 0
    spent = sum(stub.cpu_times()[:2]) - idle
    assert long.answer()["REQUEST_INPUT_LEN"] == 2**20 + 1
    assert spent < 0.8 * (sum(stub.cpu_times()[:2]) - idle)


def test_a_timeout_covers_tokenizing(gpt2):
    for point in gpt2.points[1:]:
        with pytest.raises(TritonError, match=r"UNAVAILABLE.*timeout expired"):
            point.ask(LONG_PROMPT[: 2**19], max_tokens=1, parameters={"timeout": 20_000})


def test_the_core_counts_a_timeout_from_the_ensembles_first_step(gpt2):
    before = time.monotonic_ns()
    tokenized = EntryPoint(gpt2.server, "preprocessing", GPT2).ask(QUERY="a")
    (received,) = tokenized["received_at_ns"]
    assert before < received < time.monotonic_ns()
    fields = {"max_tokens": 1, "parameters": {"timeout": 60_000_000}}
    assert gpt2.core.ask("a", received_at_ns=received, **fields).reasons == ["length"]
    with pytest.raises(TritonError, match="timeout expired"):
        gpt2.core.ask("a", received_at_ns=received - 60 * 10**9, **fields)


def test_the_limit_on_logits_counts_all_rows(gpt2):
    for point in gpt2.points[:3]:
        with pytest.raises(TritonError, match=r"INVALID_ARGUMENT.*logits would .* over 256 rows"):
            point.ask(["a"] * 256, max_tokens=1000, return_generation_logits=True)
        assert len(point.ask(["a"] * 2, max_tokens=1, return_generation_logits=True).ids) == 2


def test_the_limit_counts_padding_and_the_prompts_alternatives():
    asks = SamplingConfig(max_tokens=1, return_context_logits=True)
    rows = [(1000, asks), *[(1, SamplingConfig(max_tokens=1))] * 2]
    check_logits_size(rows, 50_000, 2048)
    with pytest.raises(InvalidRequestError, match="600000000 bytes"):
        check_logits_size(rows, 50_000, 2048, is_padded=True)
    scores = SamplingConfig(max_tokens=1, return_prompt_log_probs=True, num_top_log_probs=20)
    with pytest.raises(InvalidRequestError, match="return_prompt_log_probs would take"):
        check_logits_size([(100_000, scores)] * 64, 50_000, 2**17)


def test_the_routes_limit_counts_echo_with_logprobs_and_n(gpt2_server):
    body = {"prompt": [64] * 1000, "max_tokens": 1, "echo": True, "logprobs": 20, "n": 128}
    status, [reply] = fetch(gpt2_server, "/v1/completions", body)
    assert status == 400 and "echo with logprobs could give 2688000" in reply["error"]["message"]


def test_stop_ends_every_request_with_its_id_and_no_other(gpt2):
    fields = {"max_tokens": 1000, "end_id": -1, "stream": True}
    ids = ("shared", "shared", "own")
    calls = [p.start("a", request_id=i, **fields) for p, i in zip(gpt2.points, ids, strict=False)]
    list(map(next, calls))
    gpt2.core.ask(request_id="shared", stop=True)
    assert [call.answer().reasons for call in calls[:2]] == [["cancelled"]] * 2
    assert next(calls[2])["finish_reason"] == [b""]
    gpt2.core.ask(request_id="own", stop=True)
    assert calls[2].answer().reasons == ["cancelled"]


def test_outputs_come_in_upstreams_order(gpt2):
    scores = ["cum_log_probs", "output_log_probs"]
    for point in gpt2.points:
        first = ["output_ids", "sequence_length"] if point is gpt2.core else ["text_output"]
        assert point.outputs[: len(first) + 2] == [*first, *scores]
        (response,) = point.ask("a", max_tokens=1, return_log_probs=True).responses
        if point.model != "ensemble":  # Triton orders an ensemble's outputs itself.
            assert list(response) == [name for name in point.outputs if name in response]


@pytest.mark.extended
def test_a_small_dev_shm_refuses_only_what_cannot_fit(tmp_path):
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("This machine gives no mount namespace, in which /dev/shm could be small.")
    model = save_tiny_model(tmp_path, vocab_size=50_000)
    check = f"from tests.end_to_end.test_neighbours import ask_for_logits as f; f({model!r})"
    done = subprocess.run(
        [*private, sys.executable, "-c", check], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def ask_for_logits(model):
    """Runs where /dev/shm has 64 MiB. A token's logits take 0.2 MB."""
    config = EngineConfig(model=model, kernels="reference", kv_cache_tokens=1024)
    repository = Path(model, "repository")
    write_repository(repository, config)
    flags = ["--model-control-mode=explicit", "--load-model=tensorrt_llm"]
    with running_repository(repository, *flags, "--disable-auto-complete-config") as server:
        core = EntryPoint(server, "tensorrt_llm", model)

        def megabytes(num_tokens):
            answer = core.ask(input_ids=[9] * num_tokens, max_tokens=1, return_context_logits=True)
            return answer["context_logits"].nbytes / 1e6

        for _ in range(2):
            with pytest.raises(TritonError, match=r"INTERNAL.*larger /dev/shm"):
                megabytes(400)
            assert megabytes(200) == megabytes(200) == 40
