"""Whisper's timestamps: one opens the text, they come in pairs, and they never go back."""

import torch
from torch import Tensor

from beamwright.decoding.batch import Contexts, Places
from beamwright.scheduling.plan import RowSettings
from beamwright.text.tokenizer import Tokenizer


class Timestamps:
    @staticmethod
    def prepare(settings: RowSettings, tokenizer: Tokenizer) -> tuple | None:
        return settings.timestamps and (len(settings.prompt), settings.timestamps)

    def __init__(self, places: Places, users: list[int], prepared: list[tuple]) -> None:
        starts, (self._rules, *_) = zip(*prepared, strict=True)
        self._users, self._starts = places.upload(users), places.upload(starts)[:, None]
        self._covers_all = len(users) == len(places.rows)
        self._ids = places.upload(range(self._rules.first_id, places.settings[0].vocab_size))

    def apply(self, scores: Tensor, contexts: Contexts) -> None:
        end_id, first_id, last_opening_id = self._rules
        tokens, lengths = contexts.of(self._users)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        is_stamp = (tokens >= first_id) & (positions >= self._starts) & (positions < lengths)
        written, follows_stamp = lengths - self._starts, is_stamp.gather(1, lengths - 1)
        is_paired = (written < 2) | is_stamp.gather(1, (lengths - 2).clamp(min=0))
        is_first, must_pair = written == 0, follows_stamp & ~is_paired
        # The next segment may start where this one ended, but none may be empty.
        earliest = (tokens * is_stamp).amax(1, keepdim=True) + ~must_pair
        is_late = is_first & (self._ids > last_opening_id)
        own = scores if self._covers_all else scores[self._users]
        text, marks, stamps = own[:, :end_id], own[:, end_id:first_id], own[:, first_id:]
        stamps.masked_fill_(
            (self._ids < earliest) | is_late | follows_stamp & is_paired, -torch.inf
        )
        marks[:, -1] = -torch.inf  # <|notimestamps|>
        best = text.amax(1, keepdim=True).masked_fill_(must_pair, -torch.inf)
        best = torch.maximum(best, marks.amax(1, keepdim=True))
        # Timestamps share their probability, so together they are set against the best text.
        must_stamp = is_first | (stamps.logsumexp(1, keepdim=True) > best)
        text.clamp_(max=torch.where(must_stamp | must_pair, -torch.inf, torch.inf))
        marks.masked_fill_(must_stamp, -torch.inf)
        if not self._covers_all:
            scores[self._users] = own
