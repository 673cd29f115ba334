from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.worker import hardware
from beamwright.worker.capacity import Memory, plan_capacity
from beamwright.worker.startup.loading import load_runners
from tests.support.paged import (
    assert_close,
    assert_equals_oracle,
    load_oracle,
    load_runner,
    oracle_logits,
    random_sequences,
    step_for,
)
from tests.support.tiny_models import save_tiny_model

both_paths = pytest.mark.parametrize("architecture", ["llama", "gpt2"])
both_kernel_sets = pytest.mark.parametrize("kernels", ["reference", "auto"])


@both_paths
@both_kernel_sets
@pytest.mark.parametrize("rows", [[], [3, 19]])
def test_only_the_wanted_rows_come_back(tiny, architecture, kernels, rows):
    runner = load_runner(tiny(architecture), kernels=kernels, dtype="bfloat16")
    step = step_for(runner, [(random_sequences(384, [20])[0], 0, 20, [4, 2], None)])
    expected = runner.forward(step)[rows].clone()
    logits = runner.forward(replace(step, logit_rows=torch.tensor(rows, dtype=torch.int64)))
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    torch.testing.assert_close(logits, expected, atol=0.1, rtol=0)


@both_paths
def test_a_fork_shares_full_blocks_and_copies_the_last(tiny, architecture):
    runner, oracle = load_runner(tiny(architecture)), load_oracle(tiny(architecture))
    (prompt,) = random_sequences(384, [20])
    runner.forward(step_for(runner, [(prompt, 0, 20, [4, 2], None)]))
    spans = [([*prompt, 7], 20, 21, [4, 2], None), ([*prompt, 8], 20, 21, [4, 9], None)]
    runner.cache.copy_blocks(torch.tensor([[2, 9]]))
    logits = runner.forward(step_for(runner, spans))
    assert_close(logits, torch.stack([oracle_logits(oracle, span[0])[-1] for span in spans]))


def test_blocks_move_to_another_runner(tiny):
    first, second = load_runner(tiny()), load_runner(tiny())
    (tokens,) = random_sequences(384, [21])
    first.forward(step_for(first, [(tokens, 0, 20, [4, 2], None)]))
    contents, states = first.cache.read(np.array([4, 2]), [])
    assert len(contents) == 2 * first.model.block_bytes
    second.cache.write(np.array([0, 7]), [], [contents.view(2, -1), states])
    logits = second.forward(step_for(second, [(tokens, 20, 21, [0, 7], None)]))
    assert_close(logits, oracle_logits(load_oracle(tiny()), tokens)[-1:])


@both_paths
@both_kernel_sets
def test_steps_run_on_another_thread_after_a_warm_up(tiny, architecture, kernels):
    runner = load_runner(tiny(architecture), kernels=kernels, kv_cache_tokens=16)
    assert not runner.cache.blocks.any()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_equals_oracle, runner, load_oracle(tiny(architecture)), [16]).result()


def test_limits_follow_the_model_and_the_cache(tiny):
    runner = load_runner(tiny(), kv_cache_tokens=100, max_batch_size=1000)
    assert (runner.spec.num_blocks, runner.max_seq_len, runner.max_num_tokens) == (6, 96, 1000)
    runner = load_runner(tiny(), kv_cache_tokens=None, max_batch_size=2)
    assert (runner.spec.num_blocks, runner.max_seq_len) == (2 * 33, 512)


@pytest.mark.parametrize(("batch", "tokens", "rows"), [(8, 100, 100), (8, 4096, 520)])
def test_a_step_has_a_bounded_number_of_logits(tiny, batch, tokens, rows):
    assert load_runner(tiny(), max_batch_size=batch, max_num_tokens=tokens).max_logit_rows == rows


