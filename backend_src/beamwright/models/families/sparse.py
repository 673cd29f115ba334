"""DeepSeek V3.2's and GLM 5's sparse attention: an indexer picks the tokens that a token sees."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from beamwright.models.caches.paged import Entries
from beamwright.models.families.replacing import CausalMask, replaces
from beamwright.models.layer_calls import LayerCalls
from beamwright.models.weights.projections import applying, step_adapters

_FOLDERS = "deepseek_v32", "glm_moe_dsa"
_MOST_GATHERED = 2**25
"""Elements of the cache that are copied out at once."""


@replaces("*Indexer.forward", *_FOLDERS)
def choose_tokens(
    calls: LayerCalls,
    stock: Any,
    indexer: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    **_: Any,
) -> Tensor:
    """The stock indexer runs twice: for the new keys, then with each token as a batch's row."""
    step, adapters, keys, chosen = calls.step, step_adapters.get(), list[Tensor](), []

    def scores(tokens: slice, update: Any) -> Tensor:
        rows = [each[0, tokens, None] for each in (hidden_states, q_resid, *position_embeddings)]
        cache = SimpleNamespace(update_compressed_states=update)
        with nullcontext() if adapters is None else applying(adapters[tokens]):
            return stock(indexer, *rows[:2], rows[2:], None, cache=cache)[:, 0]

    scores(slice(None), lambda new, *_: keys.append(new) or new)  # type: ignore[func-returns-value]
    entries = calls.store(keys[0], None, mask=CausalMask(), heads=0, value_dim=0)
    context = torch.arange(step.attention[0].max_context_length, device=step.positions.device)
    if len(context) <= indexer.index_topk:
        return context.expand(1, len(step.positions), -1)
    for tokens in token_runs(calls, len(context) * indexer.head_dim):
        known = gather_known(calls, entries, tokens, context).to(keys[0].dtype)
        found = scores(tokens, partial(lambda own, *_: own, known))
        found.masked_fill_(context > step.positions[tokens, None], -torch.inf)
        chosen.append(found.topk(indexer.index_topk).indices)
    return torch.cat(chosen)[None]


@replaces("prepare_indexer_keys", *_FOLDERS)
@replaces("select_indexer_tokens", *_FOLDERS)
def pass_through(calls: LayerCalls, stock: Any, first: Tensor, *_: Any, **__: Any) -> Tensor:
    return first


@replaces("build_attention_mask_from_topk", *_FOLDERS)
def skip_mask(*_: Any, **__: Any) -> CausalMask:
    return CausalMask()


def attend_to_chosen(
    calls: LayerCalls, query: Tensor, key: Tensor, chosen: Tensor, **traits: Any
) -> Tensor:
    """`chosen` holds a row of positions for each token. Those after its own are padding."""
    entries, outputs = calls.store(key, None), []
    for tokens in token_runs(calls, chosen.shape[1] * key.shape[2]):
        keys = gather_known(calls, entries, tokens, chosen[tokens]).float()
        scores = query[tokens].float() @ keys.mT * traits["scale"]
        scores.masked_fill_(
            (chosen[tokens] > calls.step.positions[tokens, None])[:, None], -torch.inf
        )
        outputs.append(scores.softmax(-1) @ keys[..., : traits["value_dim"]])
    return torch.cat(outputs).to(query.dtype)


def gather_known(calls: LayerCalls, entries: Entries, tokens: slice, positions: Tensor) -> Tensor:
    return calls.gather(entries, tokens, positions.minimum(calls.step.positions[tokens, None]))


def token_runs(calls: LayerCalls, size_per_token: int) -> Iterator[slice]:
    count = max(_MOST_GATHERED // size_per_token, 1)
    return (slice(first, first + count) for first in range(0, len(calls.step.positions), count))
