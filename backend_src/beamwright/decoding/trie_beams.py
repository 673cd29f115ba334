"""Beams in a trie, on the device: each holds a node, and its candidates are a gather."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from beamwright.constraints.choices.trie import HAS_CHILDREN, IS_ITEM, Trie
from beamwright.decoding.batch import Contexts, Places
from beamwright.decoding.beams import BeamRanking
from beamwright.kernels.transfers import upload
from beamwright.scheduling.plan import Candidates, Search

_DEVICE_TRIES: WeakKeyDictionary[Trie, list[Tensor]] = WeakKeyDictionary()


class _Offers(NamedTuple):
    """`[searches, slots]`: each beam's children, and then its end tokens if it holds an item.

    Spare slots repeat the entries of real ones.
    """

    beams: Tensor
    tokens: Tensor
    nodes: Tensor
    flags: Tensor
    ends: Tensor
    is_allowed: Tensor
    entries: Tensor
    """Indices into the scores of all these searches' beams."""


class TrieRanking(BeamRanking):
    """Ranks searches that share a trie, reading only the scores of tokens that it allows."""

    def __init__(self, places: Places, first: int, searches: list[Search]) -> None:
        super().__init__(places, first, searches)
        settings = self._settings
        choices = [each.choices for each in settings if each.choices]
        self._trie, self._device = choices[0].trie, places.device
        self._first_child, self._tokens, self._flags = _on_device(self._trie, places.device)
        self._renormalizes = settings[0].renormalizes
        self._sizes = [search.num_beams for search in searches]
        self._prompt_lengths = [len(each.prompt) for each in settings]
        end_ids = np.array([sorted(each.end_ids) for each in settings], np.int64)
        self._end_ids = places.upload(end_ids.repeat(self._sizes, 0))
        self._groups = places.upload(range(len(searches) + 1), np.int32)
        # Each search numbers the nodes in a range of its own, so that one lookup serves all.
        bases = np.arange(len(searches)) * len(self._trie.tokens)
        self._bases, self._beam_bases = map(places.upload, (bases, bases.repeat(self._sizes)))
        changed = [own.changed_nodes + at for own, at in zip(choices, bases[:, None], strict=True)]
        self._changed_nodes = places.upload(np.concatenate(changed))
        changed_flags = np.concatenate([own.changed_flags for own in choices])
        self._changed_flags = places.upload(changed_flags, np.uint8)

    def normalize(self, scores: Tensor, beam_scores: Tensor, contexts: Contexts) -> None:
        own = scores[self._span]
        self._offers = offers = self._gather_offers(own.shape[1], beam_scores, contexts)
        if not self._renormalizes:
            self._log_probs = self._kernels.log_softmax(own, own).take(offers.entries)
            return
        logits, beams = own.take(offers.entries), offers.beams.flatten()
        allowed = logits.where(offers.is_allowed, -torch.inf).flatten()
        peaks = own.new_full((len(own),), -torch.inf).scatter_reduce_(0, beams, allowed, "amax")
        shifted = logits - peaks.take(offers.beams)
        masses = shifted.exp().where(offers.is_allowed, 0).flatten().double()
        totals = masses.new_zeros(len(own)).index_add_(0, beams, masses)
        self._log_probs = shifted - totals.log().float().take(offers.beams)
        own.put_(offers.entries, self._log_probs)

    def rank(
        self, scores: Tensor, beam_scores: Tensor, log_probs: Tensor | None, contexts: Contexts
    ) -> Candidates:
        own, offers, sums = scores[self._span], self._offers, beam_scores[self._span]
        is_allowed, edited = offers.is_allowed, own.take(offers.entries)
        if self._end_ids.shape[1] > 1:
            likeliest = own.gather(1, self._end_ids).argmax(1, keepdim=True)
            is_likeliest = offers.tokens == self._end_ids.gather(1, likeliest).take(offers.beams)
            is_allowed = is_allowed & (is_likeliest | ~offers.ends)
        totals = edited + (sums + self._bonuses).float().take(offers.beams)
        is_broken = self._log_probs.isnan()
        totals = totals.masked_fill_(is_broken, torch.inf).where(is_allowed, -torch.inf)
        no_offsets = totals.new_zeros(len(totals))
        best, found = self._kernels.top_candidates(totals, no_offsets, self._groups, self._count)
        slots, exists = found.clamp(min=0), found >= 0
        beams, tokens, nodes, flags, ends, edited, own_log_probs = (
            each.gather(1, slots) for each in (*offers[:5], edited, self._log_probs)
        )
        if self._end_ids.shape[1]:
            goes_on, finishes = ~ends, ends
        else:
            goes_on, finishes = (flags & HAS_CHILDREN) > 0, (flags & IS_ITEM) > 0
        return Candidates(
            parents=(beams - self._starts[:-1, None]) * exists,
            tokens=tokens,
            sums=(sums.take(beams) + edited).where(best.isfinite(), best),
            ends=ends,
            goes_on=goes_on & exists,
            finishes=finishes & exists,
            log_probs=own_log_probs,
            nodes=nodes,
        )

    def _gather_offers(self, vocab_size: int, beam_scores: Tensor, contexts: Contexts) -> _Offers:
        assert contexts.nodes is not None
        nodes, num_ends = contexts.nodes[self._span], self._end_ids.shape[1]
        child_stops = self._first_child.take(nodes + 1)
        num_endings = (self._flags_of(nodes, self._beam_bases) & IS_ITEM).long() * num_ends
        counts = child_stops - self._first_child.take(nodes) + num_endings
        stops = (counts * (beam_scores[self._span] > -torch.inf)).cumsum(0)
        bounds = torch.cat([stops.new_zeros(1), stops])[self._starts]
        slots = bounds[:-1, None] + torch.arange(self._count_slots(contexts), device=self._device)
        is_real, slots = slots < bounds[1:, None], torch.minimum(slots, stops[-1] - 1)
        beams = torch.searchsorted(stops, slots, right=True).clamp_(max=len(stops) - 1)
        past_children = slots - (stops - num_endings).take(beams)
        children = (child_stops.take(beams) + past_children).clamp_(0, len(self._tokens) - 1)
        tokens, ends = self._tokens.take(children).long(), past_children >= 0
        if num_ends:
            end_ids = self._end_ids.take(beams * num_ends + past_children.clamp_(0, num_ends - 1))
            tokens = end_ids.where(ends, tokens)
        flags = self._flags_of(children, self._bases[:, None])
        is_allowed = is_real & (ends | (flags > 0))
        return _Offers(
            beams, tokens, children, flags, ends, is_allowed, beams * vocab_size + tokens
        )

    def _count_slots(self, contexts: Contexts) -> int:
        """An upper bound, since only the device knows the nodes."""
        depths = contexts.most_lengths[self.first_places] - self._prompt_lengths
        return max(
            self._trie.most_children(depth, size) + size * max(self._end_ids.shape[1], 1)
            for depth, size in zip(depths.tolist(), self._sizes, strict=True)
        )

    def _flags_of(self, nodes: Tensor, bases: Tensor) -> Tensor:
        flags, changed = self._flags.take(nodes), self._changed_nodes
        if not len(changed):
            return flags
        keys = nodes + bases
        found = torch.searchsorted(changed, keys).clamp_(max=len(changed) - 1)
        return self._changed_flags.take(found).where(changed.take(found) == keys, flags)


def _on_device(trie: Trie, device: torch.device) -> list[Tensor]:
    """Copied once, for as long as the trie lives. A CPU shares its memory."""
    if trie not in _DEVICE_TRIES:
        arrays = trie.first_child, trie.tokens, trie.flags
        _DEVICE_TRIES[trie] = [
            torch.from_numpy(each)
            if device.type == "cpu"
            else upload(each, each.dtype.type, device)
            for each in arrays
        ]
    return _DEVICE_TRIES[trie]
