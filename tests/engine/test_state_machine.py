"""Any mix of requests, cancels, preemptions and control items, on a cache that is far too small."""

import gc
import weakref
from concurrent.futures import Future
from functools import cache, partial
from queue import SimpleQueue

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from beamwright import EngineConfig, SamplingConfig
from beamwright.constraints.matching.matcher import GuideMatcher
from beamwright.engine.admission import Admission
from beamwright.engine.loop import Control, EngineLoop
from beamwright.outputs import merge_outputs
from beamwright.request import Request

PROMPTS = st.builds(
    lambda shared, tail: (*range(10, 10 + shared), tail),
    st.sampled_from([0, 15, 34]),
    st.integers(1, 2),
)
SEARCHES = [
    {},
    {"top_p": 0.9, "seed": 3},
    {"top_k": 4, "seed": 1, "num_return_sequences": 2},
    {"beam_width": 3, "length_penalty": 1, "early_stopping": 0},
    {"beam_width_array": [2, 3, 1, 3]},
    {"num_draft_tokens": 3},
    {"num_draft_tokens": 2, "top_k": 3, "seed": 1, "num_return_sequences": 2},
    {"num_draft_tokens": 4, "temperature": 0.8, "seed": 2},
]
REGEX = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-c]{14,20}!"}
CONTROLS = [
    {},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "no_repeat_ngram_size": 2},
    {"stop_words": ["e"], "min_tokens": 6},
    REGEX,
    {**REGEX, "guidance_start_text": "</think>", "max_reasoning_tokens": 3},
]


@pytest.fixture
def parts(tiny_folder):
    config = EngineConfig(
        model=tiny_folder,
        draft_model=tiny_folder,
        dtype="float32",
        kv_cache_tokens=192,
        max_batch_size=6,
        max_num_tokens=20,
        exclude_input_in_output=True,
    )
    loop = EngineLoop(config, queue := SimpleQueue())
    admission = Admission(config, loop.batch.runner, loop.batch.tokenizer)
    yield loop, queue, admission
    admission.guides.close()


def summary(output):
    return [(s.token_ids, s.reasoning, s.text, s.finish_reason) for s in output.sequences]


def count_matchers():
    gc.collect()
    return sum(type(each) is GuideMatcher for each in gc.get_objects())


def test_every_request_equals_its_run_alone_and_nothing_leaks(parts, tiny, results_arrive):
    loop, queue, admission = parts
    batch = loop.batch
    matchers_before = count_matchers()

    def fields_of(search, control):
        return {"max_tokens": 28, **SEARCHES[search], **CONTROLS[control]}

    @cache
    def alone(prompt, search, control):
        return summary(
            tiny.generate(prompt, **fields_of(search, control) | {"num_draft_tokens": 0})
        )

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.requests, self.cancelled, self.controls = [], set(), []

        @rule(
            prompt=PROMPTS,
            search=st.integers(0, len(SEARCHES) - 1),
            control=st.integers(0, len(CONTROLS) - 1),
            stream=st.booleans(),
        )
        def submit(self, prompt, search, control, stream):
            sampling, items = SamplingConfig(stream=stream, **fields_of(search, control)), []
            active = admission.admit(
                Request(prompt_token_ids=prompt, sampling=sampling), items.append
            )
            queue.put(active)
            self.requests.append(((prompt, search, control), items, weakref.ref(active)))

        @rule(turns=st.integers(1, 8))
        def step(self, turns):
            for _ in range(turns):
                loop.turn(may_wait=False)

        @precondition(lambda self: len(self.requests) > 2 * len(self.cancelled))
        @rule(choice=st.integers(0, 50))
        def cancel(self, choice):
            self.cancelled.add(index := choice % len(self.requests))
            if target := self.requests[index][2]():
                queue.put(partial(EngineLoop.end, request=target))

        @rule()
        def preempt(self):
            if batch.scheduler.running:
                batch.scheduler.preempt()

        @precondition(lambda self: len(self.controls) < 2)
        @rule()
        def control(self):
            self.controls.append(
                Control(
                    lambda _: batch.scheduler.pool.forget_prefixes() or batch.has_work, Future()
                )
            )
            queue.put(self.controls[-1])

        def teardown(self):
            queue.put(last := Control(lambda _: None, Future()))
            while not last.result.done():
                loop.turn()
            assert not any(control.result.result(0) for control in self.controls)
            for index, (key, items, _) in enumerate(self.requests):
                assert [item.finished for item in items] == [False] * (len(items) - 1) + [True]
                result = summary(merge_outputs(items))
                if index not in self.cancelled:
                    assert result == alone(*key)
                elif not items[-1].is_beam_search:
                    for (tokens, *_), (whole, *_) in zip(result, alone(*key), strict=True):
                        assert tokens == whole[: len(tokens)]
            assert not batch.has_work and not batch.scheduler.ledger.owners
            assert batch.scheduler.pool.num_free == batch.scheduler.pool.num_blocks

    options = settings(
        derandomize=True,
        deadline=None,
        max_examples=20,
        stateful_step_count=30,
        suppress_health_check=list(HealthCheck),
    )
    with torch.inference_mode():
        run_state_machine_as_test(Machine, settings=options)
    assert batch.scheduler.num_preemptions and batch.scheduler.num_reused_blocks
    assert count_matchers() <= matchers_before
