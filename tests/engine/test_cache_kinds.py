"""Every kind of cache with all that touches a cache, beside transformers."""

from types import SimpleNamespace

import pytest
import torch

from beamwright import LLM
from beamwright.errors import ConfigError, InvalidRequestError
from beamwright.worker.runner import ModelRunner
from tests.engine.test_kv_transfer import context_of, continue_from
from tests.support.adapters import adapted_oracle
from tests.support.cache_kinds import SOME_KINDS, save_model_of_kind
from tests.support.engines import (
    Submission,
    assert_matches_oracle,
    assert_nothing_held,
    idle_stats,
    run_together,
    tokens_of,
)
from tests.support.marks import extended
from tests.support.oracle import Oracle
from tests.support.paged import embeddings_of, load_oracle, random_sequences, random_table

LONG, SHORT, MEDIUM = random_sequences(380, (70, 3, 41))
SETTINGS = {"dtype": "float32", "kv_cache_tokens": 320, "max_num_tokens": 24, "max_batch_size": 8}
ENDLESS = {"end_id": -1, "exclude_input_in_output": True}
SAMPLED = {"temperature": 0.3, "seed": 4, "num_return_sequences": 2}
TARGETS = ["q_proj", "q_b_proj", "in_proj", "in_proj_qkv", "qkv_proj"]
LATE_IS_EXTENDED = pytest.mark.parametrize("results_arrive", [False, extended(True)], indirect=True)
"""test_pairwise.py has late results, and wide searches, on each kind."""


@pytest.fixture(scope="module", params=SOME_KINDS)
def served(request, tmp_path_factory):
    """Its draft model is the same, but for noise, so that some drafts are rejected."""
    kind, folder = request.param, tmp_path_factory.mktemp(request.param)
    model = save_model_of_kind(folder / "model", kind)
    adapted = adapted_oracle(model, target_modules=TARGETS)
    adapted.save_pretrained(folder / "adapter")
    draft = load_oracle(save_model_of_kind(folder / "draft", kind))
    for weight in draft.parameters():
        weight.data *= 1 + 0.05 * torch.randn(weight.shape, generator=torch.manual_seed(0))
    draft.save_pretrained(folder / "draft")
    drafting = {} if kind == "fallback" else {"draft_model": str(folder / "draft")}
    with LLM(model, loras={"own": str(folder / "adapter")}, **drafting, **SETTINGS) as llm:
        oracle = Oracle(model, remembers=True)
        yield SimpleNamespace(kind=kind, model=model, llm=llm, oracle=oracle, adapted=adapted)


def test_it_takes_the_path_that_is_meant(served):
    model = served.llm.engine.control(lambda batch: batch.runner.model).result()
    layers = model.layers.attention
    assert model.path == {"fallback": "fallback", "long_rope": "fused"}.get(served.kind, "paged")
    assert any(layer.is_latent for layer in layers) == (served.kind in ("latent", "sparse"))
    assert any(layer.source is not None for layer in layers) == (served.kind == "shared")
    assert any(layer.reach.is_chunked for layer in layers) == (served.kind == "chunked")
    assert bool(model.layers.states) == (served.kind in ("hybrid", "state"))


@LATE_IS_EXTENDED
@pytest.mark.parametrize("searches_are", ["narrow", extended("wide")], indirect=True)
def test_a_mixed_batch_that_is_chunked_and_preempted(
    served, results_arrive, searches_are, monkeypatch
):
    engine, beams = served.llm.engine, {"beam_width": 3, "max_tokens": 12}
    requests = [(LONG, {"max_tokens": 14}), (SHORT, {"max_tokens": 30}), (MEDIUM, beams)]
    sampled = (MEDIUM, {"max_tokens": 12, **SAMPLED, **ENDLESS})
    alone = served.llm.generate(sampled[0], **sampled[1])
    scheduler = engine.control(lambda batch: batch.scheduler).result()
    schedule, before = scheduler.schedule, scheduler.num_preemptions
    victims = iter(range(scheduler.num_steps + 9, scheduler.num_steps + 40, 7))
    due = [next(victims)]

    def schedule_roughly():
        if scheduler.running and scheduler.num_steps >= due[0]:
            due[0] = next(victims, float("inf"))
            scheduler.preempt()
        return schedule()

    monkeypatch.setattr(scheduler, "schedule", schedule_roughly)
    scored = [(prompt, {**own, **ENDLESS, "return_log_probs": True}) for prompt, own in requests]
    *outputs, together = run_together(engine, [*scored, sampled])
    for output, (prompt, fields) in zip(outputs, requests, strict=True):
        assert_matches_oracle(output, served.oracle.generate(prompt, end_id=-1, **fields))
    assert tokens_of(together) == tokens_of(alone)
    assert idle_stats(engine).preemptions >= before + 3
    assert_nothing_held(engine)


