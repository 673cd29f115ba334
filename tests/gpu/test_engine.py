"""The whole engine on a GPU, or on a simulated one where there is none."""

import numpy as np
import pytest
import torch

from beamwright import LLM
from beamwright.kernels.transfers import Download
from beamwright.worker.capture import count_host_syncs
from beamwright.worker.graphs import DecodeGraphs
from tests.support.engines import (
    Submission,
    assert_matches_oracle,
    assert_nothing_held,
    idle_stats,
    run_together,
    tokens_of,
)
from tests.support.oracle import Oracle
from tests.support.paged import (
    distance_from,
    load_oracle,
    load_runner,
    oracle_logits,
    paged_logits,
    random_sequences,
    random_table,
)
from tests.support.tiny_models import save_tiny_model

SMALL = {"dtype": "float32", "kv_cache_tokens": 512, "max_seq_len": 48, "max_batch_size": 8}
LONG, SHORT, MEDIUM = random_sequences(384, (29, 3, 14))
CONTROLS = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "no_repeat_ngram_size": 2}
OBSERVED = {"return_log_probs": True, "num_top_log_probs": 3, "return_generation_logits": True}
SAMPLED = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 5}


@pytest.fixture
def replays(monkeypatch):
    """The number of sequences in each step that a graph ran."""
    sizes, replay = [], DecodeGraphs.replay

    def counting(graphs, plan, adapters=None):
        sizes.append(len(plan.token_ids))
        return replay(graphs, plan, adapters)

    monkeypatch.setattr(DecodeGraphs, "replay", counting)
    return sizes


@pytest.fixture
def llama(tmp_path):
    return save_tiny_model(tmp_path / "llama")


@pytest.mark.parametrize(
    ("architecture", "cuda_graphs"),
    [
        pytest.param("llama", True, marks=pytest.mark.interpreted),
        ("llama", False),
        ("qwen3", True),
        ("gemma2", True),
        ("gpt2", True),
    ],
)
def test_a_mixed_batch_equals_transformers(card, tmp_path, replays, architecture, cuda_graphs):
    model = save_tiny_model(tmp_path, architecture)
    requests = [
        (LONG, {"max_tokens": 5, "end_id": -1}),
        (SHORT, {"max_tokens": 3, "logit_bias_ids": [9], "logit_bias_values": [4], **CONTROLS}),
        (MEDIUM, {"max_tokens": 4, "beam_width": 4, "length_penalty": 1}),
    ]
    with LLM(model, device=card, cuda_graphs=cuda_graphs, max_num_tokens=24, **SMALL) as llm:
        replays.clear()
        scored = [(prompt, {**fields, "return_log_probs": True}) for prompt, fields in requests]
        *outputs, sampled = run_together(
            llm.engine, [*scored, (SHORT, {"max_tokens": 4, **SAMPLED})]
        )
        assert_nothing_held(llm.engine)
    assert bool(replays) == cuda_graphs
    oracle = Oracle(model)
    for output, (prompt, fields) in zip(outputs, requests, strict=True):
        assert_matches_oracle(output, oracle.generate(prompt, **fields))
    with LLM(model, device="cpu", kernels="reference", **SMALL) as llm:
        assert sampled.token_ids == llm.generate(SHORT, max_tokens=4, **SAMPLED).token_ids


@pytest.mark.parametrize("architecture", ["qwen3", "mixtral"])
def test_quantized_weights_and_cache_give_what_they_give_on_the_cpu(card, tmp_path, architecture):
    model = save_tiny_model(tmp_path, architecture)
    settings = {**SMALL, "max_batch_size": 2, "quantization": "int4", "kv_cache_dtype": "int8"}
    runner = load_runner(model, device=card, kernels="auto", **settings)
    assert runner.graphs
    (found,), (expected,) = (
        paged_logits(each, [MEDIUM]) for each in (runner, load_runner(model, **settings))
    )
    assert (found.cpu() - expected).std() < 0.02 * expected.std()


def sent_adapter():
    weights = np.random.default_rng(0).normal(0, 0.2, (2, 256))
    return {"lora_task_id": 1, "lora_weights": weights, "lora_config": [[1, 0, 2], [4, 1, 2]]}


@pytest.mark.parametrize(
    ("scores", "cuda_graphs"),
    [("exact", True), ("renormalized", False)],
)
def test_a_wide_search_of_a_catalogue_gives_what_it_gives_on_the_cpu(
    card, llama, replays, scores, cuda_graphs
):
    items = np.random.default_rng(0).integers(1, 7, (90, 3))
    settings = SMALL | {"max_batch_size": 20, "kv_cache_tokens": 1024, "catalog_scores": scores}
    fields = {"guided_decoding_guide_type": "catalog", "guided_decoding_guide": "items"}
    fields |= {"max_tokens": 4, "beam_width": 16, "exclude_choices": [3], "return_log_probs": True}
    outputs = []
    for own in ({"device": card, "cuda_graphs": cuda_graphs}, {"device": "cpu"}):
        with LLM(llama, catalogs={"items": items}, **settings, **own) as llm:
            outputs.append(llm.generate(LONG, **fields))
    found, expected = outputs
    assert_matches_oracle(found, [(each.token_ids, each.beam_score) for each in expected.sequences])
    assert (16 in replays) == cuda_graphs


