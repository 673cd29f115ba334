"""The runner's steps on a GPU, or on a simulated one: graphs, adapters and waits."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from beamwright.kernels import gpu
from beamwright.worker.capture import count_host_syncs
from beamwright.worker.graphs import DecodeGraphs
from tests.support.paged import conditioning, load_runner, random_sequences, step_for
from tests.support.tiny_models import save_tiny_model

SMALL = {"dtype": "float32", "kv_cache_tokens": 128, "max_seq_len": 16, "max_batch_size": 4}
SEQUENCES = random_sequences(384, [9] * 4)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def sent(runner, rank):
    """An adapter of both layers' queries and outputs."""
    weights = np.random.default_rng(rank).normal(0, 0.15, (4, 128 * rank))
    config = [[module, layer, rank] for module in (1, 4) for layer in (0, 1)]
    return conditioning(runner, lora_task_id=rank, lora_weights=weights, lora_config=config)


def step_over(runner, start, stop, conditionings):
    spans = [(SEQUENCES[at], start, stop, [at], own) for at, own in enumerate(conditionings)]
    return step_for(runner, spans)


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_graphs_with_any_mix_of_adapters_equal_the_cpu(card, tmp_path, monkeypatch, architecture):
    """The batch shrinks within a bucket, so that the padding holds an earlier step's rows."""
    model = save_tiny_model(tmp_path, architecture)

    def logits_of(runner):
        mix = [sent(runner, 2), None, sent(runner, 40), sent(runner, 3)]
        spans = [(0, 5, mix), (5, 6, mix), (6, 7, mix[:3]), (7, 8, [None, None]), (8, 9, mix[:1])]
        steps = [step_over(runner, *span) for span in spans]
        steps[2].logit_rows = torch.tensor([2, 0], device=runner.device)
        logits = [runner.forward(step).to("cpu", copy=True) for step in steps]
        return torch.cat(logits), runner.cache.blocks.cpu()

    runner = load_runner(model, device=card, kernels="auto", **SMALL)
    replays = calls_of(monkeypatch, DecodeGraphs, "replay")
    expected = logits_of(load_runner(model, **SMALL))
    torch.testing.assert_close(logits_of(runner), expected, atol=1e-3, rtol=1e-3)
    assert len(replays) == 4


def test_launches_do_not_grow_with_the_adapters_and_need_one(card, llama, monkeypatch):
    runner = load_runner(llama, device=card, kernels="auto", **SMALL)
    launches, counts = calls_of(monkeypatch, gpu, "add_low_rank"), []
    one, four = [sent(runner, 1)] * 4, [sent(runner, rank) for rank in (1, 2, 3, 4)]
    for stop, mix in ((3, [None] * 4), (3, one), (3, four), (1, one), (1, four)):
        launches.clear()
        runner.forward(step_over(runner, 0, stop, mix))
        counts.append(len(launches))
    # Two layers of four projections. The first decode step runs them once, then captures them.
    assert counts == [0, 8, 8, 16, 0]


def test_nothing_that_a_worker_calls_makes_the_host_wait(card, llama):
    runner = load_runner(llama, device=card, kernels="auto", **SMALL)
    mix = [None, sent(runner, 2)]
    contents = torch.randn(2, runner.model.layout.block_size)
    copies, read = torch.tensor([[5, 7], [1, 1]], device=card), []
    runner.forward(step_over(runner, 0, 1, mix))

    def work():
        runner.forward(replace(step_over(runner, 0, 4, mix), logit_rows=copies[0, :0]))
        runner.forward(step_over(runner, 4, 5, mix))
        runner.cache.write(np.array([6, 5]), [], [contents, torch.empty(0)])
        runner.cache.copy_blocks(copies)
        read.append(runner.cache.read(np.array([6, 7]), [])[0].view(torch.float32))

    assert count_host_syncs(work) == 0
    assert read[0].device == runner.device and torch.equal(read[0].cpu(), contents.flatten())


def test_logits_are_not_rounded_to_the_weights_type(card, llama):
    runner = load_runner(llama, device=card, kernels="auto", **{**SMALL, "dtype": "bfloat16"})
    for stop in (1, 3):
        logits = runner.forward(step_over(runner, 0, stop, [None])).cpu()
        assert (logits != logits.bfloat16()).float().mean() > 0.9