def test_a_repeated_prefix_is_reused(served):
    stem, reused = LONG[::-1], []
    for prompt in (stem, [*stem, 5, 6], [*stem[:64], 9]):
        output = served.llm.generate(prompt, max_tokens=3, **ENDLESS)
        assert_matches_oracle(output, served.oracle.generate(prompt, max_tokens=3, end_id=-1))
        reused.append(output.metrics.kv_cache_reused_blocks)
    assert reused == ([0, 0, 0] if served.kind == "fallback" else [0, 4, 4])


@LATE_IS_EXTENDED
def test_rejected_drafts_leave_no_trace(served, results_arrive):
    llm, fields = served.llm, {"max_tokens": 40, **ENDLESS}
    (plain,) = tokens_of(llm.generate(MEDIUM, **fields))
    given = llm.generate(MEDIUM, draft_input_ids=[*plain[:3], plain[3] + 1, 7], **fields)
    assert tokens_of(given) == [plain[:4]]
    if served.kind == "fallback":
        with pytest.raises(InvalidRequestError, match=r"num_draft_tokens .* fallback"):
            llm.generate(MEDIUM, num_draft_tokens=3, **fields)
        with pytest.raises(ConfigError, match=r"num_draft_tokens .* fallback"):
            LLM(served.model, num_draft_tokens=2, **SETTINGS)
        return
    output = llm.generate(MEDIUM, num_draft_tokens=3, **fields)
    assert tokens_of(output) == [plain]
    assert 0 < output.metrics.total_accepted_draft_tokens < output.metrics.total_draft_tokens


def test_an_adapter_and_a_prompt_table_beside_a_plain_request(served):
    fields = {"max_tokens": 1, "return_generation_logits": True, **ENDLESS}
    table, virtual = random_table(3), [*MEDIUM[:20], 385, 384, *MEDIUM[:9]]
    requests = [
        (LONG, {"lora_name": "own"}),
        (LONG, {}),
        (virtual, {"prompt_embedding_table": table}),
    ]
    outputs = run_together(served.llm.engine, [(p, {**own, **fields}) for p, own in requests])
    with torch.no_grad():
        expected = [served.adapted(torch.tensor([LONG])).logits[0], served.oracle.logits(LONG)]
        if served.kind != "shared":  # Gemma 4 looks each token up again, in every layer.
            stock = load_oracle(served.model)
            expected.append(stock(inputs_embeds=embeddings_of(stock, virtual, table)).logits[0])
    for output, logits in zip(outputs, expected, strict=False):
        ours = torch.tensor(output.sequences[0].generation_logits[0])
        torch.testing.assert_close(ours, logits[-1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("length", "fields"), [(70, {"beam_width": 2}), (33, SAMPLED), (1, {})])
def test_a_prompt_moves_between_engines(served, length, fields):
    llm, prompt = served.llm, LONG[:length]
    if served.kind == "fallback":
        with pytest.raises(InvalidRequestError, match=r"request_type .* fallback"):
            context_of(llm, prompt)
        return
    payload = context_of(llm, prompt, **fields)
    expected = llm.generate(prompt, max_tokens=9, **fields)
    assert tokens_of(continue_from(llm, payload, prompt, **fields)) == tokens_of(expected)
    assert_nothing_held(llm.engine)


def test_a_step_that_fails_after_it_ran_costs_the_others_nothing(served, monkeypatch):
    engine, fields, forward = served.llm.engine, {"max_tokens": 9, **ENDLESS}, ModelRunner.forward
    expected = [tokens_of(served.llm.generate(prompt, **fields)) for prompt in (SHORT, MEDIUM)]
    faults = [MemoryError("Out of memory.")]

    def failing(runner, step):
        logits = forward(runner, step)
        if len(step.positions) == 2 and step.positions.max() > len(MEDIUM) + 2 and faults:
            raise faults.pop()
        return logits

    monkeypatch.setattr(ModelRunner, "forward", failing)
    outputs = run_together(engine, [(SHORT, fields), (MEDIUM, fields)])
    assert list(map(tokens_of, outputs)) == expected and not faults


def test_the_fallback_streams_under_a_guide_and_is_cancelled(start_tiny, tmp_path):
    engine = start_tiny(save_model_of_kind(tmp_path, "fallback")).engine
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{400}"}
    stream = Submission(engine, SHORT, max_tokens=250, stream=True, **guide)
    stream.next_piece()
    engine.cancel(stream.ticket)
    (sequence,) = stream.result().sequences
    assert sequence.text.isdigit() and sequence.finish_reason == "cancelled"
    assert_nothing_held(engine)
