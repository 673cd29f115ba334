"""What each rank reads and holds. A rank's share can be loaded with no other rank."""

import re
from collections import Counter

import huggingface_hub
import pytest
import torch

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.kernels.collectives import ALONE, Ranks
from beamwright.models.loading import check_divisible, load_model
from beamwright.models.support import read_supported_config
from beamwright.models.weights.formats import gguf, stored
from beamwright.models.weights.quantized_tensor import QuantizedTensor
from tests.models.test_formats import CASES, convert
from tests.support.gguf_files import save_gguf
from tests.support.paged import load_oracle
from tests.support.quantized import LAYOUTS, random_quantized, weight_bytes
from tests.support.ranks import assert_same_answers, model_of, one_and_several
from tests.support.shrunken import save_shrunken_model
from tests.support.tiny_models import save_tiny_model


def load(model, ranks=ALONE, **settings):
    config = EngineConfig(model=str(model), **settings)
    model_config = read_supported_config(config.model, False)
    return load_model(config, model_config, torch.device("cpu"), torch.float32, ranks=ranks)


def size_of(module):
    weights = {id(each): getattr(each, "weight", each) for each in module.parameters()}
    return sum(each.nbytes for each in weights.values())


def assert_shares_make_the_whole(model, size=2, most=1.1, **settings):
    whole = load(model, **settings).module
    for rank in range(size):
        loaded = load(model, Ranks(rank, size), **settings)
        for name, weight in loaded.module.state_dict().items():
            expected = loaded.sharding.share(name, whole.state_dict()[name] + 0)
            torch.testing.assert_close(weight + 0, expected, rtol=1e-6, atol=0, msg=name)
        assert size_of(loaded.module) < most * size_of(whole) / size


@pytest.fixture
def whole_reads(monkeypatch):
    """The bytes of each tensor that was read from end to end."""
    counted, read, read_gguf = Counter(), stored.InFile.__getitem__, gguf.read_tensor

    def counting(source, index):
        counted[source.name] += (tensor := read(source, index)).nbytes
        return tensor

    monkeypatch.setattr(stored.InFile, "__getitem__", counting)
    monkeypatch.setattr(
        gguf, "read_tensor", lambda at: counted.update({at.offset: at.size}) or read_gguf(at)
    )
    return counted


@pytest.mark.parametrize(
    "architecture", ["llama", "qwen3", "gpt2", "gpt_neox", "mixtral", "llama4_text"]
)
def test_a_rank_reads_and_holds_its_share(tiny, whole_reads, architecture):
    # GPT-2's table of positions is a fifth of this one.
    assert_shares_make_the_whole(tiny(architecture), most=1.25 if architecture == "gpt2" else 1.1)
    whole_reads.clear()
    load(tiny(architecture), Ranks(1, 2))
    assert all(
        size <= 1024 or re.search(r"wpe|experts\.[23]\.", name)
        for name, size in whole_reads.items()
    )
    assert whole_reads


def test_only_the_padding_tokens_own_row_is_cleared(tmp_path):
    assert_shares_make_the_whole(save_shrunken_model(tmp_path, "youtu"), most=2)


@pytest.mark.parametrize("case", CASES)
def test_a_quantized_checkpoint_stays_quantized(tiny, tmp_path, case):
    architecture, (settings, quantize) = CASES[case]
    folder, _ = convert(tiny(architecture), tmp_path, settings, quantize)
    assert_shares_make_the_whole(folder, most=1.5 if architecture == "gpt2" else 1.15)


def test_packed_words_are_cut_before_they_are_unpacked(tmp_path, monkeypatch):
    source = save_tiny_model(tmp_path / "source", intermediate_size=128)
    monkeypatch.setattr(QuantizedTensor, "part", lambda *_: pytest.fail("It was read whole."))
    for case in ("AWQ", "GPTQ v2", "W4A16 with zeros", "W8A16", "FP8"):
        assert_shares_make_the_whole(convert(source, tmp_path / case, *CASES[case][1])[0])


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_weights_are_quantized_as_on_one_rank(tiny, kind):
    assert_shares_make_the_whole(tiny("qwen2_moe"), quantization=kind, most=1.15)
    assert_shares_make_the_whole(tiny(), quantization=kind)


@pytest.mark.parametrize(
    ("architecture", "settings"), [("llama", {}), ("mixtral", {"head_dim": 16})]
)
def test_a_gguf_file(tmp_path, monkeypatch, whole_reads, architecture, settings):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    folder = save_tiny_model(tmp_path, architecture, intermediate_size=128, **settings)
    file = save_gguf(tmp_path / "model.gguf", load_oracle(folder), folder, lambda _: "Q4_1")
    assert_shares_make_the_whole(file)
    whole_reads.clear()
    load(file, Ranks(1, 2))
    assert 0 < max(whole_reads.values()) <= 1024


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_run_of_inputs_keeps_its_values(layout):
    torch.manual_seed(0)
    tensor = QuantizedTensor(random_quantized(layout, 3, 768), torch.float32)
    for start, stop in ((0, 384), (384, 768), (256, 512), (48, 96), (8, 24)):
        part = tensor.part(1, start, stop)
        torch.testing.assert_close(part + 0, tensor.plain()[:, start:stop], rtol=1e-6, atol=1e-8)
        assert isinstance(part, QuantizedTensor) == (start % 16 == 0)


@pytest.mark.parametrize("case", ["W4A16 with zeros", "GPTQ in activation order"])
def test_served_ranks_hold_their_share_of_weights_and_cache(tiny, tmp_path, case):
    folder, _ = convert(tiny(CASES[case][0]), tmp_path, *CASES[case][1])
    with one_and_several(folder, 2, kernels="reference") as (alone, shared):
        assert_same_answers(shared, alone)
        one, half = (each.engine.control(lambda b: b.runner).result() for each in (alone, shared))
        assert weight_bytes(half) < 0.56 * weight_bytes(one)
        assert 2 * half.cache.nbytes == one.cache.nbytes
        assert model_of(shared).path == "paged"


@pytest.mark.parametrize(
    ("settings", "size", "message"),
    [
        ({}, 3, "3, which does not divide its 4 heads. It must be 1, 2 or 4."),
        ({}, 8, "8, which does not divide its 4 heads. It must be 1, 2 or 4."),
        ({"intermediate_size": 90}, 4, "its 90 outputs of gate_proj. It must be 1 or 2."),
        (
            {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 3},
            2,
            "its 3 key heads. It must be 1, 3, 6 or 12.",
        ),
        ({"architecture": "mixtral", "num_local_experts": 3}, 2, "its 3 experts. It must be 1."),
    ],
)
def test_a_size_that_cannot_divide_is_refused_with_those_that_can(
    tmp_path, settings, size, message
):
    folder = save_tiny_model(tmp_path, **settings)
    with pytest.raises(ConfigError) as refusal:
        check_divisible(EngineConfig(model=folder, tensor_parallel_size=size))
    assert str(refusal.value).endswith(message)