def test_a_draft_model_shares_the_budget_and_the_block_numbers(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "free_host_bytes", lambda *_: 2**23)
    short = save_tiny_model(tmp_path, num_hidden_layers=1, max_position_embeddings=64)
    config = EngineConfig(model=tiny(), device="cpu", dtype="float32", max_seq_len=100)
    alone, no_draft = load_runners(config)
    served, draft = load_runners(replace(config, draft_model=short))
    assert no_draft is None and served.spec.num_blocks == draft.spec.num_blocks
    together = served.cache.nbytes + draft.cache.nbytes
    assert 0.99 < together / alone.cache.nbytes <= 1
    assert (served.max_seq_len, draft.max_seq_len) == (100, 64)
    assert_equals_oracle(draft, load_oracle(short), lengths=[20])


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
@pytest.mark.parametrize("free_gib", [1, 8, 64])
@pytest.mark.parametrize("engines", [1, 2])
def test_the_default_cache_leaves_room(device_type, free_gib, engines):
    share = free_gib * 2**30 // engines
    capacity = plan_capacity(
        EngineConfig(engines_per_device=engines),
        device_type=device_type,
        memory=Memory(free=free_gib * 2**30, share=share, working=share // 8),
        block_bytes=2**21,
        longest=2**17,
    )
    assert 0.25 <= engines * capacity.spec.num_blocks / (free_gib * 2**9) < 0.9


GIB = 2**30


def llama_3_on_a_gpu(free_gib, working_gib, **settings):
    memory = Memory(free=free_gib * GIB, share=free_gib * GIB, working=working_gib * GIB)
    config = EngineConfig(**settings)
    return plan_capacity(
        config, device_type="cuda", memory=memory, block_bytes=2**21, longest=2**17
    )


@pytest.mark.parametrize(("free_gib", "is_shortened"), [(64, False), (20, True), (8, True)])
def test_the_gpus_cache_takes_what_steps_rows_and_adapters_leave(caplog, free_gib, is_shortened):
    capacity = llama_3_on_a_gpu(free_gib, working_gib=3)
    taken = capacity.spec.num_blocks * 2**21 + 256 * capacity.max_seq_len * 32 + (3 + 1) * GIB
    assert 0.985 < taken / (free_gib * GIB) <= 0.99
    assert (capacity.max_seq_len < 2**17) == is_shortened == ("--lora-cache-bytes" in caplog.text)


def test_a_gpu_with_no_room_for_a_cache_says_what_to_lower():
    with pytest.raises(ConfigError, match=r"leaves 2.00 GiB.*take 3.00.*--max-num-tokens"):
        llama_3_on_a_gpu(2, working_gib=3)


def test_a_shortened_context_is_logged_unless_it_was_asked_for(tiny, monkeypatch, caplog):
    load_runner(tiny(), kv_cache_tokens=96, max_seq_len=96)
    assert not caplog.text
    monkeypatch.setattr(hardware, "free_host_bytes", lambda *_: 2**17)
    assert load_runner(tiny(), kv_cache_tokens=None).max_seq_len == 64
    assert "from 512 to 64 tokens" in caplog.text and "Raise --kv-cache-tokens" in caplog.text


def test_engines_on_one_cpu_divide_its_threads_once(tiny, monkeypatch):
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    hardware.share_threads.cache_clear()
    for _ in range(2):
        load_runner(tiny(), engines_per_device=2)
    assert counts == [3]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def test_an_untouched_cache_takes_no_memory(tiny):
    model, before = load_runner(tiny()).model, resident_bytes()
    cache = model.new_cache(2**15, 0)
    assert cache.nbytes == 2**28 and not cache.blocks[77].any()
    assert resident_bytes() - before < 2**25


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"memory.max": "max\n"}, 8192),
        ({"memory.max": "5000\n", "memory.stat": "anon 1000\nfile 3000\n"}, 4000),
        ({"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 500"}, 4500),
    ],
)
def test_free_memory_respects_a_container_limit(tmp_path, files, expected):
    (tmp_path / "memory").mkdir()
    for name, text in {"meminfo": "MemTotal: 99 kB\nMemAvailable: 8 kB\n", **files}.items():
        (tmp_path / name).write_text(text)
    assert hardware.free_host_bytes(tmp_path / "meminfo", tmp_path) == expected


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_dtype_is_bfloat16_only_with_the_instructions(tiny, monkeypatch, is_native, dtype):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_native)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert load_runner(tiny(), dtype="auto").dtype == dtype
