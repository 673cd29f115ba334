"""Several ranks give what one gives. Other tests hold one rank to transformers."""

import random

import pytest
import torch

from beamwright import LLM
from beamwright.errors import GenerationError, InvalidRequestError
from tests.support.adapters import adapted_oracle, wire_tensors
from tests.support.cache_kinds import KINDS, save_model_of_kind
from tests.support.engines import (
    Submission,
    assert_nothing_held,
    preempt_at_random,
    run_together,
    tokens_of,
)
from tests.support.marks import extended
from tests.support.oracle import Oracle
from tests.support.paged import load_oracle, random_sequences, random_table
from tests.support.ranks import assert_same_answers, model_of, one_and_several, sharded_llm
from tests.support.seq2seq import save_seq2seq
from tests.support.shrunken import save_shrunken_model
from tests.support.tiny_models import ARCHITECTURES

LONG, SHORT = random_sequences(380, (45, 3))
SMALL = {"kv_cache_tokens": 560, "max_num_tokens": 24, "max_batch_size": 20}
DIGITS = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{3}-[a-f]+"}
COLOURS = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": '["red", "rose", "b"]'}


def refuse_a_third_token(input_ids, scores):
    assert input_ids.shape[1] < len(SHORT) + 2
    return scores


@pytest.fixture(scope="module", params=[4, extended(2)])
def pair(request, tiny, tmp_path_factory):
    """With 4 ranks, each of the 2 key heads is held twice."""
    adapted_oracle(tiny()).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    settings = {
        **SMALL,
        "draft_model": tiny(),
        "loras": {"own": str(folder)},
        "logits_processors": {"fails": refuse_a_third_token, "local": lambda _, scores: -scores},
        "lora_cache_bytes": 70_000,
    }
    with one_and_several(tiny(), request.param, **settings) as both:
        yield both


def test_every_kind_of_request_in_one_batch(pair, tiny):
    sent = {"lora_task_id": 1, **wire_tensors(adapted_oracle(tiny(), seed=1))}
    asked = [
        {},
        {"beam_width": 3, "length_penalty": 1, **DIGITS},
        {"beam_width": 16},
        {"beam_width": 2, **COLOURS},
        {"temperature": 0.8, "seed": 1, "num_return_sequences": 2, "repetition_penalty": 1.5},
        {"num_draft_tokens": 3, "max_tokens": 40},
        {"lora_name": "own", "beam_width": 2},
        {"logits_processors": ["local"]},
        sent,
    ]
    requests = [(prompt, {"max_tokens": 9, **each}) for each in asked for prompt in (LONG, SHORT)]
    requests.append(
        ([*SHORT, 384, 385], {"max_tokens": 5, "prompt_embedding_table": random_table(2)})
    )
    pair[1].engine.control(lambda batch: preempt_at_random(batch, random.Random(0)))
    alone, shared = (list(map(tokens_of, run_together(llm.engine, requests))) for llm in pair)
    assert shared == alone
    assert_nothing_held(pair[1].engine)


def test_followers_drop_the_adapters_that_the_leader_does(pair, tiny):
    for seed in range(2, 6):
        fields = {"lora_task_id": seed, **wire_tensors(adapted_oracle(tiny(), seed=seed))}
        alone, shared = (llm.generate(LONG, max_tokens=6, **fields) for llm in pair)
        assert tokens_of(shared) == tokens_of(alone)
    assert len(pair[1].engine.control(lambda batch: batch.worker._sent_adapters).result()) < 5


def test_a_request_that_fails_while_decoding_costs_no_other_anything(pair):
    expected = tokens_of(pair[0].generate(LONG, max_tokens=12))
    good = Submission(pair[1].engine, LONG, max_tokens=12)
    with pytest.raises(GenerationError):
        pair[1].generate(SHORT, max_tokens=9, end_id=-1, logits_processors=["fails"])
    assert tokens_of(good.result()) == expected


