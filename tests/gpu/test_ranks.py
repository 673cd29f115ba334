"""Collectives on a GPU. Only the last test needs a second card."""

from dataclasses import dataclass

import pytest
import torch

from beamwright import LLM
from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.kernels.collectives import Ranks
from beamwright.worker.capture import record_graph
from beamwright.worker.devices import device_of_rank
from beamwright.worker.ranks.rendezvous import Rendezvous
from beamwright.worker.startup.loading import load_runners
from tests.support.ranks import assert_same_answers
from tests.support.tiny_models import save_tiny_model

SMALL = {"dtype": "float32", "kv_cache_tokens": 512, "max_seq_len": 64, "max_batch_size": 8}


def needs_cards(count):
    is_short = not torch.distributed.is_nccl_available() or torch.cuda.device_count() < count
    return pytest.mark.skipif(is_short, reason=f"needs NCCL and {count} GPUs")


@dataclass
class Twins:
    """A group whose other rank holds the same numbers. It only queues work, as NCCL does."""

    calls: int = 0

    def allreduce(self, tensors):
        self.calls += 1
        tensors[0].mul_(2)
        return self

    def _allgather_base(self, stacked, own):
        self.calls += 1
        stacked.view(2, -1).copy_(own)
        return self

    def wait(self):
        pass


@pytest.mark.parametrize("architecture", ["llama", "qwen2_moe"])
def test_a_ranks_graphs_hold_its_collectives(card, tmp_path, architecture):
    """Loading compares each graph with an eager step, and makes none if the host would wait."""
    config = EngineConfig(model=save_tiny_model(tmp_path, architecture), device=card, **SMALL)
    runner, _ = load_runners(config, Ranks(0, 2, group := Twins()))
    assert runner.graphs
    before = group.calls
    runner.graphs.run_eagerly(1)
    assert group.calls - before >= 2 * 2 + 2


def test_ranks_take_the_cards_after_the_named_one(card):
    count = torch.cuda.device_count()
    assert device_of_rank("auto", count - 1, count) == torch.device(card)
    with pytest.raises(ConfigError, match=f"2 ranks on this machine, from {card} on"):
        device_of_rank(card, 0, 2)


@needs_cards(1)
def test_nccl_runs_inside_a_graph():
    ranks = Rendezvous.open_local(1).connect_devices(device := torch.device("cuda:0"))
    inputs, outputs = torch.zeros(2, 3, 8, device=device)

    def work():
        outputs.copy_(ranks.concatenate(ranks.sum(ranks.broadcast(inputs + 1)), -1))

    replay = record_graph(torch.cuda.Stream(), torch.cuda.graph_pool_handle(), work)
    inputs.fill_(4)
    replay()
    assert outputs.eq(5).all()


@needs_cards(2)
@pytest.mark.parametrize("architecture", ["llama", "qwen2_moe"])
def test_two_cards_equal_one(tmp_path, architecture):
    model = save_tiny_model(tmp_path, architecture)
    with LLM(model, **SMALL) as alone, LLM(model, tensor_parallel_size=2, **SMALL) as shared:
        assert shared.engine.control(lambda batch: bool(batch.runner.graphs)).result()
        assert_same_answers(shared, alone)
