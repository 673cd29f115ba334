"""Two engines on one server ("local") and on two ("remote"), against the single engine."""

from contextlib import closing, contextmanager
from dataclasses import replace
from hashlib import sha256
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import safetensors.numpy

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError, EngineStoppedError
from beamwright.triton_backend.pipelines.disaggregation.configs import ROUTER
from beamwright.triton_backend.pipelines.disaggregation.peer import Peer
from beamwright.triton_backend.repository import write_repository
from beamwright.triton_backend.wire import phases
from beamwright.triton_backend.wire.arrays import stack_padded
from tests.support.field_walk import Probe, walk_fields
from tests.support.marks import extended
from tests.support.openai_api import sdk_for
from tests.support.pipelines import started_together
from tests.support.request_log import logged, summary
from tests.support.server import HOST, free_ports, running_server, wait_until
from tests.support.wire import EntryPoint, TritonError

PROMPT = "The capital of France is Paris, and the capital of Japan is one, two, three, four"
MAX_BATCH_SIZE = 8
MAX_OPEN_TOKENS = 65536
ENDLESS = {"max_tokens": 8000, "stream": True}
ENTRY_POINTS = (ROUTER, "ensemble", "tensorrt_llm_bls", "tensorrt_llm_bls_unary")


@pytest.fixture(scope="module")
def servers(tiny_model):
    flags = [
        *tiny_model[1],
        f"--max-batch-size={MAX_BATCH_SIZE}",
        f"--kv-cache-tokens={MAX_OPEN_TOKENS}",
    ]
    (port,) = free_ports(1)
    split = [*flags, "--pipeline=disaggregated"]
    with started_together(
        running_server(*flags, f"--grpc-port={port}"),
        running_server(*split, openai=True),
        running_server(*split, f"--generation-url={HOST}:{port}"),
    ) as (peer, local, remote):
        peer = replace(peer, grpc_url=f"{HOST}:{port}")
        yield SimpleNamespace(peer=peer, local=local, remote=remote)


@pytest.fixture(scope="module")
def entry(servers, tiny_model):
    def entry_point(server, model=ROUTER):
        return EntryPoint(getattr(servers, server), model, tiny_model[0], max_tokens=12, end_id=-1)

    return entry_point


@pytest.fixture(params=["local", "remote"])
def place(request):
    return request.param


def metric(server, model, variety):
    kind = "token" if variety in ("prompt", "generated") else "request"
    return server.metric(f'model="{model}",{kind}_type="{variety}"')


def stop(entry_point, request_id):
    entry_point.ask(request_id=request_id, stop=True)


@pytest.mark.parametrize("model", [ROUTER, "ensemble", "tensorrt_llm_bls"])
def test_two_phases_leave_one_line(entry, place, model):
    point = entry(place, model)
    answer = point.ask(PROMPT, request_id=f"logged-{model}", stream=True)
    line, size = logged(point.server, f"logged-{model}"), len(point.tokenizer.encode(PROMPT))
    assert summary(line) == (model, "OK", "length", size, 12)
    assert "num_output_tokens" not in answer.responses[-1]


@pytest.mark.parametrize(
    ("server", "model"),
    [("remote", ROUTER), *(extended("local", model) for model in ENTRY_POINTS)],
)
def test_every_field_works(entry, server, model):
    """Its proofs show that len_penalty, early_stopping and prompt_ignore_length change outputs."""
    walk_fields(entry(server, model))


@pytest.mark.parametrize(
    "fields",
    [
        {"return_log_probs": True, "stream": True},
        {"temperature": 3, "top_p": 0.9, "seed": 5, "num_return_sequences": 3},
        {"repetition_penalty": 1.5, "frequency_penalty": 2, "prompt_ignore_length": 4},
        {"beam_width": 4, "len_penalty": 2, "early_stopping": 0, "return_log_probs": True},
        {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-f]+", "beam_width": 2},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_results_equal_the_single_engines(entry, place, fields):
    # One token leaves nothing to send, and 17 fill a block exactly.
    for prompt in ("a", "%" * 17, PROMPT):
        expected = entry("peer", "tensorrt_llm").ask(prompt, **fields)
        answer = entry(place).ask(prompt, **fields)
        assert answer.sequences == expected.sequences
        if "return_log_probs" in fields:
            np.testing.assert_allclose(answer["cum_log_probs"], expected["cum_log_probs"], 1e-4)


def test_each_row_of_a_batch_gets_its_own_context(entry, place):
    prompts = [PROMPT, "a", "one, two"]
    answer = entry(place).ask(prompts, return_context_logits=True)
    for response in answer.responses:
        row = response["batch_index"].item()
        alone = entry("peer", "tensorrt_llm").ask(prompts[row], return_context_logits=True)
        assert answer.sequences[row] == alone.sequences[0]
        np.testing.assert_allclose(response["context_logits"][0], alone["context_logits"], 0, 1e-3)
    assert len(answer.responses) == len(prompts)


def test_only_the_outputs_asked_for_come_back(entry, place):
    answer = entry(place).ask(PROMPT, outputs=["context_logits"], return_context_logits=True)
    assert [list(response) for response in answer.responses] == [["context_logits"]]


def test_the_context_engine_reads_prompts_and_generates_nothing(servers, entry, place):
    server = getattr(servers, place)
    before = metric(server, "context", "prompt")
    entry(place).ask("%" * 500)
    wait_until(lambda: metric(server, "context", "prompt") >= before + 500)
    assert metric(server, "context", "generated") == 0


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_routes_go_through_the_router(servers, entry):
    reply = sdk_for(servers.local).completions.create(
        model="", prompt=PROMPT, max_tokens=12, temperature=0, extra_body={"end_id": -1}
    )
    expected = entry("peer", "ensemble").ask(PROMPT, exclude_input_in_output=True)
    assert [reply.choices[0].text] == expected.texts


@pytest.mark.parametrize("model", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"top_p": 2}, "top_p is 2"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}, "guided_decoding"),
        ({"parameters": {"request_type": "context_only"}}, "request_type"),
    ],
    ids=["context", "generation", "router"],
)
def test_a_refusal_from_any_stage_reaches_the_client(entry, place, model, fields, cause):
    with pytest.raises(TritonError, match=f"INVALID_ARGUMENT.*{cause}"):
        entry(place, model).ask(PROMPT, **fields)


