"""Real cubins for Ampere and Hopper, which show faults that the interpreter lets through."""

import functools
import json
import subprocess
import sys

import pytest
import torch

from beamwright.kernels import gpu
from beamwright.kernels.gpu import attention_layout
from beamwright.kernels.gpu.launch import Kernel
from beamwright.kernels.interface import AttentionBatch
from scripts.bench.harness import ROOT
from tests.support.marks import extended

EVERY_KERNEL = "llama-3-8b", "mixers", "8-bit"
LEAST_SHARED_BYTES_OF_A_CARD = 99 * 1024
MOST_SPILLED_BYTES = 16
"""A thread's. ptxas may spill a few words even with registers to spare."""


@functools.cache
def compile_for(capability, *models):
    command = [sys.executable, "-m", "tests.gpu.cross_compile", str(capability), *models]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(
    params=[
        (90, *EVERY_KERNEL),
        extended((90, *EVERY_KERNEL, "gpt2", "t5")),
        extended((80, "llama-3-8b", "gemma-2-9b", "mixers", "4-bit", "t5")),
    ],
    ids=["Hopper", "Hopper, more models", "Ampere"],
)
def compiled(request):
    return compile_for(*request.param)


def test_every_kernel_compiles(compiled):
    modules = [each for name, each in sys.modules.items() if name.startswith(gpu.__name__)]
    declared = {
        name for each in modules for name, value in vars(each).items() if isinstance(value, Kernel)
    }
    assert {each["kernel"] for each in compiled} == declared


def test_no_batch_needs_a_variant_that_the_start_did_not_compile(compiled):
    assert [each for each in compiled if each["phase"] == "later"] == []


def test_kernels_fit_the_registers_and_the_shared_memory(compiled):
    assert [each for each in compiled if each["spilled_bytes"] > MOST_SPILLED_BYTES] == []
    assert max(each["shared_bytes"] for each in compiled) <= LEAST_SHARED_BYTES_OF_A_CARD


def test_attention_uses_tensor_cores_except_in_float32(compiled):
    for each in compiled:
        if each["kernel"] == "_attend":
            assert each["tensor_cores"] == (each["model"] != "gpt2")


def test_fp8_weights_get_fp8_products():
    products = [
        each for each in compile_for(90, *EVERY_KERNEL) if each["kernel"] == "_multiply_quantized"
    ]
    # For a few rows, Triton widens FP8 to halves, whose products are the same.
    assert not products[1]["fp8_products"] and products[3]["fp8_products"]


@pytest.mark.parametrize("chunk", [1, 4000])
def test_a_prompt_chunk_does_not_stop_long_contexts_from_being_split(monkeypatch, chunk):
    monkeypatch.setattr(attention_layout, "_stages_to_read_ahead", lambda: 3)
    query = torch.empty(7 + chunk, 32, 128, dtype=torch.bfloat16, device="meta")
    batch = AttentionBatch(None, torch.empty(8), None, chunk, max_context_length=32768)
    *prompts, decode = attention_layout.plan_launches(query, 8, batch, window=2**30)
    assert (len(prompts), decode.is_decode, decode.splits) == (chunk > 1, True, 64)
