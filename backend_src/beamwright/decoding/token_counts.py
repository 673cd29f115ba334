"""The distinct tokens a sequence has seen, for the penalties."""

import copy
from array import array
from typing import Self

import numpy as np


class TokenCounts:
    """A token seen only in the ignored start of the prompt is listed, with a count of 0."""

    def __init__(self, prompt: array, ignore_length: int, vocab_size: int) -> None:
        distinct, indices = np.unique(np.array(prompt), return_inverse=True)
        counts = np.bincount(indices[ignore_length:], minlength=len(distinct))
        has_logit = distinct < vocab_size
        self.tokens = array("i", distinct[has_logit].tolist())
        self.counts = array("i", counts[has_logit].tolist())
        self._index_of = {token: index for index, token in enumerate(self.tokens)}

    def add(self, token: int) -> None:
        index = self._index_of.setdefault(token, len(self.tokens))
        if index == len(self.tokens):
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[index] += 1

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork.tokens, fork.counts = self.tokens[:], self.counts[:]
        fork._index_of = self._index_of.copy()
        return fork
