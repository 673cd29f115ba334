"""Greedy and sampled picks for the first places of a step."""

import numpy as np
import torch
from torch import Tensor

from beamwright.decoding.batch import Contexts, Places
from beamwright.kernels.interface import BROKEN_LOGITS, NO_LEGAL_TOKEN
from beamwright.kernels.reference.noise import draw_keys


class Sampler:
    def __init__(self, places: Places, seeds: np.ndarray) -> None:
        """Samples one place for each seed. The seeds have been through `mix_seed`."""
        settings, self._kernels = places.settings[: len(seeds)], places.kernels
        fields = [each.sampling for each in settings]
        temperatures = [0 if each.is_greedy else each.temperature or 1 for each in fields]
        self._count, self._is_greedy = len(seeds), not any(temperatures)
        self.temperature, self.seeds = places.upload(temperatures, np.float32), places.upload(seeds)
        most_ends = max(len(each.end_ids) for each in settings)
        endings = np.full((len(seeds), 2 + most_ends), NO_LEGAL_TOKEN)
        endings[:, 0] = BROKEN_LOGITS
        for row, each in zip(endings, settings, strict=True):
            row[2 : 2 + len(each.end_ids)] = tuple(each.end_ids)
        self._endings, self._decay = places.upload(endings), None
        if self._is_greedy:
            return
        top_p = [each.top_p or 1 for each in fields]
        self._top_k = places.upload([max(each.top_k, 0) for each in fields], np.int32)
        self._top_p, self._min_p = places.upload([top_p, [f.min_p for f in fields]], np.float32)
        if any(f.top_p_decay < 1 or f.top_p_min > p for f, p in zip(fields, top_p, strict=True)):
            decays = np.array([(f.top_p_decay, f.top_p_min, f.top_p_reset_ids) for f in fields]).T
            self._decay = places.upload([*decays, [len(s.prompt) for s in settings]], np.float64)

    def cutoffs(self, scores: Tensor, contexts: Contexts) -> Tensor:
        if self._is_greedy:
            return self.temperature
        top_p = self._top_p if self._decay is None else self._decayed_top_p(contexts, self._decay)
        return self._kernels.find_cutoffs(scores, self.temperature, self._top_k, top_p, self._min_p)

    def draw(self, scores: Tensor, cutoffs: Tensor, positions: Tensor) -> Tensor:
        keys = self.seeds if self._is_greedy else draw_keys(self.seeds, positions)
        return self._kernels.draw(scores, self.temperature, cutoffs, keys)

    def ends(self, picks: Tensor) -> Tensor:
        """Whether each is an end token or a fault."""
        return (self._endings == picks.unsqueeze(1)).any(1)

    def _decayed_top_p(self, contexts: Contexts, settings: Tensor) -> Tensor:
        decay, floor, reset_id, start = settings
        tokens, lengths = contexts.of(slice(self._count))
        after = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        last_reset = (after * ((tokens == reset_id[:, None]) & (after <= lengths))).amax(1)
        steps = lengths[:, 0] - torch.maximum(last_reset, start)
        decayed = torch.maximum(self._top_p * decay**steps, floor)
        return torch.where(steps > 0, decayed.float(), self._top_p)
