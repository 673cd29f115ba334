"""GGUF files, beside the `gguf` library's dequantized weights in transformers' own model."""

import sys
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch

from beamwright.errors import ConfigError
from beamwright.kernels import cpu
from beamwright.launch.download import download
from beamwright.models.generation_config import GenerationSettings
from beamwright.models.weights.formats.ggml_blocks import BLOCK_READERS
from beamwright.text.tokenizer import Tokenizer
from tests.support.gguf_files import save_gguf
from tests.support.paged import (
    assert_equals_oracle,
    load_oracle,
    load_runner,
    paged_logits,
    random_sequences,
)
from tests.support.quantized import weight_bytes
from tests.support.tiny_models import save_tiny_model

WIDENED = {"Q5_0": 8.5, "Q5_1": 9, "Q5_K": 8.625, "Q6_K": 8.5625, "Q2_K": 5.125, "Q3_K": 4.5625}
"""Bits a weight in memory."""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def llama_file(tiny, tmp_path):
    return lambda **options: save_gguf(tmp_path / "a.gguf", load_oracle(tiny()), tiny(), **options)


def mixed(name):
    kinds = {"attn_v": "Q5_1", "ffn_down": "Q4_1", "embd": "Q8_0", "1.attn_output": "F16"}
    return next((kind for part, kind in kinds.items() if part in name), "Q4_0")


@pytest.mark.parametrize("name", BLOCK_READERS)
def test_a_block_type_is_read_as_its_library_reads_it(name):
    kind = gguf.GGMLQuantizationType[name]
    count, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(50, size), dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        expected = torch.from_numpy(gguf.dequantize(blocks, kind))
    found, is_finite = BLOCK_READERS[name](torch.from_numpy(blocks)), expected.isfinite().all(1)
    assert is_finite.sum() > 40 and torch.equal(found.dequantize()[is_finite], expected[is_finite])
    assert 8 * found.nbytes / (50 * count) <= WIDENED.get(name, 1.03 * 8 * size / count)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("mixtral", {"head_dim": 16}),
        ("qwen2", {"use_sliding_window": False, "layer_types": None}),
        ("qwen3", {}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("gemma2", {"query_pre_attn_scalar": 16}),
        ("gemma3_text", {"query_pre_attn_scalar": 16, "layer_types": None, "num_hidden_layers": 6}),
    ],
)
def test_a_file_gives_the_logits_of_its_weights(tmp_path, architecture, settings):
    oracle = load_oracle(folder := save_tiny_model(tmp_path, architecture, **settings))
    runner = load_runner(file := save_gguf(tmp_path / "model.gguf", oracle, folder, mixed))
    assert_equals_oracle(runner, oracle, lengths=[30])
    assert weight_bytes(runner) < 1.2 * Path(file).stat().st_size


def test_layers_of_mixed_types_run_in_one_native_call(llama_file, monkeypatch):
    file, sequences = llama_file(type_of=mixed), random_sequences(384, [20])
    runner = load_runner(file, kernels="auto")
    monkeypatch.setattr(runner.network, "_run_layers", None)
    [stacked], [exact] = paged_logits(runner, sequences), paged_logits(load_runner(file), sequences)
    assert (stacked - exact).std() < 0.1 * exact.std()
    monkeypatch.delattr(cpu, "LayerStack")
    assert torch.equal(stacked, paged_logits(load_runner(file, kernels="auto"), sequences)[0])


