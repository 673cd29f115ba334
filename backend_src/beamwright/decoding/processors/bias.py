"""Every kind of bias, as distinct tokens with their summed values."""

import numpy as np
from torch import Tensor

from beamwright.decoding.batch import Contexts, Places
from beamwright.field_checks import check_token_ids
from beamwright.scheduling.plan import RowSettings
from beamwright.text.tokenizer import Tokenizer


class Bias:
    @staticmethod
    def prepare(settings: RowSettings, tokenizer: Tokenizer) -> tuple | None:
        sampling, parts = settings.sampling, []
        if sampling.embedding_bias is not None:
            parts.append((np.arange(settings.vocab_size), sampling.embedding_bias))
        if sampling.logit_bias_ids is not None and sampling.logit_bias_values is not None:
            parts.append((sampling.logit_bias_ids, sampling.logit_bias_values))
        if (weights := sampling.embedding_bias_weights) is not None:
            words = tokenizer.encode_words(sampling.embedding_bias_words)
            for word, weight in zip(words, weights, strict=True):
                tokens = np.unique(np.array(word, np.int64))
                check_token_ids("embedding_bias_words", tokens, settings.vocab_size)
                parts.append((tokens, weight))
        if sampling.allowed_token_ids is not None:
            is_banned = np.ones(settings.vocab_size, bool)
            is_banned[sampling.allowed_token_ids] = False
            if is_banned.any():
                parts.append((np.flatnonzero(is_banned), np.array(-np.inf)))
        if not parts:
            return None
        total = np.zeros(settings.vocab_size)
        for tokens, values in parts:
            np.add.at(total, tokens, values)
        with np.errstate(over="ignore"):
            return np.flatnonzero(total), total[total != 0].astype(np.float32)

    def __init__(self, places: Places, users: list[int], prepared: list[tuple]) -> None:
        tokens, values = zip(*prepared, strict=True)
        entries = (each.int() for each in places.spread(users, tokens))
        self._entries = (*entries, places.upload(np.concatenate(values), np.float32))
        self._kernels = places.kernels

    def apply(self, scores: Tensor, contexts: Contexts) -> None:
        self._kernels.add_bias(scores, *self._entries)
