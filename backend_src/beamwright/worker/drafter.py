"""Writes drafts after each row's last token: by lookup, or from a smaller model.

That model's cache is laid out by the served model's block tables. It draws with each row's own
keys, so a sampled draft is right about as often as the two distributions overlap.
"""

import logging

import numpy as np
import torch
from torch import Tensor

from beamwright.decoding.batch import Contexts, Places
from beamwright.decoding.sampler import Sampler
from beamwright.decoding.speculation.ngram import look_up_drafts
from beamwright.scheduling.plan import Array, StepPlan
from beamwright.worker.packing import Packing
from beamwright.worker.rows import RowTable
from beamwright.worker.runner import ModelRunner

logger = logging.getLogger(__name__)


class Drafter:
    def __init__(self, model: ModelRunner | None, table: RowTable, vocab_size: int) -> None:
        self._model, self._table, self._last_token = model, table, vocab_size - 1

    def follow(self, plan: StepPlan, starts: Tensor) -> None:
        """Has the draft model compute what the served one just did, for rows that speculate."""
        if (model := self._model) is None:
            return
        table, stops, no_logits = self._table, plan.starts + plan.counts, np.empty(0, np.int64)
        for row in (context.row for context, _ in plan.imports if table.most_drafts[context.row]):
            length = min(len(table.settings[row].prompt) - 1, model.max_seq_len)
            for start in range(0, length, model.max_num_tokens):
                stop = min(start + model.max_num_tokens, length)
                packing = Packing(table, np.array([row]), np.array([stop - start]), no_logits)
                _run(model, packing, table.upload([start]), stop)
        (own,) = np.nonzero(table.most_drafts[plan.rows] * (stops <= model.max_seq_len))
        if len(own):
            packing = Packing(table, plan.rows[own], plan.counts[own], no_logits)
            _run(model, packing, starts[table.upload(own)], stops[own].max())

    def draft(self, plan: StepPlan, rows: Tensor, wanted: np.ndarray) -> tuple[Tensor, Tensor]:
        """For the rows that drew: their drafts, and how many of those are worth checking."""
        table, bounds = self._table, (plan.starts + plan.counts)[: len(wanted)] + 1
        lengths, count = table.lengths[rows, None], int(wanted.max())
        try:
            if self._model:
                made = np.clip(self._model.max_seq_len - bounds, 0, wanted)
                self._decode(self._model, plan.rows[: len(wanted)], bounds, made)
                drafts, likely = table.tokens[table.draft_entries(rows, count)], table.upload(made)
            else:
                drafts, likely = look_up_drafts(table.tokens[rows, : bounds.max()], lengths, count)
        except Exception:
            # Drafts only save time, and a fault that matters will show in the step itself.
            logger.exception("Drafting failed.")
            drafts, likely = rows.new_zeros(len(rows), count), torch.zeros_like(rows)
        table.put_drafts(rows, drafts := drafts.clamp(max=self._last_token))
        return drafts, likely

    def _decode(self, model: ModelRunner, rows: Array, bounds: Array, made: Array) -> None:
        table = self._table
        for index in range(made.max()):
            if not index or index in made:
                own = rows[made > index]
                places = Places(model.kernels, table.device, [table.settings[r] for r in own], own)
                packing = Packing(table, own, np.ones_like(own), None)
                sampler = Sampler(places, table.seeds[own])
            lengths, most = table.lengths[packing.rows] + index, bounds[made > index] + index
            logits = _run(model, packing, lengths - 1, most.max())
            contexts = Contexts(table.tokens, packing.rows, lengths, most, {})
            picks = sampler.draw(logits, sampler.cutoffs(logits, contexts), lengths)
            table.tokens[packing.rows, lengths] = picks.clamp(min=0)


def _run(model: ModelRunner, packing: Packing, starts: Tensor, longest: int) -> Tensor:
    step = packing.inputs(starts, int(longest))
    step.token_ids, step.adapter_ids = step.token_ids.clamp(max=model.vocab_size - 1), None
    return model.forward(step)
