import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.olmo import modeling_olmo

from beamwright.errors import ConfigError
from beamwright.models.support import check_supported
from tests.support.paged import assert_equals_oracle, load_oracle, load_runner
from tests.support.tiny_models import save_tiny_model


def refusal_of(call, *arguments, **settings):
    with pytest.raises(ConfigError) as caught:
        call(*arguments, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("architecture", "settings", "cause"),
    [
        ("speech_to_text", {}, "neither text nor Whisper"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ("vit", {}, "not a causal language model"),
    ],
)
def test_the_config_alone_is_enough_to_refuse(tmp_path, architecture, settings, cause):
    AutoConfig.for_model(architecture, **settings).save_pretrained(tmp_path)
    message = refusal_of(check_supported, str(tmp_path), False)
    assert cause in message and f"({architecture})" in message


@pytest.mark.parametrize("text", ["", "{", "{}", '{"model_type": "never_heard_of"}'])
def test_a_config_that_cannot_be_read(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    assert "Cannot read the config" in refusal_of(check_supported, str(tmp_path), False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"vocab_size": "384"}, "expected int, got str"),
        ({"hidden_act": "SILU"}, "'SILU' is unknown"),
    ],
)
def test_a_mistyped_value_is_explained(tmp_path, change, cause):
    path = Path(save_tiny_model(tmp_path), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in refusal_of(load_runner, path.parent)


@pytest.mark.parametrize(
    ("architecture", "cause"), [("bert", "not plainly causal"), ("doge", "live in a mask")]
)
def test_what_cannot_be_paged_takes_the_fallback(tmp_path, caplog, architecture, cause):
    runner = load_runner(save_tiny_model(tmp_path, architecture, intermediate_size=32))
    assert runner.model.path == "fallback" and cause in runner.model.obstacle
    assert "slower fallback" in caplog.text and cause in caplog.text


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_probe_finds_tokens_that_mix_outside_attention(tmp_path, monkeypatch, dtype):
    model = save_tiny_model(tmp_path, "olmo", intermediate_size=96)
    assert load_runner(model, dtype=dtype).model.path == "paged"
    stock = modeling_olmo.OlmoMLP.forward
    monkeypatch.setattr(modeling_olmo.OlmoMLP, "forward", lambda *both: stock(*both).cumsum(1))
    runner = load_runner(model, dtype=dtype)
    assert runner.model.path == "fallback" and "differ from transformers" in runner.model.obstacle
    if dtype == "float32":
        assert_equals_oracle(runner, load_oracle(model), lengths=[9, 4])


def test_a_missing_expert_is_named(tmp_path):
    file = Path(save_tiny_model(tmp_path, "mixtral"), "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    del weights["model.layers.1.block_sparse_moe.experts.0.w3.weight"]
    save_file(weights, file)
    assert "model.layers.1.mlp.experts.gate_up_proj" in refusal_of(load_runner, tmp_path)


def test_a_checkpoint_that_is_incomplete_or_damaged(tmp_path):
    model = save_tiny_model(tmp_path)
    file = Path(model, "model.safetensors")
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    del weights["lm_head.weight"]
    save_file(weights, file)
    assert "lacks lm_head.weight" in refusal_of(load_runner, model)
    file.write_bytes(file.read_bytes()[:5000])
    assert "Cannot load model" in refusal_of(load_runner, model)
    file.unlink()
    assert "model.safetensors" in refusal_of(load_runner, model)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"device": "abacus"}, "device is 'abacus'"),
        ({"kv_cache_tokens": 2**40}, "kv_cache_tokens is 1099511627776"),
        ({"kv_cache_tokens": 1024, "max_seq_len": 513}, "up to 512 tokens"),
        ({"kv_cache_tokens": 64, "max_seq_len": 512}, "holds 64 tokens"),
        ({"kv_cache_tokens": 47, "max_seq_len": 40}, "holds 32 tokens"),
    ],
)
def test_settings_that_cannot_be_met(tiny, settings, cause):
    assert cause in refusal_of(load_runner, tiny(), **settings)
