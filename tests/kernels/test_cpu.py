"""What only the CPU set has: native programs, threads, and code compiled for the machine."""

import gc
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from beamwright.kernels import cpu
from beamwright.kernels.cpu.linear import _multiply
from beamwright.kernels.cpu.native.compiler import compile_function
from beamwright.kernels.cpu.native.huge_pages import HugePages
from beamwright.kernels.cpu.native.tiles import TILE_ROWS
from tests.support.marks import extended
from tests.support.paged import load_runner, paged_logits, random_sequences
from tests.support.tiny_models import save_tiny_model

AVX2_ONLY = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}


@pytest.fixture
def use_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def tiny_runner(folder, architecture="llama", dtype="bfloat16", **overrides):
    model = save_tiny_model(folder, architecture, **overrides)
    return load_runner(model, dtype=dtype, kernels="auto")


def all_logits(runner, **options):
    return torch.cat(paged_logits(runner, random_sequences(runner.vocab_size, (150, 5)), **options))


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "phi3"])
def test_one_native_call_gives_the_bits_of_many(tmp_path, monkeypatch, architecture):
    runner = tiny_runner(tmp_path, architecture)
    monkeypatch.setattr(runner.network, "_run_layers", None)
    stacked = all_logits(runner)
    monkeypatch.delattr(cpu, "LayerStack")
    assert torch.equal(stacked, all_logits(tiny_runner(tmp_path, architecture)))


def test_an_odd_width_runs_kernel_by_kernel(tmp_path):
    exact = all_logits(tiny_runner(tmp_path, dtype="float32", intermediate_size=95))
    rounded = all_logits(tiny_runner(tmp_path, intermediate_size=95))
    assert (rounded - exact).std() < 0.1 * exact.std()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logits_depend_on_neither_threads_nor_chunks(tmp_path, use_threads, dtype):
    runner = tiny_runner(tmp_path, dtype=dtype)
    use_threads(1)
    expected = all_logits(runner, chunks=[150])
    use_threads(5)
    assert torch.equal(all_logits(runner, chunks=[1, 7, 11, 40]), expected)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", extended("int8")])
def test_a_window_may_split_a_pair_of_values(tmp_path, kv_cache_dtype):
    model = save_tiny_model(tmp_path, "mistral", sliding_window=71)
    runner = load_runner(model, dtype="bfloat16", kernels="auto", kv_cache_dtype=kv_cache_dtype)
    assert torch.equal(all_logits(runner, chunks=[1, 2, 7, 40]), all_logits(runner, chunks=[150]))


def test_a_row_of_a_product_does_not_depend_on_the_row_count():
    linear, inputs = cpu.prepare_linear(torch.randn(40, 30), None), torch.randn(2 * TILE_ROWS, 30)
    expected = torch.cat([linear(row[None]) for row in inputs])
    for rows in range(len(inputs) + 1):
        assert torch.equal(linear(inputs[:rows]), expected[:rows])


def test_large_float32_logits_keep_their_small_terms():
    weight, bias = torch.randn(40, 777) / 30, torch.randn(40)
    inputs = torch.randn(TILE_ROWS + 3, 777)
    # As in GPT-2, one feature carries every logit to about -100.
    weight[:, 0], inputs[:, 0] = 1, -100
    linear = cpu.prepare_linear(weight, bias)
    logits = linear.float32(inputs)
    error = logits - (inputs.double() @ weight.double().T + bias)
    assert error.square().mean().sqrt() < 3e-5
    assert torch.equal(logits, torch.cat([linear.float32(row[None]) for row in inputs]))


def test_callers_on_many_threads_do_not_disturb_each_other(use_threads):
    use_threads(3)
    scores = torch.randn(6, 8, 20_000)
    starts = torch.tensor([0, 8], dtype=torch.int32)

    def best(rows):
        return cpu.top_candidates(rows, torch.zeros(8), starts, 16)[1][0]

    with ThreadPoolExecutor(len(scores)) as pool:
        found = torch.stack(list(pool.map(best, scores)))
    assert torch.equal(found, scores.flatten(1).topk(16).indices)


def test_weight_memory_is_disjoint_and_goes_back_to_the_system():
    pages, process = HugePages(), psutil.Process()
    weights = [pages.allocate_words(count).fill_(count) for count in (3, 2**24, 17)]
    assert [weight.unique().tolist() for weight in weights[::2]] == [[3], [17]]
    gc.collect()
    held = process.memory_info().rss
    del weights
    assert process.memory_info().rss < held - 2**25


def test_a_compiled_kernel_is_read_back_from_disk():
    compile_function(_multiply._function, "float32", "float32")
    assert compile_function.__wrapped__(_multiply._function, "float32", "float32").cache_hits == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The target is an x86 processor.")
@pytest.mark.extended
def test_the_kernels_pass_when_compiled_without_avx512(tmp_path):
    cases = "bfloat16 and (attention or linear) or cutoffs or key_draws or candidates"
    cases += " or (dequantized and not with and not by)"
    code = f"""
import pytest, sys
from beamwright.kernels.cpu.native.tiles import TILE_ROWS
assert TILE_ROWS == 2
files = "test_model.py", "test_decoding.py", "test_quantized.py"
sys.exit(pytest.main(["-q", "-x", "-k", "{cases}", *files]))
"""
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "BEAMWRIGHT_TEST_KERNELS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        env=os.environ | AVX2_ONLY | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    indexes = [path.read_bytes() for path in tmp_path.rglob("*.nbi")]
    assert indexes and all(b"haswell" in index and b"avx512" not in index for index in indexes)
