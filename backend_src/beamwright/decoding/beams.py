"""The device's half of beam search: ranking candidates, and keeping the best that go on."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from beamwright.decoding.batch import Contexts, Places
from beamwright.scheduling.plan import Candidates, Children, Search


class BeamRanking:
    """Ranks the candidates of searches of one shape, whose places run from `first` on."""

    def __init__(self, places: Places, first: int, searches: list[Search]) -> None:
        sizes = [search.num_beams for search in searches]
        starts = np.cumsum([0, *sizes])
        self.first_places, self.worker_forks = first + starts[:-1], searches[0].worker_forks
        settings = [places.settings[place] for place in self.first_places]
        self._kernels, self._span = places.kernels, slice(first, first + starts[-1])
        self._width, self._widest = searches[0].width, settings[0].sampling.widest_beam
        # Enough to fill the next step even if every beam offers every end token.
        self._count = max(2, 1 + len(settings[0].end_ids)) * self._width
        self._starts = places.upload(starts, np.int32)
        self._ranks = places.upload(range(self._count))
        self._first_places = places.upload(self.first_places)[:, None]
        rates = np.repeat([each.sampling.beam_search_diversity_rate for each in settings], sizes)
        beam_ranks = np.arange(starts[-1]) - starts[:-1].repeat(sizes)
        self._bonuses = places.upload(rates * beam_ranks, np.float64)
        self._places, self._settings = places, settings

    @cached_property
    def _is_end(self) -> Tensor:
        is_end = np.zeros((len(self._settings), self._settings[0].vocab_size), np.bool_)
        for row, each in zip(is_end, self._settings, strict=True):
            row[list(each.end_ids)] = True
        return self._places.upload(is_end, np.bool_)

    def normalize(self, scores: Tensor, beam_scores: Tensor, contexts: Contexts) -> None:
        """Turns its beams' logits into log-probabilities, before the processors edit them."""
        own = scores[self._span]
        self._is_broken = self._kernels.log_softmax(own, own)[:, 0].isnan()

    def rank(
        self, scores: Tensor, beam_scores: Tensor, log_probs: Tensor | None, contexts: Contexts
    ) -> Candidates:
        """The three tensors cover all the step's places."""
        vocab_size, own = scores.shape[1], scores[self._span]
        own[:, 0].masked_fill_(self._is_broken, torch.inf)
        offsets = (beam_scores[self._span] + self._bonuses).float()
        _, found = self._kernels.top_candidates(own, offsets, self._starts, self._count)
        indices = found.clamp(min=0)
        parents, tokens = indices // vocab_size, indices % vocab_size
        places = self._first_places + parents
        # Summed afresh, since the ranking's sums have the diversity term in them.
        sums = beam_scores.take(places) + scores.take(places * vocab_size + tokens)
        ends = self._is_end.gather(1, tokens)
        if log_probs is not None:
            log_probs = log_probs[places, contexts.written(places, tokens, ends)]
        sums = sums.where(exists := found >= 0, -torch.inf)
        return Candidates(parents, tokens, sums, ends, exists & ~ends, exists & ends, log_probs)

    def select(self, candidates: Candidates) -> Children:
        goes_on = candidates.goes_on
        counted = goes_on.cumsum(1)
        targets = torch.where(goes_on & (counted <= self._width), counted - 1, self._widest)
        chosen = counted.new_full((len(counted), self._widest + 1), -1)
        chosen = chosen.scatter_(1, targets, self._ranks.expand_as(targets))[:, :-1]
        ranks = chosen.clamp(min=0)
        parents, tokens, sums = (each.gather(1, ranks) for each in candidates[:3])
        nodes = None if candidates.nodes is None else candidates.nodes.gather(1, ranks)
        return Children(parents, tokens, sums.where(chosen >= 0, -torch.inf), nodes)