@pytest.mark.parametrize("scaling", ["llama3", "yarn"])
def test_rope_scaling_is_kept(tiny, tmp_path, scaling):
    rope = {"rope_type": scaling, "rope_theta": 1e4, "factor": 8.0}
    rope |= {"original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if scaling == "llama3" else {}
    oracle = load_oracle(save_tiny_model(tmp_path, rope_parameters=rope))
    plain, scaled = (each.model.rotary_emb.inv_freq for each in (load_oracle(tiny()), oracle))
    stated = {"type": "yarn", "factor": 8.0, "original_context_length": 64}
    options = {
        "llama3": {"extra": {"rope_freqs.weight": (plain / scaled).numpy()}},
        "yarn": {"metadata": {f"llama.rope.scaling.{key}": stated[key] for key in stated}},
    }
    file = save_gguf(tmp_path / "model.gguf", oracle, tiny(), **options[scaling])
    assert_equals_oracle(load_runner(file), oracle, lengths=[30])


def test_the_tokenizer_and_the_end_ids_come_from_the_file(tiny, llama_file):
    file, text = llama_file(), "<|im_start|>The capital of  Japan, 100 é 聪<|im_end|>"
    ours, theirs = Tokenizer.load(file), Tokenizer.load(tiny())
    assert ours.encode(text) == theirs.encode(text) and ours.vocabulary == theirs.vocabulary
    assert ours.pretrained.chat_template == theirs.pretrained.chat_template
    assert set(GenerationSettings.read(file).end_ids) == {0, 2}
    # A new file in its place is read anew.
    with_bos = {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.add_bos_token": True}
    assert Tokenizer.load(llama_file(metadata=with_bos)).encode("a") == [1, *ours.encode("a")]


def test_a_split_file_is_named_on_the_hub_by_its_first_part(tiny, tmp_path, monkeypatch):
    oracle, asked = load_oracle(tiny()), set()
    save_gguf(tmp_path / "a.gguf", oracle, tiny(), split_max_tensors=12)

    def fetch(repo, file, revision):
        asked.add((repo, file, revision))
        return tmp_path / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    download(
        name := "owner/repo:a-00001-of-00002.gguf", "v1", is_adapter=False, trust_remote_code=False
    )
    assert asked == {("owner/repo", f"a-0000{part}-of-00002.gguf", "v1") for part in (1, 2)}
    assert_equals_oracle(load_runner(name, revision="v1"), oracle, lengths=[5])


def test_a_plain_file_can_be_quantized(llama_file):
    file = llama_file(type_of=lambda _: "F16")
    assert weight_bytes(load_runner(file, quantization="int4")) < 0.4 * Path(file).stat().st_size


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        ({"type_of": lambda _: "MXFP4"}, {}, "is MXFP4, but the GGUF types served are F32"),
        ({"metadata": {"general.architecture": "rwkv7"}}, {}, "its architecture is rwkv7, but"),
        ({"metadata": {"general.type": "adapter"}}, {}, "its type is adapter"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, {}, "its pre-tokenizer is new"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, {}, "RoPE scaling is longrope"),
        ({"metadata": {"llama.block_count": 3}}, {}, "lacks model.layers.2"),
        ({"extra": {"blk.0.ssm_a": np.ones(4, np.float32)}}, {}, "has blk.0.ssm_a, for which"),
        ({}, {"quantization": "int4"}, "quantized already"),
        ({}, {"revision": "main"}, "a local file has none"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(llama_file, options, settings, cause):
    file = llama_file(**options)
    with pytest.raises(ConfigError, match=cause):
        load_runner(file, **settings)


def test_a_bad_file_or_a_missing_library_is_explained(llama_file, monkeypatch):
    whole = (path := Path(llama_file())).read_bytes()
    for contents, cause in [
        (b"", "not a GGUF file"),
        (b"version https://git-lfs", "not a GGUF file"),
        (whole[:300], "cut short"),
        (whole[:-100], "cut short"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ConfigError, match=cause):
            load_runner(path)
    with pytest.raises(ConfigError, match="there is no file"):
        load_runner(path.with_name("b.gguf"))
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ConfigError, match="pip install gguf"):
        load_runner(path)


def test_a_quantized_draft_is_taken_as_it_is(tiny, llama_file):
    runner = load_runner(tiny(), quantization="int8", draft_model=llama_file())
    assert weight_bytes(runner) < 0.5 * weight_bytes(load_runner(tiny()))


def test_a_name_that_is_nearly_right_says_what_is_wanted(llama_file):
    for name, hint in ((Path(llama_file()).parent, "Name one"), ("a/b:Q4_K_M", "repo:file.gguf")):
        with pytest.raises(ConfigError, match=hint):
            Tokenizer.load(str(name))
