"""Makes transformers' own modules work with a share of their weights.

The start-up checks and the fallback run them so. What replaces one takes over its `shard`.
"""

from functools import partial
from typing import Any
from weakref import WeakMethod

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from beamwright.models.weights.shard import Shard
from beamwright.models.weights.sharding.plan import ShardingPlan


def connect_layers(model: Any, plan: ShardingPlan) -> None:
    for name in plan.zeroed:
        model.get_parameter(name).data.zero_()
    for path, copies in plan.paired.items():
        block = model.get_submodule(path)
        if copies > 1 and hasattr(block, "num_key_value_groups"):
            block.num_key_value_groups //= copies
        block.has_own_heads = True
    # A layer may have several paths.
    shards = {model.get_submodule(path): shard for path, shard in plan.shards.items()}
    for layer, shard in shards.items():
        # Weak, so that a layer's weights are freed as soon as it is replaced.
        layer.shard, stock = shard, WeakMethod(layer.forward)
        if isinstance(layer, nn.Embedding):
            vars(layer)["forward"] = partial(_look_up, shard, stock)
        elif shard.cut.along == "experts":
            is_dense = type(layer).__name__ == "Llama4TextExperts"
            layer.forward = partial(_run_every_expert if is_dense else _run_experts, shard, stock)
            layer.num_experts = shard.cut.size
        else:
            layer.forward = partial(_project, shard, stock)
            if isinstance(layer, Conv1D):
                layer.nx, layer.nf = layer.weight.shape


def _project(shard: Shard, stock: Any, inputs: Tensor) -> Tensor:
    return shard.combine(stock()(inputs))


def _look_up(shard: Shard, stock: Any, token_ids: Tensor) -> Tensor:
    return shard.look_up(stock(), token_ids)


def _run_experts(
    shard: Shard, stock: Any, hidden: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    places, is_foreign = shard.localize(choices)
    return shard.combine(stock()(hidden, places, weights.masked_fill(is_foreign, 0)))


def _run_every_expert(shard: Shard, stock: Any, hidden: Tensor) -> Tensor:
    """`hidden` has all tokens for the first expert, then all for the next."""
    return shard.ranks.concatenate(stock()(hidden.chunk(shard.ranks.size)[shard.ranks.rank]), 0)
