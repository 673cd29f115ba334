import random

import pytest

from tests.support.engines import (
    Submission,
    assert_matches_oracle,
    assert_nothing_held,
    idle_stats,
    preempt_at_random,
    run_together,
    tokens_of,
)
from tests.support.marks import extended
from tests.support.oracle import Oracle
from tests.support.tiny_models import save_tiny_model

PROMPT = [5, 9, 41, 7, 120, 33]
SCORED = {"return_log_probs": True, "end_id": -1}


def random_request(rng, oracle):
    prompt = rng.choices(range(1, 200), k=rng.randint(1, 40))
    likely = [t for beam, _ in oracle.generate(prompt, max_tokens=6, beam_width=3) for t in beam]
    end_id, other_end, banned = rng.sample(sorted({*likely, 200, 201}), 3)
    options = {
        "stop_token_ids": [other_end],
        "repetition_penalty": rng.choice([0.8, 1.4]),
        "presence_penalty": 0.5,
        "frequency_penalty": rng.choice([-0.3, 0.8]),
        "prompt_ignore_length": rng.randint(0, 50),
        "no_repeat_ngram_size": rng.randint(1, 3),
        "min_tokens": rng.randint(1, 5),
        "bad_words_list": [[banned], likely[1:3]],
    }
    fields = {name: value for name, value in options.items() if rng.random() < 0.4}
    if rng.random() < 0.5:
        fields |= {"logit_bias_ids": [end_id], "logit_bias_values": [rng.choice([1.0, 3.0])]}
    if rng.random() < 0.8:
        fields |= {
            "beam_width": rng.choice([2, 3, 4]),
            "length_penalty": rng.choice([-1, 0, 0.1, 1, 2, 5]),
            "early_stopping": rng.randrange(3),
        }
    return prompt, {"max_tokens": rng.randint(6, 24), "end_id": end_id, **fields}


@pytest.fixture(
    scope="module",
    params=[(0, "llama"), extended((1, "mistral")), extended((2, "gemma2"))],
    ids=str,
)
def searches(request, tmp_path_factory):
    """A model's folder, requests, and what transformers gives for each."""
    seed, architecture = request.param
    folder = save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, seed=seed)
    oracle, rng = Oracle(folder), random.Random(seed)
    requests = [random_request(rng, oracle) for _ in range(24)]
    return folder, requests, [oracle.generate(prompt, **fields) for prompt, fields in requests]


def test_random_searches_equal_transformers_under_preemption(
    searches, start_tiny, results_arrive, searches_are
):
    folder, requests, expected = searches
    llm = start_tiny(folder, kv_cache_tokens=16 * 16, max_batch_size=16, max_num_tokens=24)
    llm.engine.control(lambda batch: preempt_at_random(batch, random.Random(0))).result()
    outputs = run_together(llm.engine, [(p, {**f, "return_log_probs": True}) for p, f in requests])
    for (_, fields), output, own in zip(requests, outputs, expected, strict=True):
        assert_matches_oracle(output, own, fields)
    assert idle_stats(llm.engine).preemptions > 0
    assert_nothing_held(llm.engine)


def test_widths_and_samples_share_steps_and_equal_their_runs_alone(tiny):
    kinds = [{"beam_width": width} for width in (1, 2, 4, 8)] + [{"top_p": 1, "seed": 1}]
    requests = [(PROMPT, {"max_tokens": 10, "end_id": -1, **kind}) for kind in kinds]
    steps_before = idle_stats(tiny.engine).steps
    together = run_together(tiny.engine, requests)
    assert idle_stats(tiny.engine).steps - steps_before == 10
    assert [tokens_of(each) for each in together] == [
        tokens_of(tiny.generate(prompt, **fields)) for prompt, fields in requests
    ]


def plain_search(oracle, widths, rate):
    beams = [([], 0.0)]
    for width in widths:
        ranked = []
        for rank, (tokens, total) in enumerate(beams):
            log_probs = oracle.logits(PROMPT + tokens)[-1].log_softmax(0).tolist()
            for token, log_prob in enumerate(log_probs):
                ranked.append((total + log_prob + rate * rank, [*tokens, token], total + log_prob))
        beams = [(tokens, total) for _, tokens, total in sorted(ranked, reverse=True)[:width]]
    return sorted(beams, key=lambda beam: -beam[1])


