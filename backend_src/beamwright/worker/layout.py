"""All that follows from which rows a step has: kept on the device until the batch changes."""

from collections.abc import Mapping

import numpy as np

from beamwright.decoding.batch import Places
from beamwright.decoding.decoder import Decoder
from beamwright.kernels.interface import Kernels
from beamwright.scheduling.plan import RowSettings, StepPlan
from beamwright.worker.packing import Packing
from beamwright.worker.rows import RowTable
from beamwright.worker.wide_beams import wide_runs


def layout_key(plan: StepPlan) -> tuple:
    arrays = plan.rows.tobytes(), plan.counts.tobytes(), plan.num_draws.tobytes()
    return *arrays, plan.searches, plan.prompt_scores


def _tokens_to_score(settings: list[RowSettings]) -> np.ndarray | None:
    """One catalogue's tokens, if its searches are all that picks in a step and read no others."""
    kinds = set()
    for each in set(settings):
        needs_all = each.sampling.num_top_log_probs or each.sampling.return_generation_logits
        if needs_all or not (each.choices and each.renormalizes and each.trie_on_device):
            return None
        kinds.add((each.choices.trie, each.end_ids))
    if len(kinds) != 1:
        return None
    ((trie, end_ids),) = kinds
    is_few = len(trie.vocabulary) <= settings[0].vocab_size // 4
    return np.union1d(trie.vocabulary, np.fromiter(end_ids, np.int64)) if is_few else None


class Layout:
    def __init__(
        self, plan: StepPlan, table: RowTable, kernels: Kernels, plugins: Mapping, decodes: bool
    ) -> None:
        self.key, self.num_draws = layout_key(plan), int(plan.num_draws.sum())
        picks = plan.count_places()
        self.entries = np.arange(len(picks)).repeat(picks)
        """Each place's entry. This array and the next ones have one value for each place."""
        offsets = np.arange(len(self.entries)) - (picks.cumsum() - picks)[self.entries]
        self.spans = (plan.counts[: len(picks)] - picks + 1)[self.entries] + offsets
        """Its context's length, from its entry's start."""
        rows, firsts = plan.rows[self.entries], plan.counts.cumsum() - plan.counts
        origins = firsts - plan.starts
        scored = [origins[entry] + np.arange(*span) for entry, *span in plan.prompt_scores]
        self.has_prompts = len(rows) < plan.counts.sum() or bool(scored)
        wanted = np.concatenate([firsts[self.entries] + self.spans - 1, *scored])
        runs = list(wide_runs(table, plan.rows, plan.counts, len(plan.num_draws), plan.searches))
        logit_rows = wanted if self.has_prompts else None
        self.packing = Packing(table, plan.rows, plan.counts, logit_rows, runs)
        self.rows, self.device_entries, self.offsets = table.upload([rows, self.entries, offsets])
        draws, drawing = slice(self.num_draws), plan.rows[: len(plan.num_draws)]
        by_draw = [picks[self.entries[draws]] - 1, rows[draws] * table.tokens.shape[1]]
        self.last_offsets, self.bases = table.upload(by_draw)
        self.drawing_rows, self.ones = table.upload([drawing, np.ones_like(drawing)])
        self.has_drafts = self.num_draws > len(drawing)
        settings = [table.settings[row] for row in plan.rows.tolist()]
        entries = zip(range(len(settings)), firsts, settings, strict=True)
        self.with_tables: list[tuple] = [each for each in entries if each[2].has_table]
        self.decoder, self.forking, self.searches = None, [], {}
        self.scored_tokens = None if scored else _tokens_to_score(settings[: len(picks)])
        if not (decodes and len(rows)):
            return
        by_place = [settings[entry] for entry in self.entries.tolist()]
        places = Places(kernels, table.device, by_place, rows, plugins)
        self.decoder = Decoder(places, table.seeds[rows[draws]], plan.searches)
        for index, ranking in enumerate(self.decoder.rankings):
            for at, place in enumerate(ranking.first_places.tolist()):
                self.searches[int(rows[place])] = index, at, place
            if ranking.worker_forks:
                members = [table.rows_by_first[row] for row in rows[ranking.first_places]]
                start = min(len(by_place[place].prompt) for place in ranking.first_places)
                traces = by_place[ranking.first_places[0]].traces_ancestors
                self.forking.append((index, ranking, table.upload(members), start, traces))