def requests_of_one_wait():
    drafts = {"draft_input_ids": [7], "draft_logits": np.linspace(0, 3, 384)[None]}
    return [
        (prompt, {"max_tokens": 6, "end_id": -1, **fields})
        for prompt, fields in (
            (LONG, {**SAMPLED, **CONTROLS, **OBSERVED, "num_return_sequences": 2}),
            (MEDIUM, {"beam_width": 3, "bad_words_list": [[5]], **CONTROLS, **OBSERVED}),
            (SHORT, {**sent_adapter(), "max_tokens": 3}),
            ([384, 5, 385], {"prompt_embedding_table": random_table(2)}),
            (SHORT, {**SAMPLED, **drafts, "max_tokens": 1}),
        )
    ]


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_the_host_waits_for_one_copy_a_step_and_for_nothing_else(
    card, llama, replays, monkeypatch, has_draft_model
):
    copies, result = [], Download.result
    labels = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": '["ab", "a", "cd"]'}
    monkeypatch.setattr("beamwright.scheduling.plan.WIDE_BEAM_WIDTH", 4)

    def counted(download):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(0)
        copies.append(result(download))
        torch.cuda.set_sync_debug_mode(mode)
        return copies[-1]

    def run(engine):
        repeating = {"logit_bias_ids": [7], "logit_bias_values": [50], "num_draft_tokens": 3}
        requests = [
            *requests_of_one_wait(),
            ([7] * 9, {"max_tokens": 12, **repeating, **OBSERVED}),
            (MEDIUM, {"max_tokens": 12, "num_draft_tokens": 3, "top_p_decay": 0.9, **SAMPLED}),
            (LONG, {"max_tokens": 1, "return_prompt_log_probs": True, **OBSERVED}),
            (SHORT, {"max_tokens": 4, "beam_width": 2, "stop_words": ["zz"], "min_tokens": 2}),
            (LONG, {"max_tokens": 4, "beam_width": 4, "exclude_choices": [1], **labels}),
        ]
        assert run_together(engine, requests)[5 + has_draft_model].metrics.acceptance_rate
        context = Submission(engine, LONG, {"context_only": True}, max_tokens=4).result()
        imported = {"context_phase_params": context.context_phase_params}
        Submission(engine, LONG, imported, max_tokens=4, num_draft_tokens=2).result()

    monkeypatch.setattr(Download, "result", counted)
    draft_model = llama if has_draft_model else None
    with LLM(llama, device=card, max_num_tokens=24, draft_model=draft_model, **SMALL) as llm:
        replays.clear()
        assert count_host_syncs(lambda: run(llm.engine)) == 0
        assert len(copies) == idle_stats(llm.engine).steps and replays


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_every_feature_gives_what_it_gives_on_the_cpu(card, llama, tmp_path, kernels):
    requests = [
        *requests_of_one_wait(),
        (MEDIUM, {"max_tokens": 12, "num_draft_tokens": 3}),
        (LONG, {"max_tokens": 1, "return_prompt_log_probs": True, **OBSERVED}),
    ]
    new_weights = load_oracle(save_tiny_model(tmp_path / "new", seed=1)).state_dict()

    def results(**settings):
        with LLM(llama, draft_model=llama, **SMALL, **settings) as llm:
            outputs = run_together(llm.engine, requests)
            llm.update_weights(new_weights)
            context = Submission(llm.engine, LONG, {"context_only": True}, max_tokens=4).result()
            imported = {"context_phase_params": context.context_phase_params}
            return [*outputs, Submission(llm.engine, LONG, imported, max_tokens=4).result()]

    found, expected = (
        results(device=card, kernels=kernels),
        results(device="cpu", kernels="reference"),
    )
    assert list(map(tokens_of, found)) == list(map(tokens_of, expected))
    assert found[5].metrics.total_accepted_draft_tokens > 0
    for output, wanted in zip(found, expected, strict=True):
        for name in ("log_probs", "top_log_probs", "generation_logits"):
            values = (np.array(getattr(each.sequences[0], name) or []) for each in (output, wanted))
            np.testing.assert_allclose(*values, atol=1e-3)
    np.testing.assert_allclose(found[6].prompt.log_probs, expected[6].prompt.log_probs, atol=1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_as_close_to_float32_as_transformers(card, llama, dtype):
    runner = load_runner(llama, device=card, kernels="auto", dtype=dtype, max_batch_size=4)
    sequences = random_sequences(runner.vocab_size, (100, 100, 100))
    exact, theirs = (
        torch.cat([oracle_logits(oracle, tokens) for tokens in sequences])
        for oracle in (load_oracle(llama), load_oracle(llama, getattr(torch, dtype)))
    )
    ours = torch.cat(paged_logits(runner, sequences)).cpu()
    assert distance_from(exact, ours) < 1.2 * distance_from(exact, theirs)


@pytest.mark.parametrize(
    "architecture", ["mistral", "qwen2", "phi3", "gemma3_text", "gpt_neox", "opt", "mixtral"]
)
def test_other_architectures_start_and_get_graphs(card, tmp_path, architecture):
    model = save_tiny_model(tmp_path, architecture)
    runner = load_runner(model, device=card, kernels="auto", **{**SMALL, "max_batch_size": 2})
    assert runner.graphs
    (logits,) = paged_logits(runner, [MEDIUM], chunks=(1, 7))
    expected = oracle_logits(load_oracle(model), MEDIUM)
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-3, rtol=1e-3)
