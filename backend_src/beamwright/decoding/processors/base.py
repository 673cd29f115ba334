"""What every processor offers, and what several of them need."""

from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from beamwright.decoding.batch import Contexts, Places
from beamwright.scheduling.plan import RowSettings
from beamwright.text.tokenizer import Tokenizer

_HASH_BASE = 0x9E3779B97F4A7C15


class Processor(Protocol):
    @staticmethod
    def prepare(settings: RowSettings, tokenizer: Tokenizer) -> Any:
        """Once a request, on its caller's thread: plain values, or None if it has no use for it."""

    def __init__(self, places: Places, users: list[int], prepared: list[Any]) -> None:
        """Called when the batch changes. `users` are the places that prepared something."""

    def apply(self, scores: Tensor, contexts: Contexts) -> None:
        """Called each step. Edits the scores in place, and must not wait for the device."""


def ban(scores: Tensor, places: Tensor, tokens: Tensor, is_banned: Tensor) -> None:
    """The three broadcast. A prompt table's id has no score to ban."""
    vocab_size = scores.shape[1]
    ceilings = torch.where(is_banned & (tokens < vocab_size), -torch.inf, torch.inf)
    entries = places * vocab_size + tokens.clamp(max=vocab_size - 1)
    scores.view(-1).scatter_reduce_(0, entries.flatten(), ceilings.flatten(), "amin")


@cache
def hash_weights(count: int) -> np.ndarray:
    """Runs of tokens are compared by their weighted sums in 64 bits, at any length in one step."""
    return np.full(count, _HASH_BASE, np.uint64).cumprod().view(np.int64)
