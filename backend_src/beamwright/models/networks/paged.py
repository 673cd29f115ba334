"""The general path: transformers' own modules, over the paged cache."""

import inspect
from typing import Any

from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from beamwright.kernels.collectives import ALONE, Ranks
from beamwright.kernels.interface import ModelKernels
from beamwright.models.caches.paged import PagedCache
from beamwright.models.families.latent import attend_to_latents
from beamwright.models.layer_calls import LayerCalls, running_calls
from beamwright.models.networks.hooks import TokenHooks
from beamwright.models.step_inputs import StepInputs
from beamwright.models.support import without_warnings

_IMPLEMENTATION = "beamwright"
_POSITION_ARGUMENTS = ("position_ids", "cache_position")


class PagedNetwork:
    def __init__(
        self, model: Any, kernels: ModelKernels, vocab_size: int, ranks: Ranks = ALONE
    ) -> None:
        AttentionInterface.register(_IMPLEMENTATION, attend)
        set_attention(model, _IMPLEMENTATION)
        self._model, self._kernels, self._vocab_size = model, kernels, vocab_size
        self._hooks, self._ranks = TokenHooks(model), ranks
        for part in model.modules():
            if isinstance(part, PreTrainedModel):
                # It looks for the padding token on the host.
                vars(part)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def __call__(self, step: StepInputs, cache: PagedCache) -> Tensor:
        return self.run(LayerCalls(self._kernels, step, cache.attention, cache.states, self._ranks))

    def run(self, calls: LayerCalls) -> Tensor:
        step, rows = calls.step, calls.step.logit_rows
        kept = {"logits_to_keep": rows} if self._keeps_logits and rows is not None else {}
        with calls.running(), self._hooks.applying(step.given_embeddings, step.has_long_rope):
            # The wrapper is called, not its head, since some models scale their logits there.
            logits = self._model(
                input_ids=step.ids_within(self._vocab_size)[None],
                position_ids=step.positions[None],
                use_cache=False,
                return_dict=True,
                **kept,
            ).logits[0, :, : self._vocab_size]
        return (logits if kept or rows is None else logits[rows]).float().contiguous()


@without_warnings()
def set_attention(model: Any, implementation: str) -> None:
    if model._can_set_attn_implementation():
        model.set_attn_implementation(implementation)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    slopes: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface. Its tensors are `[1, heads, tokens, head_dim]`."""
    calls = running_calls.get()
    assert calls
    is_latent = hasattr(module, "expand_kv")
    for name, given in (others if is_latent else {**others, "indices": indices}).items():
        if isinstance(given, Tensor) and name not in _POSITION_ARGUMENTS:
            raise ValueError(f"its attention takes {name}")
    traits = {"mask": attention_mask, "softcap": float(softcap or 0), "sinks": s_aux}
    traits |= {"scale": float(scaling or query.shape[3] ** -0.5), "slopes": slopes}
    traits["has_own_heads"] = hasattr(module, "has_own_heads")
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    if is_latent:
        return attend_to_latents(calls, module, query, key, indices, **traits)[None], None
    return calls.attend(query, key, value, **traits)[None], None
