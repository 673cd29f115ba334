import pytest
import torch
from transformers import AutoModelForImageTextToText

from beamwright.models.networks import fused
from beamwright.worker.checks.probe import TESTED_ARCHITECTURES
from tests.support.marks import extended
from tests.support.paged import (
    assert_equals_oracle,
    distance_from,
    load_oracle,
    load_runner,
    oracle_logits,
    paged_logits,
    random_sequences,
)
from tests.support.tiny_models import ARCHITECTURES, VISION_ARCHITECTURES, save_tiny_model

FUSED = ("llama", "mistral", "qwen2", "qwen3", "phi3")
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 40,
    "short_factor": [1.5] * 8,
    "long_factor": [6.0] * 8,
}


def test_every_architecture_that_skips_the_probe_is_tested_here():
    assert sorted(ARCHITECTURES) == sorted(TESTED_ARCHITECTURES)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_paged_logits_equal_transformers(tiny, architecture, kernels, two_threads):
    runner = load_runner(tiny(architecture), kernels=kernels)
    assert isinstance(runner.network, fused.FusedNetwork) == (architecture in FUSED)
    assert_equals_oracle(runner, load_oracle(tiny(architecture)))


@pytest.mark.parametrize("architecture", FUSED)
def test_the_llama_family_also_runs_on_stock_modules(tiny, architecture, monkeypatch):
    monkeypatch.setattr(fused, "can_fuse", lambda *_: False)
    runner = load_runner(tiny(architecture))
    assert runner.model.path == "paged"
    assert_equals_oracle(runner, load_oracle(tiny(architecture)), seed=1)


@pytest.mark.parametrize(
    ("architecture", "overrides", "is_fused"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, True),
        ("llama", {"sliding_window": 8}, True),  # a stray setting that Llama does not read
        ("llama", {"hidden_act": "gelu"}, False),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, True),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, True),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, True),
        ("gpt_neox", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, False),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 40}, True),
        ("gpt_neox", {"rope_parameters": {**LONG_ROPE, "partial_rotary_factor": 1.0}}, False),
        ("phi3", {"partial_rotary_factor": 0.5}, False),
        ("olmo", {"intermediate_size": 96}, False),  # unknown here, so it passes the probe first
    ],
)
def test_settings_within_a_family(tmp_path, architecture, overrides, is_fused):
    model = save_tiny_model(tmp_path, architecture, **overrides)
    runner = load_runner(model)
    assert isinstance(runner.network, fused.FusedNetwork) == is_fused
    assert_equals_oracle(runner, load_oracle(model))


@pytest.mark.parametrize("architecture", VISION_ARCHITECTURES)
def test_a_vision_language_checkpoint_gives_its_language_model(tiny, architecture):
    runner = load_runner(tiny(architecture))
    assert isinstance(runner.network, fused.FusedNetwork)
    assert_equals_oracle(
        runner, load_oracle(tiny(architecture), loader=AutoModelForImageTextToText)
    )


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("dtype", ["bfloat16", extended("float16")])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gpt2"])
def test_half_precision_is_as_close_to_float32_as_transformers(tiny, architecture, dtype, kernels):
    model = tiny(architecture)
    runner = load_runner(model, dtype=dtype, kernels=kernels)
    sequences = random_sequences(runner.vocab_size, (100, 100, 100))
    exact, theirs = (
        torch.cat([oracle_logits(oracle, tokens) for tokens in sequences])
        for oracle in (load_oracle(model), load_oracle(model, getattr(torch, dtype)))
    )
    ours = torch.cat(paged_logits(runner, sequences))
    assert distance_from(exact, ours) < 1.1 * distance_from(exact, theirs)
