"""Checkpoints with a `quantization_config`, beside their dequantized weights in transformers.

compressed-tensors and transformers write and read their own formats here. GPTQ's and AWQ's tools
are too heavy for that, and `make bench-formats` checks the readers against them.
"""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from beamwright.errors import ConfigError
from tests.support.adapters import adapted_oracle, wire_tensors
from tests.support.paged import (
    assert_close,
    assert_equals_oracle,
    conditioning,
    load_oracle,
    load_runner,
    oracle_logits,
    paged_logits,
    random_sequences,
)
from tests.support.quantized import weight_bytes
from tests.support.tiny_models import save_tiny_model

LINEAR = re.compile(r"(_proj|_proj_with_mqa|\.w[123]|c_attn|c_fc)\.weight$")
GROUP = 32


def convert(source, folder, settings, quantize, chosen=LINEAR):
    """`quantize` gives a weight's tensors by suffix, and what they stand for. Returns an oracle."""
    torch.manual_seed(0)
    packed, plain = {}, load_file(Path(source, "model.safetensors"))
    for name, weight in plain.items():
        parts = {name: weight}
        if chosen.search(name):
            own, plain[name] = quantize(weight)
            parts = {name.removesuffix(".weight") + key: each for key, each in own.items()}
        packed |= parts
    for name, tensors in (("quantized", packed), ("plain", plain)):
        shutil.copytree(source, folder / name)
        contiguous = {key: each.contiguous() for key, each in tensors.items()}
        save_file(contiguous, folder / name / "model.safetensors", {"format": "pt"})
    state_quantization(folder / "quantized", settings)
    return folder / "quantized", load_oracle(folder / "plain")


def state_quantization(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def compressed(form, **arguments):
    weights = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    library = BaseCompressor.get_value_from_registry(form)

    def quantize(weight):
        sizes = {"group": (1, GROUP), "channel": (1, weight.shape[1]), "block": (GROUP, GROUP)}
        height, width = sizes.get(weights.strategy, weight.shape)
        blocks = weight.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        packed = library.compress(state, scheme)
        parts = {f".{key}": each for key, each in packed.items()}
        return parts, library.decompress(packed, scheme)["weight"]

    groups = {"all": scheme.model_dump(mode="json")}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}, quantize


def block_fp8():
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [8, 16]}
    owner = SimpleNamespace(quantization_config=SimpleNamespace(**settings, scale_fmt="float"))

    def quantize(weight):
        parts = Fp8Quantize(owner)._quantize_one(".weight", weight)
        return parts, Fp8Dequantize(owner)._dequantize_one(*parts.values(), torch.float32)

    return settings, quantize


