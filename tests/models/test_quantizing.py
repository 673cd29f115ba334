"""`quantization` and `kv_cache_dtype`, on plain checkpoints."""

import gc

import pytest
import torch
from gguf import GGMLQuantizationType, quants

from beamwright import LLM
from beamwright.errors import ConfigError
from beamwright.kernels import cpu
from beamwright.kernels.quantized import quantize
from beamwright.models.weights import quantizing
from tests.support.paged import (
    assert_equals_oracle,
    distance_from,
    load_oracle,
    load_runner,
    paged_logits,
    random_sequences,
)
from tests.support.quantized import served_weights, weight_bytes
from tests.support.tiny_models import save_tiny_model


def all_logits(runner, **options):
    return torch.cat(paged_logits(runner, random_sequences(runner.vocab_size, (40, 5)), **options))


@pytest.mark.parametrize(("kind", "theirs"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_rounding_loses_less_than_llama_cpps_at_the_same_size(kind, theirs):
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) ** 3 / 50
    weight[0] = 0
    ours, theirs = quantize(weight, kind), GGMLQuantizationType[theirs]
    blocks = quants.quantize(weight.numpy(), theirs)
    assert ours.nbytes == blocks.nbytes
    their_error = torch.from_numpy(quants.dequantize(blocks, theirs)) - weight
    assert (ours.dequantize() - weight).norm() < their_error.norm()


@pytest.mark.parametrize("architecture", ["qwen2", "gemma2", "gpt2", "mixtral", "llama4_text"])
def test_the_model_is_transformers_own_with_rounded_weights(tiny, architecture):
    model, oracle = tiny(architecture), load_oracle(tiny(architecture))
    runner, plain = load_runner(model, quantization="int4"), oracle.state_dict()
    served = served_weights(runner)
    errors = [(served[name] - plain[name]).norm() / plain[name].norm() for name in served]
    assert 0.05 < max(errors) < 0.1
    assert weight_bytes(runner) < (0.35 if architecture == "gpt2" else 0.22) * sum(
        weight.nbytes for weight in oracle.parameters()
    )
    oracle.load_state_dict(served, strict=False)
    assert_equals_oracle(runner, oracle, lengths=[20])


def test_no_second_plain_matrix_is_held_while_one_is_quantized(tiny, monkeypatch):
    model, counts, stock = tiny(), [], quantizing.quantize

    def matrices():
        tensors = (
            each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)
        )
        return {
            t.data_ptr() for t in tensors if t.ndim == 2 and t.dtype == torch.float32 and t.is_cpu
        }

    def counting(weight, kind):
        if weight.shape == (64, 96):
            counts.append(len(matrices() - before))
        return stock(weight, kind)

    before = matrices()
    monkeypatch.setattr(quantizing, "quantize", counting)
    load_runner(model, quantization="int8")
    assert len(counts) == 2 and max(counts) <= 2


@pytest.mark.parametrize("architecture", ["qwen2", "mixtral"])
def test_the_cpu_kernels_give_the_same_bits_in_any_chunks(tiny, monkeypatch, architecture):
    settings = {"quantization": "int4", "kv_cache_dtype": "int8"}
    runner = load_runner(tiny(architecture), kernels="auto", **settings)
    logits, exact = (
        all_logits(runner, chunks=[40]),
        all_logits(load_runner(tiny(architecture), **settings)),
    )
    assert ((logits - exact).std(1) / exact.std(1)).median() < 0.1
    if runner.model.path == "fused":
        assert torch.equal(all_logits(runner), logits)
        monkeypatch.delattr(cpu, "LayerStack")
        assert torch.equal(
            all_logits(load_runner(tiny(architecture), kernels="auto", **settings)), logits
        )


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_new_weights_are_quantized_as_they_would_be_loaded(tiny, architecture, kernels):
    runner, wanted = (
        load_runner(tiny(architecture, seed=seed), quantization="int4", kernels=kernels)
        for seed in (0, 1)
    )
    new = list(load_oracle(tiny(architecture, seed=1)).named_parameters())
    for start in range(3):
        runner.model.weights.update(dict(new[start::3]))
    assert torch.equal(all_logits(runner), all_logits(wanted))
    assert runner.model.fingerprint() == wanted.model.fingerprint()


@pytest.mark.parametrize(("architecture", "dtype"), [("llama", "bfloat16"), ("mixtral", "float16")])
def test_float32_keeps_a_16_bit_checkpoint_in_16_bits(tiny, tmp_path, architecture, dtype):
    load_oracle(tiny(architecture), getattr(torch, dtype)).save_pretrained(tmp_path)
    runner = load_runner(tmp_path, kernels="auto")
    weights = runner.model.weights
    held = [part.projection.linear._panels for part in weights.parts.values()]
    held += [experts.packed for experts in weights.experts.values()]
    assert {each.dtype for each in held} == {getattr(torch, dtype)}
    assert_equals_oracle(runner, load_oracle(tmp_path), lengths=[20])
    # Weights that need all 32 bits get them.
    oracle = load_oracle(tiny(architecture, seed=1))
    weights.update(dict(oracle.named_parameters()))
    assert_equals_oracle(runner, oracle, lengths=[20])


def test_an_int8_cache_is_about_half_and_close(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3", head_dim=128)
    plain, small = (
        load_runner(model, dtype="bfloat16", kv_cache_dtype=t) for t in ("auto", "int8")
    )
    assert small.cache.nbytes / plain.cache.nbytes == 130 / 256
    exact = all_logits(load_runner(model))
    assert distance_from(exact, all_logits(small)) < 2 * distance_from(exact, all_logits(plain))


def test_beams_and_drafts_work_on_top(tiny):
    settings = {"quantization": "int8", "kv_cache_dtype": "int8", "dtype": "float32"}
    prompt, fields = (
        random_sequences(384, [21]),
        {"max_tokens": 20, "end_id": -1, "progress": False},
    )
    with LLM(
        tiny(), kv_cache_tokens=512, num_draft_tokens=3, draft_model=tiny(), **settings
    ) as llm:
        [plain] = llm.generate(prompt, num_draft_tokens=0, **fields)
        [drafted] = llm.generate(prompt, **fields)
        assert drafted.token_ids == plain.token_ids
        # Beams copy blocks, scales and all: a beam's score is that of its tokens computed anew.
        [beams] = llm.generate(prompt, beam_width=3, return_log_probs=True, **fields)
        tokens = prompt[0] + list(beams.token_ids)
        [again] = llm.generate([tokens], max_tokens=1, return_context_logits=True, progress=False)
        scores = torch.as_tensor(again.prompt.logits).log_softmax(-1)[20:-1]
        total = scores.gather(1, torch.tensor(tokens[21:])[:, None]).sum()
        assert beams.sequences[0].cum_log_prob == pytest.approx(float(total), abs=1e-3)


@pytest.mark.parametrize(
    ("architecture", "sizes", "settings", "cause"),
    [
        ("gpt2", {"hidden_size": 20}, {"quantization": "int8"}, "no layer's inputs are a multiple"),
        ("xglm", {"ffn_dim": 64}, {"kv_cache_dtype": "int8"}, "kv_cache_dtype is int8, but"),
        ("llama", {}, {"quantization": "int3"}, "must be one of none, int8, int4"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, architecture, sizes, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        load_runner(save_tiny_model(tmp_path, architecture, **sizes), **settings)
