"""Gives stock modules the two things of a step that their arguments cannot carry."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from beamwright.models.step_inputs import Given, put_given
from beamwright.models.support import short_rope_length


class TokenHooks:
    def __init__(self, model: Any) -> None:
        self._embedding = model.get_input_embeddings()
        self._rotaries = [
            part
            for part in model.modules()
            if type(part).__name__.endswith("RotaryEmbedding")
            and short_rope_length(getattr(part, "config", None))
        ]

    @contextmanager
    def applying(self, given: Given, has_long_rope: Tensor | None) -> Iterator[None]:
        """The arguments mean what their namesakes in `StepInputs` do."""
        with ExitStack() as hooks:
            if given:
                put = self._embedding.register_forward_hook(
                    lambda _, __, rows: put_given(rows, given)
                )
                hooks.enter_context(put)
            for rotary in self._rotaries if has_long_rope is not None else ():
                choose = partial(_choose_rope, has_long_rope)
                hooks.enter_context(rotary.register_forward_hook(choose, with_kwargs=True))
            yield


def both_ropes(rotary: Any, like: Tensor, position_ids: Tensor, *rest: Any, **named: Any) -> Any:
    """LongRoPE's short and long (cosines, sines). Its module picks by the batch's last position."""
    edge = short_rope_length(rotary.config)
    short = rotary.forward(like, position_ids.clamp(max=edge - 1), *rest, **named)
    past_edge = nn.functional.pad(position_ids, (0, 1), value=edge)
    return short, [part[..., :-1, :] for part in rotary.forward(like, past_edge, *rest, **named)]


def _choose_rope(is_long: Any, rotary: nn.Module, arguments: Any, named: Any, _: Any) -> Any:
    short, long = both_ropes(rotary, *arguments, **named)
    return tuple(torch.where(is_long[:, None], *pair) for pair in zip(long, short, strict=True))