def words(codes, bits, order=None):
    """Along the last axis, the first in the lowest bits."""
    fields = codes.unflatten(-1, (-1, 32 // bits))
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def integer_format(method, bits=4, is_transposed=False, **settings):
    def quantize(weight):
        inputs, outputs = weight.shape if is_transposed else weight.T.shape
        codes = torch.randint(2**bits, (inputs, outputs))
        zeros = torch.randint(2**bits, (inputs // GROUP, outputs))
        scales = (torch.rand(zeros.shape) / 2**bits).half()
        groups = torch.arange(inputs) // GROUP
        if settings.get("desc_act"):
            # Layers with one input have one order, as in a real checkpoint. Keys get another.
            seed = torch.Generator().manual_seed(outputs)
            groups = groups[torch.randperm(inputs, generator=seed)]
        if method == "awq":
            evens_first = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {
                ".qweight": words(codes, 4, evens_first),
                ".qzeros": words(zeros, 4, evens_first),
            }
        else:
            stored = (zeros - int("checkpoint_format" not in settings)) % 2**bits
            parts = {".qweight": words(codes.T, bits).T, ".qzeros": words(stored, bits)}
            parts[".g_idx"] = groups.int()
        plain = (codes - zeros[groups]) * scales[groups].float()
        return parts | {".scales": scales}, plain if is_transposed else plain.T

    return {"quant_method": method, "bits": bits, "group_size": GROUP, **settings}, quantize


GROUPED = {"strategy": "group", "group_size": GROUP}
CASES = {
    "W4A16": ("llama", compressed("pack-quantized", num_bits=4, **GROUPED)),
    "W4A16 with zeros": (
        "mixtral",
        compressed("pack-quantized", num_bits=4, symmetric=False, **GROUPED),
    ),
    "W8A16": ("llama", compressed("pack-quantized", num_bits=8, strategy="channel")),
    "W8A8": ("qwen2", compressed("int-quantized", num_bits=8, strategy="channel")),
    "FP8 by tensor": ("llama", compressed("float-quantized", type="float", strategy="tensor")),
    "FP8 by block": (
        "llama",
        compressed(
            "float-quantized", type="float", strategy="block", block_structure=[GROUP, GROUP]
        ),
    ),
    "FP8": ("qwen3_moe", block_fp8()),
    "AWQ": ("qwen2_moe", integer_format("awq", version="GEMM")),
    "GPTQ": ("gpt2", integer_format("gptq", is_transposed=True)),
    "GPTQ v2": ("phi3", integer_format("gptq", 8, checkpoint_format="gptq_v2")),
    "GPTQ in activation order": ("llama", integer_format("gptq", desc_act=True)),
    "GPTQ experts in activation order": ("mixtral", integer_format("gptq", desc_act=True)),
}


def assert_served(folder, oracle):
    runner, tokens = load_runner(folder), random_sequences(384, [20])
    assert_equals_oracle(runner, oracle, lengths=[20])
    assert weight_bytes(runner) < 1.1 * (folder / "model.safetensors").stat().st_size
    [tuned], exact = (
        paged_logits(load_runner(folder, kernels="auto"), tokens),
        oracle_logits(oracle, *tokens),
    )
    assert ((tuned - exact).std(1) / exact.std(1)).median() < 0.15
    return runner


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_logits_of_its_weights(tiny, tmp_path, case):
    architecture, (settings, quantize) = CASES[case]
    assert_served(*convert(tiny(architecture), tmp_path, settings, quantize))


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    def quantize(weight):
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, shape, dtype=torch.uint8)
        plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {"_blocks": blocks, "_scales": scales}, plain

    sizes = {
        "intermediate_size": 96,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_local_experts": 6,
    }
    source = save_tiny_model(tmp_path / "source", "gpt_oss", **sizes)
    converted = convert(source, tmp_path, {"quant_method": "mxfp4"}, quantize, re.compile("_proj$"))
    assert assert_served(*converted).model.path == "paged"


def test_latent_attention_reads_its_fp8_weights(tmp_path):
    sizes = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
    sizes |= {"v_head_dim": 16, "num_key_value_heads": 4, "intermediate_size": 64}
    source = save_tiny_model(tmp_path / "source", "deepseek_v3", **sizes)
    folder, oracle = convert(source, tmp_path, *block_fp8())
    assert_equals_oracle(runner := load_runner(folder), oracle, lengths=[20])
    assert runner.model.path == "paged"


def test_an_adapter_works_on_top_and_only_plain_weights_are_replaced(tiny, tmp_path):
    folder, oracle = convert(tiny(), tmp_path, *integer_format("gptq", desc_act=True))
    runner, [tokens] = load_runner(folder), random_sequences(384, [9])
    with pytest.raises(ValueError, match="weight cannot be replaced: the checkpoint came"):
        runner.model.weights.update({"model.layers.0.mlp.up_proj.weight": torch.zeros(96, 64)})
    runner.model.weights.update({"lm_head.weight": oracle.lm_head.weight.data.mul_(-1)})
    adapted = adapted_oracle(None, base=oracle)
    own = conditioning(runner, lora_task_id=1, **wire_tensors(adapted))
    assert_close(paged_logits(runner, [tokens], [own])[0], oracle_logits(adapted, tokens))


def with_weights(**weights):
    groups = {"all": {"weights": weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes, but the methods served"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ bits is 3, but must be 4 or 8"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "format is marlin"),
        ({"quant_method": "awq", "version": "gemv"}, "AWQ version is gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt is e5m2"),
        (with_weights(num_bits=2), "weight type is int2"),
        (with_weights() | {"format": "nvfp4-pack-quantized"}, "format is nvfp4-pack-quantized"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "is sparse-24"),
        (with_weights() | {"transform_config": {"config_groups": {}}}, "transform_config is set"),
    ],
)
def test_another_scheme_is_refused_by_name(tiny, tmp_path, settings, cause):
    shutil.copy(Path(tiny(), "config.json"), tmp_path)
    state_quantization(tmp_path, settings)
    with pytest.raises(ConfigError, match=cause):
        load_runner(tmp_path)


@pytest.mark.parametrize(
    ("case", "part", "change", "cause"),
    [
        (
            "W8A8",
            "weight_scale",
            None,
            "up_proj.weight is quantized, but its checkpoint has no scale",
        ),
        ("GPTQ in activation order", "qzeros", None, "parts of .*up_proj.weight are missing"),
        ("GPTQ in activation order", "scales", lambda each: each[:, 1:], "do not fit"),
        ("GPTQ in activation order", "g_idx", torch.zeros_like, "groups of different sizes"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tiny, tmp_path, case, part, change, cause):
    folder, _ = convert(tiny(), tmp_path, *CASES[case][1])
    tensors, name = load_file(folder / "model.safetensors"), f"model.layers.1.mlp.up_proj.{part}"
    whole = tensors.pop(name)
    save_file(tensors | ({name: change(whole).contiguous()} if change else {}), folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(ConfigError, match=cause):
        load_runner(folder)
    with pytest.raises(ConfigError, match="quantized already"):
        load_runner(folder, quantization="int8")


@pytest.mark.parametrize("case", ["W8A8", "GPTQ in activation order"])
def test_the_scheme_is_read_under_its_older_name_and_missed_without_one(tiny, tmp_path, case):
    folder, oracle = convert(tiny(), tmp_path, *CASES[case][1])
    text = (config := folder / "config.json").read_text()
    config.write_text(text.replace("quantization_config", "compression_config"))
    assert_equals_oracle(load_runner(folder), oracle, lengths=[9])
    config.write_text(text.replace("quantization_config", "something_else"))
    with pytest.raises(ConfigError, match=r"is quantized, but .* no quantization_config"):
        load_runner(folder)
