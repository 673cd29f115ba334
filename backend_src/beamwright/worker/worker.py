"""Takes plans and gives results. It advances its rows itself, so that the host can plan ahead."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from beamwright.decoding.batch import Contexts
from beamwright.decoding.observations import score_prompt
from beamwright.engine_config import BLOCK_SIZE, EngineConfig
from beamwright.kernels.collectives import ALONE, Ranks
from beamwright.kernels.transfers import Download
from beamwright.scheduling.plan import Children, Join, Masks, RowSettings, StepPlan, StepResult
from beamwright.worker.drafter import Drafter
from beamwright.worker.layout import Layout, layout_key
from beamwright.worker.rows import RowTable
from beamwright.worker.runner import ModelRunner
from beamwright.worker.sources import encoder_step
from beamwright.worker.startup.decoding_warm_up import warm_up_decoding
from beamwright.worker.startup.loading import load_runners
from beamwright.worker.startup.user_processors import load_user_processors


class Fork(NamedTuple):
    """The arguments of `RowTable.fork`."""

    rows: Tensor
    children: Children
    span: slice
    traces_ancestors: bool


class Draws(NamedTuple):
    entries: Tensor
    """For each draw: where in the table's tokens `written` goes."""
    written: Tensor
    rows: Tensor
    gains: Tensor
    """For each of `rows`: how many tokens it moves on."""
    drafts: Tensor | None = None


class Picks(NamedTuple):
    """What a step chose: all that it takes to move the rows on."""

    forks: list[Fork]
    draws: Draws | None


