"""A small engine on a plain Triton: full pools and queues, a reload, and a dying thread."""

import os

import pytest

from beamwright.engine_config import EngineConfig
from beamwright.launch.workspace import is_alive
from beamwright.triton_backend.repository import write_repository
from tests.support.server import START_SECONDS, running_repository, wait_until
from tests.support.wire import Everywhere, TritonError, infer, post, stubs_of, wait_for_open

P = "The capital of France is"
CORE = "tensorrt_llm"
ENDLESS = {"max_tokens": 100, "end_id": -1}
_FAULTS = """
import pathlib, time
from beamwright.triton_backend.models.core import TritonPythonModel as Core

class TritonPythonModel(Core):
    def initialize(self, args):
        from beamwright.engine.batch import Batch
        switches, step = pathlib.Path(args["model_repository"]), Batch.step

        def faulty_step(batch):
            if (switches / "slow").exists():
                time.sleep(0.2)
            if (switches / "dying").exists():
                raise SystemExit("A test ended the thread.")
            return step(batch)

        Batch.step = faulty_step
        super().initialize(args)
"""


class SmallServer(Everywhere):
    """Files beside the core's config make its steps slow, or end its thread."""

    def __init__(self, server, source, repository):
        super().__init__(server, source, exclude_input_in_output=True)
        self.repository = repository

    def control(self, verb):
        return post(self.server, f"repository/models/{CORE}/{verb}", {}, START_SECONDS)

    def wait_for_free_blocks(self):
        wait_until(lambda: self.server.metric('kv_cache_block_type="used"') == 0)


def write_small_repository(folder, model, pool_tokens, num_instances=1):
    sizes = {"max_batch_size": 4, "max_beam_width": 4, "max_queue_size": 8}
    config = EngineConfig(model=model, dtype="float32", kv_cache_tokens=pool_tokens, **sizes)
    write_repository(folder, config)
    (folder / CORE / "1" / "model.py").write_text(_FAULTS)
    path = folder / CORE / "config.pbtxt"
    path.write_text(path.read_text().replace("count: 1", f"count: {num_instances}"))


@pytest.fixture(scope="module")
def small(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    write_small_repository(folder, tiny_model[0], pool_tokens=256)
    flags = ("--model-control-mode=explicit", "--load-model=*")
    with running_repository(folder, *flags) as server:
        yield SmallServer(server, tiny_model[0], folder)


@pytest.fixture
def slow_steps(small):
    switch = small.repository / CORE / "slow"
    switch.touch()
    yield
    switch.unlink()


def test_preempted_guided_requests_equal_the_large_pools(small, all_tiny):
    fields = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "A[0-9]{150}Z"}
    fields |= {"max_tokens": 160, "end_id": None}
    prompts = [f"Number {index}:" for index in range(6)]
    expected = all_tiny.core.ask(prompts, **fields).texts
    assert {len(text) for text in expected} == {152}
    for point in small.points:
        before = small.server.metric("beamwright_preemptions_total")
        calls = [point.start(prompt, **fields) for prompt in prompts]
        assert [call.answer().texts[0] for call in calls] == expected
        wait_until(lambda was=before: small.server.metric("beamwright_preemptions_total") > was)
    small.wait_for_free_blocks()


def test_a_beam_wider_than_the_servers_is_refused_at_once(small):
    expected = small.ask(P, **ENDLESS).ids
    running = small.core.start(P, stream=True, **ENDLESS)
    small.assert_refuses("beam_width is 8.*max_beam_width, 4", P, max_tokens=5, beam_width=8)
    assert running.answer().ids == expected
    assert len(small.ask(P, max_tokens=5, beam_width=4).ids) == 4


def test_a_lower_priority_starts_sooner_on_every_entry_point(small, slow_steps):
    blocker = small.core.start(
        "one", request_id="wide", stream=True, beam_width=4, max_tokens=40, end_id=-1
    )
    next(blocker)
    fields = {"max_tokens": 1, "return_perf_metrics": True}
    ordinary = small.start("one", **fields)
    wait_until(lambda: small.server.metric('request_type="waiting"') == 4)
    urgent = small.start("one", priority=-1, **fields)
    wait_until(lambda: small.server.metric('request_type="waiting"') == 8)
    small.core.ask(request_id="wide", stop=True)
    sooner, later = (
        [call.answer()["first_scheduled_time_ns"].item() for call in calls]
        for calls in (urgent, ordinary)
    )
    assert max(sooner) < min(later) and blocker.answer().reasons == ["cancelled"] * 4


