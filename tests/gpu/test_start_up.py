"""A fault in a kernel or a graph stops the start, and the message names the way round."""

import pytest
import torch

from beamwright import LLM
from beamwright.errors import ConfigError
from beamwright.kernels import gpu
from beamwright.models.networks.fused import FusedNetwork
from beamwright.worker import graphs
from tests.support.paged import load_runner
from tests.support.shrunken import save_shrunken_model
from tests.support.tiny_models import save_tiny_model

SMALL = {"dtype": "float32", "kv_cache_tokens": 64, "max_batch_size": 4}
EDITORS = {
    "add_low_rank",
    "add_bias",
    "apply_penalties",
    "apply_masks",
    "write_cache",
    "copy_blocks",
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


def refusal_of(model, card, **settings):
    with pytest.raises(ConfigError) as caught:
        LLM(model, device=card, **SMALL, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", sorted(set(gpu.__all__) - {"prepare_linear", "pack_groups"}))
@pytest.mark.extended
def test_a_wrong_kernel_is_named(card, llama, tmp_path, monkeypatch, name):
    """One that edits in place does nothing; any other swaps its rows."""
    right = getattr(gpu, name)

    def wrong(*arguments):
        if name in EDITORS:
            return None
        result = right(*arguments)
        return (result[0], result[1].flip(0)) if isinstance(result, tuple) else result.flip(0)

    monkeypatch.setattr(gpu, name, wrong)
    is_mixer = name in ("causal_conv", "scan", "grouped_product")
    model = save_shrunken_model(tmp_path, "jamba") if is_mixer else llama
    message = refusal_of(model, card, quantization="int8" if "quantized" in name else "none")
    assert f"kernel {name} failed" in message and "--kernels reference" in message


def test_kernels_that_do_not_compile_can_be_avoided_as_the_message_says(card, llama, monkeypatch):
    def broken(*arguments):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    for name in gpu.__all__:
        if name != "prepare_linear":
            monkeypatch.setattr(gpu, name, broken)
    message = refusal_of(llama, card)
    assert "C compiler" in message and "--kernels reference" in message
    with LLM(llama, device=card, kernels="reference", **SMALL) as llm:
        assert len(llm.generate([1, 2], max_tokens=3, end_id=-1).token_ids) == 3


@pytest.mark.parametrize("stale", ["token_ids", "positions", "targets"])
def test_a_graph_that_reads_a_stale_input_is_named(card, llama, monkeypatch, stale):
    run = graphs.DecodeGraphs.run_eagerly

    def run_on_a_copy(self, *shape):
        with monkeypatch.context() as patches:
            patches.setattr(self, f"_{stale}", vars(self).setdefault("copy", copy_of(self)))
            run(self, *shape)

    def copy_of(self):
        return getattr(self, f"_{stale}").clone()

    monkeypatch.setattr(graphs.DecodeGraphs, "run_eagerly", run_on_a_copy)
    message = refusal_of(llama, card)
    assert "CUDA graph for 1 sequences" in message
    assert "--no-cuda-graphs" in message and "--kernels reference" in message


def test_a_capture_that_fails_is_named(card, llama, monkeypatch):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(graphs, "record_graph", out_of_memory)
    assert "out of memory. Start with --no-cuda-graphs" in refusal_of(llama, card)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_model_that_waits_at_either_end_gets_no_graphs(card, llama, monkeypatch, caplog, rows):
    run = FusedNetwork.__call__

    def waiting(network, step, cache):
        if len(step.positions) == rows:
            step.positions.max().item()
        return run(network, step, cache)

    monkeypatch.setattr(FusedNetwork, "__call__", waiting)
    runner = load_runner(llama, device=card, kernels="auto", **SMALL)
    assert runner.graphs is None and "without graphs" in caplog.text


def test_the_checks_leave_the_cache_empty(card, llama):
    runner = load_runner(llama, device=card, kernels="auto", **SMALL)
    assert runner.graphs.buckets == [1, 2, 4]
    assert not runner.cache.blocks.any()


def test_a_card_that_is_not_there_is_refused(card, llama):
    with pytest.raises(ConfigError, match=f"'cuda:99'.*{card}"):
        load_runner(llama, device="cuda:99")


def test_a_card_before_ampere_serves_only_without_the_kernels(card, llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    message = refusal_of(llama, card)
    assert "capability 7.5" in message and "--kernels reference" in message
    assert load_runner(llama, device=card, **{**SMALL, "dtype": "auto"}).dtype == torch.float16
