import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tests.support.marks import extended
from tests.support.paged import (
    distance_from,
    load_oracle,
    load_runner,
    oracle_logits,
    paged_logits,
)

TEXT = (
    "The river rises in the hills north of the town, and for most of the year it is shallow "
    "enough to wade. In spring, when the snow melts, it floods the lower fields for a week or two."
)


def tokens_for(model):
    return AutoTokenizer.from_pretrained(model)(TEXT).input_ids


@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM2-135M-Instruct", extended("openai-community/gpt2")]
)
def test_bfloat16_is_as_close_to_float32_as_in_transformers(model, two_threads):
    tokens = tokens_for(model)
    exact = oracle_logits(load_oracle(model), tokens)
    theirs = oracle_logits(load_oracle(model, torch.bfloat16), tokens)
    runner = load_runner(model, dtype="bfloat16", kernels="auto")
    (ours,) = paged_logits(runner, [tokens])
    assert distance_from(exact, ours) < 1.1 * distance_from(exact, theirs)


@pytest.mark.extended
def test_the_language_model_of_smolvlm():
    model = "HuggingFaceTB/SmolVLM-256M-Instruct"
    oracle, tokens = load_oracle(model, loader=AutoModelForImageTextToText), tokens_for(model)
    runner = load_runner(model, kernels="auto")
    (logits,) = paged_logits(runner, [tokens], chunks=[20])
    torch.testing.assert_close(logits, oracle_logits(oracle, tokens), atol=1e-3, rtol=0)