@pytest.mark.parametrize(
    ("fields", "widths"),
    [
        ({"beam_width": 4, "beam_search_diversity_rate": 2.0}, [4] * 5),
        ({"beam_width_array": [6, 2, 1, 1, 3]}, [6, 2, 1, 1, 3]),
    ],
)
def test_diversity_and_varying_widths_equal_a_plain_search(
    tiny, tiny_oracle, fields, widths, results_arrive
):
    expected = plain_search(tiny_oracle, widths, fields.get("beam_search_diversity_rate", 0))
    assert expected != plain_search(tiny_oracle, widths[-1:] * 5, 0)
    assert_matches_oracle(tiny.generate(PROMPT, max_tokens=5, **fields, **SCORED), expected)


def test_token_log_probs_are_the_models_own_and_the_sum_is_the_searchs(
    tiny, tiny_oracle, results_arrive
):
    output = tiny.generate(
        PROMPT,
        max_tokens=6,
        beam_width=3,
        presence_penalty=-3,
        length_penalty=2,
        num_top_log_probs=2,
        return_generation_logits=True,
        **SCORED,
    )
    for beam in output.sequences:
        logits = tiny_oracle.logits(PROMPT + beam.token_ids)[len(PROMPT) - 1 : -1]
        own = logits.log_softmax(1)[range(6), beam.token_ids]
        assert beam.log_probs == pytest.approx(own.tolist(), abs=1e-4)
        assert beam.top_log_prob_ids == logits.topk(2).indices.tolist()
        assert beam.generation_logits[-1] == pytest.approx(logits[-1].numpy(), abs=1e-4)
        assert beam.cum_log_prob > sum(beam.log_probs) + 1
        assert beam.beam_score == pytest.approx(beam.cum_log_prob / 36)


def test_a_stream_replaces_itself_and_what_is_settled_never_changes(tiny):
    fields = {"max_tokens": 20, "beam_width": 4, "num_return_sequences": 2, "length_penalty": 1}
    fields["end_id"] = tiny.generate(PROMPT, **fields).token_ids[8]
    stream = Submission(tiny.engine, PROMPT, stream=True, **fields)
    final = stream.result()
    assert tokens_of(final) == tokens_of(tiny.generate(PROMPT, **fields))
    assert stream.pieces[-2].settled.tokens > 0
    for piece in stream.pieces[:-1]:
        tokens, _, characters = piece.settled
        assert [beam.finish_reason for beam in piece.sequences] == [None, None]
        for beam in final.sequences:
            assert beam.token_ids[:tokens] == piece.token_ids[:tokens]
            assert beam.text[:characters] == piece.text[:characters]


def test_each_beam_ends_at_its_own_stop_sequence(tiny):
    stop = tiny.generate(PROMPT, max_tokens=4, beam_width=4, end_id=-1).token_ids[1:3]
    output = tiny.generate(PROMPT, max_tokens=8, beam_width=4, end_id=-1, stop_words_list=[stop])
    assert {beam.finish_reason for beam in output.sequences} == {"stop_words", "length"}
    for beam in output.sequences:
        assert (beam.token_ids[-2:] == stop) == (beam.finish_reason == "stop_words")


@pytest.mark.parametrize("widest", [1, 2])
def test_a_narrow_server_serves_ordinary_requests_the_same(start_tiny, tiny, widest):
    narrow = start_tiny(max_beam_width=widest)
    for fields in ({}, {"top_p": 1, "seed": 4, "num_return_sequences": 3}):
        outputs = [llm.generate(PROMPT, max_tokens=6, **fields) for llm in (narrow, tiny)]
        assert tokens_of(outputs[0]) == tokens_of(outputs[1])
    with pytest.raises(ValueError, match=f"beam_width is 3, .* max_beam_width, {widest}"):
        narrow.generate(PROMPT, max_tokens=6, beam_width=3)