def test_a_prompt_moves_between_engines_of_one_size(pair):
    def context_of(llm):
        sent = Submission(llm.engine, LONG, {"context_only": True}, max_tokens=9)
        return {"context_phase_params": sent.result().context_phase_params}

    alone, shared = pair
    context = context_of(shared)
    shared.engine.control(lambda batch: batch.scheduler.forget_prefixes()).result()
    shared.generate(random_sequences(380, [500], seed=1)[0], max_tokens=1)  # Overwrites the cache.
    output = Submission(shared.engine, LONG, context, max_tokens=9).result()
    assert tokens_of(output) == tokens_of(alone.generate(LONG, max_tokens=9))
    with pytest.raises(InvalidRequestError, match="another tensor_parallel_size"):
        Submission(alone.engine, LONG, context, max_tokens=9)


@pytest.mark.parametrize(
    ("architecture", "quantization"), [("gpt_neox", "none"), ("qwen2_moe", "int8")]
)
def test_new_weights_reach_every_rank(tiny, architecture, quantization):
    new = load_oracle(tiny(architecture)).state_dict()
    for weight in new.values():
        weight += 0.1 * torch.randn(weight.shape, generator=torch.manual_seed(0))
    settings = {"quantization": quantization, "kernels": "reference"}
    with one_and_several(tiny(architecture), 2, **settings) as (alone, shared):
        before = tokens_of(shared.generate(LONG, max_tokens=9))
        with pytest.raises(ValueError, match=r"must be \[384, 64\]"):
            shared.update_weights({next(iter(new)): torch.zeros(192, 64)})
        for llm in (alone, shared):
            llm.update_weights(new)
        assert_same_answers(shared, alone)
        assert tokens_of(shared.generate(LONG, max_tokens=9)) != before


_USUAL = (("qwen3", 2), ("gpt2", 2), ("qwen2_moe", 4))


@pytest.mark.parametrize(
    ("architecture", "size"),
    [*_USUAL, *(extended(a, n) for a in ARCHITECTURES for n in (2, 4) if (a, n) not in _USUAL)],
)
def test_an_architecture(tiny, architecture, size):
    with one_and_several(tiny(architecture), size) as (alone, llm):
        assert_same_answers(llm, alone)


@pytest.mark.parametrize("kind", [k if k in ("window", "latent") else extended(k) for k in KINDS])
def test_a_kind_of_cache(tmp_path, kind):
    folder = save_model_of_kind(tmp_path, kind)
    with one_and_several(folder, 2) as (alone, shared):
        assert model_of(shared).obstacle == model_of(alone).obstacle
        assert_same_answers(shared, alone)


@pytest.mark.parametrize(
    "architecture",
    ["gemma3n_text", *map(extended, ("bert", "doge", "dots3_note", "longcat_flash"))],
)
def test_a_family_that_the_usual_cuts_would_break(tmp_path, architecture):
    with one_and_several(save_shrunken_model(tmp_path, architecture), 2) as (alone, shared):
        assert_same_answers(shared, alone)


@pytest.mark.parametrize("architecture", ["t5", extended("bart")])
def test_an_encoder_decoder(tmp_path, architecture):
    folder = save_seq2seq(tmp_path, architecture)
    with one_and_several(folder, 2) as (alone, shared):
        assert 2 * model_of(shared).block_bytes == model_of(alone).block_bytes
        assert_same_answers(shared, alone)


@pytest.mark.extended
def test_three_ranks_of_a_real_model_equal_transformers():
    name, schema = "HuggingFaceTB/SmolLM2-135M-Instruct", '{"type": "array", "maxItems": 3}'
    guide = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": schema}
    asked = [{}, {"beam_width": 3}, guide, {"beam_width": 3, **guide}]
    requests = [("The first three primes are", {"max_tokens": 8, **each}) for each in asked]
    with LLM(name, dtype="float32", kv_cache_tokens=512) as alone:
        expected, block_bytes = run_together(alone.engine, requests), model_of(alone).block_bytes
        prompt = alone.engine.tokenizer.encode(requests[0][0])
    with sharded_llm(name, 3) as shared:
        outputs = run_together(shared.engine, requests)
        assert 3 * model_of(shared).block_bytes == block_bytes
    assert list(map(tokens_of, outputs)) == list(map(tokens_of, expected))
    assert tokens_of(outputs[0]) == [t for t, _ in Oracle(name).generate(prompt, max_tokens=8)]