class Worker:
    """Neither `forward` nor `sample` waits for the device. If one raises, the step may be planned
    again, unless `is_intact` has turned false: then the rows are no longer what the host believes.
    """

    def __init__(self, config: EngineConfig, ranks: Ranks = ALONE) -> None:
        self._ranks = ranks
        self._user_processors = load_user_processors(config.logits_processors)
        self.runner, draft_runner = load_runners(config, ranks)
        sizes = self.runner.spec, config.max_batch_size, self.runner.max_seq_len
        self.table = RowTable(*sizes, self.runner.device)
        self._caches = [each.cache for each in (self.runner, draft_runner) if each]
        self._draft_runner = draft_runner
        self._drafter = Drafter(draft_runner, self.table, self.runner.vocab_size)
        warm_up_decoding(self.runner.kernels, self.runner.vocab_size, self.runner.device)
        ranks.wait_for_all(self.runner.device)
        self._layout: Layout | None = None
        self.is_intact = True

    @property
    def fault(self) -> str | None:
        """Why no step can run any more, if that was found outside a step. Any thread may ask."""
        return None

    def close(self, is_clean: bool) -> None:
        """Ends what it runs besides this thread."""

    def update_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        self.runner.model.weights.update(state_dict)

    def forward(self, plan: StepPlan) -> None:
        runner, table = self.runner, self.table
        if (
            plan.joins
            or plan.leaves
            or plan.forks
            or plan.grants
            or plan.block_copies
            or plan.state_copies
        ):
            self._update_rows(plan)
            if fresh := [join for join in plan.joins if join.must_encode]:
                self._encode(runner, fresh)
                speculating = [join for join in fresh if join.settings.most_drafts]
                if speculating and self._draft_runner:
                    self._encode(self._draft_runner, speculating)
        layout = self._layout
        if layout is None or layout.key != layout_key(plan):
            decoding = self._user_processors, not self._ranks.rank
            layout = self._layout = Layout(plan, table, runner.kernels, *decoding)
        lengths = table.lengths.take(layout.packing.rows)
        starts = lengths - 1
        if layout.has_prompts:
            starts = torch.minimum(starts, table.upload(plan.starts))
        step = layout.packing.inputs(starts, int((plan.starts + plan.counts).max()))
        step.scored_tokens = layout.scored_tokens
        if layout.with_tables:
            step.given_embeddings = tuple(self._given_embeddings(plan, layout))
        logits = runner.forward(step)
        exports = {
            row: [self._ranks.concatenate(own, 0) for own in runner.cache.read(blocks, slots)]
            for row, blocks, slots in plan.exports
        }
        self._step = plan, layout, lengths, logits, exports
        self._drafter.follow(plan, starts)

    def sample(self, masks: Masks | None) -> Download[StepResult]:
        plan, layout, lengths, logits, exports = self._step
        del self._step
        table, written = self.table, None
        result = StepResult(searches=layout.searches, exports=exports)
        if layout.has_prompts:
            self._score_prompts(plan, logits[len(layout.entries) :], result)
            logits = logits[: len(layout.entries)]
        if layout.decoder:
            if layout.has_prompts or layout.has_drafts:
                lengths = lengths.take(layout.device_entries) + layout.offsets
            bounds = plan.starts[layout.entries] + layout.spans
            contexts = Contexts(table.tokens, layout.rows, lengths, bounds, result.errors, masks)
            if layout.decoder.searches_tries:
                contexts.nodes = table.nodes.take(layout.rows)
            beam_scores = table.beam_scores.take(layout.rows) if plan.searches else None
            written = layout.decoder.decode(logits, beam_scores, contexts, result)
        self.is_intact = False
        forks = self._choose_forks(plan, layout, result) if plan.searches else []
        draws = None if written is None else self._settle_draws(layout, lengths, written, result)
        self.advance(Picks(forks, draws))
        if draws and plan.next_drafts is not None and plan.next_drafts.any():
            drafted = self._drafter.draft(plan, draws.rows, plan.next_drafts)
            result.drafts, result.num_likely_drafts = drafted
            draws = draws._replace(drafts=result.drafts)
        self.picks = Picks(forks, draws)
        download = Download(result, table.device)
        self.is_intact = True
        return download

    def advance(self, picks: Picks) -> None:
        """Part of `sample`. A rank that does not sample is given the first rank's picks."""
        for fork in picks.forks:
            self._fork(*fork)
        if draws := picks.draws:
            self.table.tokens.put_(draws.entries, draws.written)
            self.table.lengths.put_(draws.rows, draws.gains, accumulate=True)
            if draws.drafts is not None:
                self.table.put_drafts(draws.rows, draws.drafts)

    def _update_rows(self, plan: StepPlan) -> None:
        self.is_intact, table = False, self.table
        for row in plan.leaves:
            del table.settings[row]
            self.runner.cache.release_states(table.granted_slots.pop(row, ()))
        for join in plan.joins:
            table.join(join)
            self._layout = None
        for row, chosen in plan.forks:
            self._fork_as_told(row, chosen, int(plan.starts[plan.rows == row][0]))
        for grants in plan.grants:
            table.grant(grants)
        for (_, blocks, slots), contents in plan.imports:
            own = [each.tensor_split(self._ranks.size)[self._ranks.rank] for each in contents]
            self.runner.cache.write(blocks, slots, own)
        for cache in self._caches:
            if plan.block_copies:
                cache.copy_blocks(table.upload(plan.block_copies))
            if plan.state_copies:
                cache.copy_states(table.upload(plan.state_copies))
        self.is_intact = True

    def _encode(self, runner: ModelRunner, joins: list[Join]) -> None:
        settings = [join.settings for join in joins]
        sources = [each.source for each in settings if each.source]
        step = encoder_step(sources, [join.source_blocks for join in joins], runner.device)
        lengths, given = np.array([source.length for source in sources]), list[tuple]()
        if runner is self.runner:
            if any(adapter_ids := [each.adapter_id for each in settings]):
                step.adapter_ids = self.table.upload(np.repeat(adapter_ids, lengths), np.int32)
            for each, source, stop in zip(settings, sources, lengths.cumsum(), strict=True):
                given += self._rows_of_table(each, source.inputs, stop - source.length)
            step.given_embeddings = given
        else:
            step.token_ids = step.token_ids.clamp(max=runner.vocab_size - 1)
        runner.encode(step)

    def _given_embeddings(self, plan: StepPlan, layout: Layout) -> Iterator[tuple[Tensor, Tensor]]:
        for entry, first, settings in layout.with_tables:
            token_ids = settings.prompt[plan.starts[entry] :][: plan.counts[entry]]
            yield from self._rows_of_table(settings, token_ids, first)

    def _rows_of_table(
        self, settings: RowSettings, token_ids: np.ndarray, first: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For tokens that stand in a step from `first` on."""
        rows, ids = settings.sampling.prompt_embedding_table, token_ids - settings.vocab_size
        if rows is not None and len(virtual := (ids >= 0).nonzero()[0]):
            embeddings = self.table.upload(rows[ids[virtual]], np.float32)
            yield self.table.upload(first + virtual), embeddings

    def _score_prompts(self, plan: StepPlan, logits: Tensor, result: StepResult) -> None:
        for entry, start, stop in plan.prompt_scores:
            row, own, logits = int(plan.rows[entry]), logits[: stop - start], logits[stop - start :]
            parts = score_prompt(self.runner.kernels, self.table.settings[row], start, own)
            result.prompt_scores[row] = stop, parts

    def _settle_draws(
        self, layout: Layout, lengths: Tensor, written: Tensor, result: StepResult
    ) -> Draws:
        """Every draw is written, and each row moves past the drafts that it confirmed."""
        table, count = self.table, layout.num_draws
        entries, gains = layout.bases + lengths[:count], layout.ones
        if layout.has_drafts:
            drafts = table.tokens.take(entries)
            is_right = (result.tokens == drafts) & (written == drafts)
            reached = torch.where(is_right, layout.last_offsets, layout.offsets[:count]) + 1
            owners = layout.device_entries[:count]
            gains = gains.scatter_reduce(0, owners, reached, "amin", include_self=False)
            result.num_new = gains
        return Draws(entries, written, layout.drawing_rows, gains)

    def _choose_forks(self, plan: StepPlan, layout: Layout, result: StepResult) -> list[Fork]:
        table, entry = self.table, len(plan.num_draws)
        for search in plan.searches:
            column, offset = divmod(int(plan.starts[entry]), BLOCK_SIZE)
            settings = table.settings[plan.rows[entry]]
            starts_block = not offset and plan.starts[entry] >= len(settings.prompt)
            if starts_block and not settings.traces_ancestors:
                rows = layout.packing.rows[entry : entry + search.num_beams]
                result.beam_blocks[int(plan.rows[entry])] = table.blocks[:, rows, :column]
            entry += search.num_beams
        longest = int((plan.starts + plan.counts)[len(plan.num_draws) : entry].max())
        return [
            Fork(rows, ranking.select(result.candidates[index]), slice(start, longest), traces)
            for index, ranking, rows, start, traces in layout.forking
        ]

    def _fork_as_told(self, row: int, chosen: Children, length: int) -> None:
        table, rows = self.table, self.table.rows_by_first[row]
        padded = np.full((3, 1, len(rows)), [[[0]], [[0]], [[-np.inf]]])
        padded[:, 0, : len(chosen.parents)] = chosen[:3]
        children = Children(*map(table.upload, padded, (np.int64, np.int64, np.float64)))
        span = slice(len((settings := table.settings[row]).prompt), length)
        self._fork(table.upload([rows]), children, span, settings.traces_ancestors)

    def _fork(self, rows: Tensor, children: Children, span: slice, traces_ancestors: bool) -> None:
        blocks, states = self.table.fork(rows, children, span, traces_ancestors)
        if blocks is not None:
            self.runner.cache.copy_blocks(blocks)
        if states is not None:
            self.runner.cache.copy_states(states)