def test_a_batch_with_too_many_prompt_tokens_is_refused(entry):
    with pytest.raises(TritonError, match=r"INVALID_ARGUMENT.*has 140000 .* max_open_tokens is"):
        entry("local").ask(input_ids=np.ones((20, 7000)), max_tokens=[[1]] * 20)


class TestByHand:
    """The two phases as upstream's clients ask for them, across two servers."""

    @pytest.fixture
    def payload(self, entry):
        context = entry("local", "context")
        return context.ask(PROMPT, parameters={"request_type": "context_only"})[phases.PAYLOAD]

    @pytest.fixture
    def go_on(self, entry):
        def ask(payload, prompt=PROMPT, request_type="generation_only"):
            fields = {"parameters": {"request_type": request_type}, phases.PAYLOAD: payload}
            return entry("peer", "tensorrt_llm").ask(prompt, return_log_probs=True, **fields)

        return ask

    @staticmethod
    def rewritten(payload, **changes):
        """With a checksum that fits, as another engine would have made it."""
        length = int(payload[:8].view("<u8")[0])
        parts = safetensors.numpy.load(payload[8 : 8 + length].tobytes())
        parts |= {name: change(parts[name]) for name, change in changes.items()}
        parts["checksum"] = np.frombuffer(sha256(parts["blocks"].tobytes()).digest(), np.uint8)
        return phases.encode(safetensors.numpy.save(parts))[0]

    def test_the_payload_takes_the_place_of_the_prompt(self, payload, go_on):
        whole = go_on(None, request_type="context_and_generation")
        assert Probe.agree(go_on(payload), whole)
        assert go_on(self.rewritten(payload, blocks=np.zeros_like)).ids != whole.ids

    def test_a_batchs_payloads_are_padded_with_zeros(self, entry, go_on):
        prompts = ["one", PROMPT]
        made = entry("local", "context").ask(prompts, parameters={"request_type": "context_only"})
        rows = sorted((response[phases.PAYLOAD][0] for response in made.responses), key=len)
        whole = go_on(None, prompts, "context_and_generation")
        assert go_on(stack_padded(rows, 0), prompts).sequences == whole.sequences

    def test_a_payload_that_does_not_belong_is_refused(self, payload, go_on):
        flipped = payload.copy()
        flipped[len(payload) // 2] ^= 1
        for arguments, cause in [
            ([flipped], "checksum"),
            ([payload[:-64]], "damaged"),
            ([payload[:-3]], "damaged"),
            ([np.full(64, 255)], "damaged"),
            ([np.zeros(64)], "damaged"),
            ([np.tile(payload, 2)], "one context_only result for each row"),
            ([self.rewritten(payload, model=np.zeros_like)], "another model"),
            ([self.rewritten(payload, blocks=np.float16)], "float16, but .* is torch.float32"),
            ([payload, PROMPT[::-1]], "another prompt"),
            ([None], "needs context_phase_params"),
            ([payload, PROMPT, "context_only"], "takes no context_phase_params"),
            ([payload, PROMPT, "generation"], "request_type is 'generation', but must be one of"),
        ]:
            with pytest.raises(TritonError, match=f"INVALID_ARGUMENT.*{cause}"):
                go_on(*arguments)
        assert go_on(payload).reasons == ["length"]


@pytest.mark.parametrize("model", ENTRY_POINTS[:3])
def test_stop_reaches_the_generation_engine(entry, place, model):
    call = entry(place, model).start(PROMPT, request_id="long", **ENDLESS)
    next(call)
    stop(entry(place, "tensorrt_llm_bls_unary"), "long")
    answer = call.answer()
    assert answer.reasons == ["cancelled"]
    assert 0 < len(answer.ids[0]) < ENDLESS["max_tokens"]


@pytest.mark.parametrize("model", [ROUTER, "tensorrt_llm_bls"])
def test_hanging_up_reaches_the_generation_engine(servers, entry, place, model):
    engine = (servers.local, "generation") if place == "local" else (servers.peer, "tensorrt_llm")
    wait_until(lambda: metric(*engine, "active") == 0)
    before = metric(*engine, "generated")
    call = entry(place, model).start(PROMPT, **ENDLESS)
    wait_until(lambda: metric(*engine, "active") == 1)
    call.cancel()
    wait_until(lambda: metric(*engine, "active") == 0)
    assert metric(*engine, "generated") - before < ENDLESS["max_tokens"]


def test_cancelling_reaches_the_context_engine(servers, entry, place):
    context, router = entry(place, "context"), entry(place)
    hog = context.start("a", request_id="hog", num_return_sequences=MAX_BATCH_SIZE, **ENDLESS)
    next(hog)
    fields = {"num_return_sequences": 2, "exclude_input_in_output": False}
    stopped = router.start(["one", "two"], request_id="waits", **fields)
    dropped = router.start(PROMPT)
    wait_until(lambda: metric(context.server, "context", "waiting") == 3)
    stop(router, "waits")
    dropped.cancel()
    answer = stopped.answer()
    wait_until(lambda: metric(context.server, "context", "waiting") == 0)
    stop(context, "hog")
    assert (answer.texts, answer.reasons) == (["one", "one", "two", "two"], ["cancelled"] * 4)
    assert set(hog.answer().reasons) == {"cancelled"}


def test_a_stop_leaves_the_peers_own_clients_alone(entry):
    peer = entry("peer", "tensorrt_llm")
    ours = entry("remote").start(PROMPT, request_id="same", **ENDLESS)
    theirs = peer.start(PROMPT, request_id="same", max_tokens=1500, stream=True)
    next(ours), next(theirs)
    stop(entry("remote"), "same")
    assert (ours.answer().reasons, theirs.answer().reasons) == (["cancelled"], ["length"])


def test_requests_past_max_open_tokens_wait_and_can_be_stopped(entry):
    """A request counts with all of its prompts until it ends."""
    router, rows = entry("local"), MAX_OPEN_TOKENS // 1024
    prompts = {"input_ids": np.ones((rows, 1024)), "max_tokens": [[7000]] * rows}
    hog = router.start(request_id="hog", stream=[[True]] * rows, end_id=[[-1]] * rows, **prompts)
    next(hog)
    stopped, patient = router.start("one", request_id="waits"), router.start("two")
    with pytest.raises(TritonError, match="timeout expired"):
        router.ask(PROMPT, parameters={"timeout": 300_000})
    wait_until(lambda: metric(router.server, "generation", "waiting") == rows - MAX_BATCH_SIZE)
    stop(router, "waits")
    assert (stopped.answer().texts, stopped.answer().reasons) == (["one"], ["cancelled"])
    stop(router, "hog")
    assert (hog.answer().reasons, patient.answer().reasons) == (["cancelled"] * rows, ["length"])


def test_one_timeout_covers_both_phases(entry, place):
    with pytest.raises(TritonError, match="timeout expired"):
        entry(place).ask(PROMPT, parameters={"timeout": 200_000}, **ENDLESS)


@pytest.mark.parametrize(
    ("pipeline", "url", "settings", "cause"),
    [
        ("disaggregated", "http://localhost:8001", {}, r"address: \[https://\]HOST:PORT"),
        ("disaggregated", "localhost:70000", {}, "must be a gRPC address"),
        ("disaggregated", "localhost:8001", {"num_draft_tokens": 3}, "set it on the server at"),
        ("default", "localhost:8001", {}, "needs the disaggregated pipeline"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, pipeline, url, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        write_repository(tmp_path, EngineConfig(**settings), pipeline=pipeline, generation_url=url)


def tritonserver_of(server):
    children = psutil.Process(server.process.pid).children()
    return next(child for child in children if child.name() == "tritonserver")


@contextmanager
def frozen(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_a_frozen_peer_gives_an_error(servers):
    """Straight to the router's connection, whose patience can then be short."""
    peer = Peer(servers.peer.grpc_url, "tensorrt_llm", timeout_seconds=1)
    inputs = {"input_ids": np.ones((1, 1), np.int32), "max_tokens": np.ones((1, 1), np.int32)}
    with (
        closing(peer),
        frozen(tritonserver_of(servers.peer)),
        pytest.raises(EngineStoppedError, match="has not answered for 1 s"),
    ):
        list(peer.generate("id", inputs, [], {}))


def test_a_dead_peer_gives_an_error(servers, entry):
    """Last in this file, since the peer stays dead."""
    calls = [entry("remote", model).start(PROMPT, **ENDLESS) for model in ENTRY_POINTS[:3]]
    list(map(next, calls))
    tritonserver_of(servers.peer).kill()
    calls += [entry("remote", model).start(PROMPT) for model in ENTRY_POINTS]
    for call in calls:
        with pytest.raises(TritonError, match=r"UNAVAILABLE.*The generation server at .* is unav"):
            call.answer()
    assert servers.remote.is_ready()
