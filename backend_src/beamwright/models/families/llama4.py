"""Llama 4, which reads positions from its cache, and runs every expert on every token."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from beamwright.models.families.replacing import replaces
from beamwright.models.layer_calls import LayerCalls
from beamwright.models.weights.experts import GroupedExperts


@replaces("Llama4TextAttention.forward", "llama4")
def attend(calls: LayerCalls, stock: Any, *arguments: Any, **named: Any) -> Any:
    """The stock method adds the cache's length to each token's index, to tune the
    attention's temperature.
    """
    positions = calls.step.positions
    named["cache"] = SimpleNamespace(
        get_seq_length=lambda _: positions - torch.arange(len(positions), device=positions.device),
        update=lambda key, value, *_, **__: (key, value),
    )
    return stock(*arguments, **named)


@replaces("Llama4TextMoe.forward", "llama4")
def route(calls: LayerCalls, stock: Any, mixture: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The router's score scales an expert's input, and not its output."""
    if not isinstance(experts := mixture.experts.forward, GroupedExperts):
        return stock(mixture, hidden)
    hidden = hidden.reshape(-1, mixture.hidden_dim)
    scores, logits = mixture.router(hidden)
    choices = logits.topk(mixture.top_k).indices
    scaled = hidden[:, None] * scores.gather(1, choices)[..., None]
    return mixture.shared_expert(hidden) + experts.mix(scaled, choices), logits
