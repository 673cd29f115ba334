"""From a step's logits to its draws and its beams' candidates."""

from itertools import groupby

import numpy as np
from torch import Tensor

from beamwright.decoding.batch import Contexts, Places
from beamwright.decoding.beams import BeamRanking
from beamwright.decoding.observations import top_log_probs
from beamwright.decoding.processors import processors_for
from beamwright.decoding.sampler import Sampler
from beamwright.decoding.speculation.external import judge_given_drafts
from beamwright.decoding.trie_beams import TrieRanking
from beamwright.scheduling.plan import Search, StepResult


class Decoder:
    """Holds the batch's settings as arrays, for as long as the batch stays the same."""

    def __init__(self, places: Places, seeds: np.ndarray, searches: tuple[Search, ...]) -> None:
        self._places, self._num_draws = places, len(seeds)
        self._processors = processors_for(places)
        self._sampler = Sampler(places, seeds) if len(seeds) else None
        self.rankings: list[BeamRanking] = []
        firsts = np.cumsum([len(seeds), *(each.num_beams for each in searches)]).tolist()
        by_first = dict(zip(firsts, searches, strict=False))
        for _, group in groupby(by_first, lambda at: by_first[at].shape(places.settings[at])):
            own = list(group)
            kind = TrieRanking if places.settings[own[0]].trie_on_device else BeamRanking
            self.rankings.append(kind(places, own[0], [by_first[at] for at in own]))
        in_tries = (each.first_places[0] for each in self.rankings if type(each) is TrieRanking)
        self._num_plain = int(next(in_tries, len(places.rows)))
        """The places before the first that searches a trie."""
        self.searches_tries = self._num_plain < len(places.rows)
        plain = places.settings[: self._num_plain]
        self._renormalized = [at for at, each in enumerate(plain) if each.renormalizes]
        fields = [each.sampling for each in places.settings]
        self._num_top = max(each.num_top_log_probs for each in fields)
        self._observes = any(each.sampling.return_log_probs for each in plain)
        self._with_logits = [at for at, each in enumerate(fields) if each.return_generation_logits]
        self._judged = [at for at, each in enumerate(fields) if each.draft_logits is not None]

    def decode(
        self, scores: Tensor, beam_scores: Tensor | None, contexts: Contexts, result: StepResult
    ) -> Tensor | None:
        """Overwrites the logits, fills the result in, and returns the tokens that draws write."""
        kernels, count = self._places.kernels, self._num_draws
        log_probs = kernels.log_softmax(scores) if self._num_top else None
        if log_probs is not None:
            result.top = top_log_probs(kernels, log_probs, self._num_top)
        if self._with_logits:
            copies = scores[self._places.upload(self._with_logits)]
            result.logits = dict(zip(self._with_logits, copies, strict=True))
        if self._renormalized and (masks := contexts.masks):
            own, log_probs = np.isin(masks.places, self._renormalized), None
            kernels.apply_masks(scores, *(self._places.upload(a[own], np.int32) for a in masks[:2]))
        if log_probs is None and self._observes:
            log_probs = kernels.log_softmax(scores[: self._num_plain])
        if beam_scores is not None:
            for ranking in self.rankings:
                ranking.normalize(scores, beam_scores, contexts)
        for processor in self._processors:
            processor.apply(scores, contexts)
        if beam_scores is not None:
            inputs = scores, beam_scores, log_probs, contexts
            result.candidates = [ranking.rank(*inputs) for ranking in self.rankings]
            scores = scores[:count]
        if (sampler := self._sampler) is None:
            return None
        cutoffs = sampler.cutoffs(scores, contexts)
        for place in self._judged:
            settings, position = self._places.settings[place], contexts.most_lengths[place]
            judge_given_drafts(scores[place], cutoffs[place], settings, position)
        result.tokens = sampler.draw(scores, cutoffs, contexts.lengths[:count])
        result.ends = sampler.ends(result.tokens)
        written = contexts.written(slice(count), result.tokens, result.ends)
        if log_probs is not None:
            result.log_probs = log_probs[:count].gather(1, written[:, None])[:, 0]
        return written