def test_a_full_queue_refuses_and_then_recovers(small, slow_steps):
    calls = [small.core.start("one", request_id="full", stream=True, **ENDLESS) for _ in range(4)]
    list(map(next, calls))
    calls += [call for _ in range(2) for call in small.start("one", request_id="full", **ENDLESS)]
    wait_until(lambda: small.server.metric('request_type="waiting"') == 8)
    for refused in small.start("one", max_tokens=1):
        with pytest.raises(TritonError, match=r"^UNAVAILABLE.*max_queue_size is 8"):
            refused.answer()
    assert infer(small.server, "tensorrt_llm_bls_unary", text_input="one", max_tokens=1)[0] == 503
    assert small.server.metric('reason="overloaded"') == 5
    small.core.ask(request_id="full", stop=True)
    assert [call.answer().reasons for call in calls] == [["cancelled"]] * 12
    assert small.ask("one", max_tokens=1, end_id=-1).reasons == ["length"]


@pytest.mark.extended
class TestAfterAReload:
    """The core comes back as two instances with 128 tokens each. The last test ends them."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def unloading(cls, small):
        """What was seen while the core was away."""
        (stub,) = stubs_of(small.server, CORE)
        regions = {each.path for each in stub.memory_maps() if each.path.startswith("/dev/shm")}
        switch = small.repository / CORE / "slow"
        switch.touch()
        calls = small.start("one", stream=True, max_tokens=6, end_id=-1)
        list(map(next, calls))
        assert small.control("unload")[0] == 200
        reasons = [call.answer().reasons for call in calls]
        switch.unlink()
        wait_until(lambda: not stub.is_running() and not any(map(os.path.exists, regions)))
        refusal = infer(small.server, "tensorrt_llm_bls_unary", text_input="one", max_tokens=1)
        write_small_repository(small.repository, small.core.source, 128, num_instances=2)
        assert small.control("load")[0] == 200
        return reasons, regions, refusal

    def test_the_unload_let_open_requests_finish_and_freed_everything(self, unloading):
        reasons, regions, (status, text) = unloading
        assert reasons == [["length"]] * 3
        assert regions
        assert (status, CORE in text) == (503, True)

    def test_each_instance_has_its_own_metrics(self, small):
        for engine in (f"{CORE}_0_0:0", f"{CORE}_0_1:0"):
            assert small.server.metric(f'engine="{engine}",kv_cache_block_type="max"') == 128 / 16

    def test_prompts_that_fill_the_pool_end_or_are_refused(self, small):
        expected = small.ask(P, max_tokens=8).ids
        for length in range(112, 131):
            calls = small.start("#" * length, max_tokens=20, end_id=-1)
            assert small.ask(P, max_tokens=8).ids == expected
            for call in calls:
                if length < 128:
                    assert len(call.answer().ids[0]) == min(20, 128 - length)
                else:
                    with pytest.raises(TritonError, match=f"INVALID_ARGUMENT.*{length}.*128"):
                        call.answer()
        small.wait_for_free_blocks()

    def test_stop_reaches_every_instance(self, small, slow_steps):
        calls = [call for _ in range(2) for call in small.start("one", request_id="x", **ENDLESS)]
        wait_for_open(small.server, len(calls))
        small.core.ask(request_id="x", stop=True)
        assert [call.answer().reasons for call in calls] == [["cancelled"]] * len(calls)

    def test_a_dead_engine_thread_fails_open_requests_and_its_process(self, small, slow_steps):
        stubs = stubs_of(small.server, CORE)
        calls = small.start("one", **ENDLESS)
        wait_for_open(small.server, len(calls))
        (small.repository / CORE / "dying").touch()
        for call in calls:
            with pytest.raises(TritonError, match=r"^UNAVAILABLE.*engine has stopped"):
                call.answer()
        wait_until(lambda: not all(map(is_alive, stubs)))
