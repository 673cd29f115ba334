"""Messages and sums, between ranks that are threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from beamwright.worker.ranks.channel import Channel
from beamwright.worker.ranks.rendezvous import Rendezvous


def on_each_rank(size, work):
    first = Rendezvous.open_local(size)
    everyone = [first, *(Rendezvous.join_local(first.port, rank, size) for rank in range(1, size))]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda each: work(each.connect_hosts("test")), everyone))


def test_a_message_of_any_size_arrives_whole():
    torch.manual_seed(0)
    odd = torch.ones(3, dtype=torch.bool), torch.randn(4, 5).T, torch.tensor(2), torch.zeros(0, 3)
    sent = [
        *(b"x" * size for size in range(2000, 2040)),
        (*odd, torch.randn(1, 7)[:, 2].bfloat16()),
    ]

    def exchange(ranks):
        channel = Channel(ranks, ranks, torch.device("cpu"))
        return [channel.receive() if ranks.rank else channel.send(each) for each in sent]

    def plain(message):
        return tree_map_only(torch.Tensor, lambda each: (each.dtype, each.tolist()), message)

    assert plain(on_each_rank(2, exchange)[1]) == plain(sent)


def test_a_rows_sum_is_the_same_on_every_rank_and_in_any_batch():
    parts = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 50, 96))).float()
    sums = on_each_rank(3, lambda r: [r.sum(parts[r.rank, at:].clone())[-1] for at in (0, 31, 49)])
    assert all(torch.equal(each, sums[0][0]) for own in sums for each in own)
    torch.testing.assert_close(sums[0][0], parts[:, -1].sum(0))
