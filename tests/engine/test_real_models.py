"""gpt2 and SmolLM2 in float32 against transformers."""

from itertools import product

import pytest

from beamwright import LLM
from tests.support.engines import assert_matches_oracle, run_together, tokens_of
from tests.support.oracle import Oracle

# tests/end_to_end/test_cases.py compares gpt2 with transformers in `make test`.
pytestmark = pytest.mark.extended

PROMPT = "The capital of France is"


@pytest.fixture(
    scope="module",
    params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"],
)
def llm(request):
    with LLM(request.param, dtype="float32", kv_cache_tokens=8192) as llm:
        yield llm


def test_greedy_controls_equal_transformers_alone_and_in_a_mixed_batch(llm):
    oracle, encode = Oracle(llm.engine.config.model), llm.engine.tokenizer.encode
    prompt, (period,) = encode(PROMPT), encode(".")
    ((plain, _),) = oracle.generate(prompt, max_tokens=12)
    controls = [
        {"repetition_penalty": 1.5, "bad_words_list": [plain[:1]]},
        {"presence_penalty": 0.7, "frequency_penalty": 1.5, "prompt_ignore_length": 2},
        {"bad_words_list": [plain[1:3]], "no_repeat_ngram_size": 2},
        {"end_id": plain[1], "min_tokens": 5, "logit_bias_ids": [period], "logit_bias_values": [4]},
    ]
    requests = [(prompt, {"max_tokens": 12, **fields}) for fields in controls]
    others = [(prompt, {"max_tokens": 6, "top_p": 1}), ("Hi", {"max_tokens": 6, "beam_width": 3})]
    together = run_together(llm.engine, requests + others)
    for (_, fields), in_batch in zip(requests, together, strict=False):
        expected = oracle.generate(prompt, **fields)
        assert expected[0][0] != plain, fields
        assert_matches_oracle(in_batch, expected, fields)
        assert_matches_oracle(llm.generate(prompt, **fields), expected, fields)


def test_beams_equal_transformers_over_the_grid(llm):
    oracle, encode = Oracle(llm.engine.config.model, remembers=True), llm.engine.tokenizer.encode
    prompt, (period,), (comma,) = encode(PROMPT), encode("."), encode(",")
    grid = [
        {"beam_width": width, "length_penalty": penalty, "early_stopping": mode}
        | {"max_tokens": 8, "end_id": period, "stop_token_ids": [comma]}
        for width, penalty, mode in product((2, 4, 16), (-1, 0, 0.1, 1, 2, 5), (0, 1, 2))
    ]
    outputs = run_together(llm.engine, [(prompt, {**f, "return_log_probs": True}) for f in grid])
    for fields, output in zip(grid, outputs, strict=True):
        assert_matches_oracle(output, oracle.generate(prompt, **fields), fields)
    reasons = {beam.finish_reason for output in outputs for beam in output.sequences}
    assert reasons == {"end_id", "length"}
    for one, other in ((0, 1), (0, 2)):
        pairs = zip(outputs[one::3], outputs[other::3], strict=True)
        assert any(tokens_of(first) != tokens_of(second) for first, second in pairs), (one, other)


def test_a_draft_model_changes_nothing_but_the_number_of_steps(llm):
    model = llm.engine.config.model
    if "gpt2" in model:
        served, draft = model, "distilbert/distilgpt2"
    else:
        served, draft = "HuggingFaceTB/SmolLM2-360M-Instruct", model
    settings = [{"repetition_penalty": 1.1}, {"temperature": 0.7, "seed": 3}]
    requests = [
        ("one, two, three,", {"max_tokens": 12, "num_draft_tokens": drafts, **fields})
        for fields in settings
        for drafts in (0, 3)
    ]
    with LLM(served, dtype="float32", kv_cache_tokens=512, draft_model=draft) as drafting:
        outputs = run_together(drafting.engine, requests)
    for plain, drafted in zip(outputs[::2], outputs[1::2], strict=True):
        assert (drafted.token_ids, drafted.text) == (plain.token_ids, plain.text)
        assert drafted.metrics.total_accepted_draft_tokens > plain.metrics.total_draft_tokens == 0
