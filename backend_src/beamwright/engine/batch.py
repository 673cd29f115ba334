"""The requests that have started, and the step that moves them on. It has no thread of its own."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

import torch

from beamwright.constraints.matching.draft_masks import masks_for
from beamwright.engine.active_request import ActiveRequest
from beamwright.engine.beam_search import SearchRequest
from beamwright.engine.sequences import SequenceRequest
from beamwright.engine_config import BLOCK_SIZE, EngineConfig
from beamwright.errors import BeamwrightError, GenerationError
from beamwright.kernels.transfers import Download
from beamwright.outputs import EngineStats
from beamwright.scheduling.plan import Masks, StepResult
from beamwright.scheduling.scheduler import Scheduler
from beamwright.scheduling.step import Step
from beamwright.text.tokenizer import load_tokenizer_for
from beamwright.text.transcript import Transcript
from beamwright.worker.ranks.leader import Leader
from beamwright.worker.worker import Worker

GAP_SECONDS_PER_STREAM = 0.008
"""A response takes time from the engine. So the more streams are open, the longer each one's
tokens gather, and responses stay at about 125 a second until the gap is `stream_interval_ms`."""
LEAST_GAP_SECONDS = 0.04
"""A reader gains nothing from a shorter one, and a lone stream loses a quarter of its speed."""

logger = logging.getLogger(__name__)


class Batch:
    def __init__(self, config: EngineConfig, on_end: Callable[[ActiveRequest], None]) -> None:
        self._config, self._on_end, self.tokenizer = config, on_end, load_tokenizer_for(config)
        self.tokenizer.text_of([0])  # Builds its table now, and not in a request's step.
        self.worker = Leader(config) if config.tensor_parallel_size > 1 else Worker(config)
        self.runner = runner = self.worker.runner
        sizes = config.max_batch_size, runner.max_num_tokens, runner.max_seq_len
        self.scheduler = Scheduler(runner.spec, *sizes)
        self._ledger = self.scheduler.ledger
        self._kinds: list[set[ActiveRequest]] = [set(), set(), set(), set()]
        self._started, self._streams, self._guided, self._holding_up = self._kinds
        self._latest: Step | None = None
        self._in_flight: Download[StepResult] | None = None
        self._sent_at = self._stepped_at = 0.0
        self._num_prompt_tokens = self._num_retried = 0

    @property
    def has_work(self) -> bool:
        return bool(self._started or self._in_flight)

    def add(self, request: ActiveRequest) -> None:
        """The request's guide, if any, must have finished compiling, with or without an error."""
        with self._failing_alone(request):
            guide = request.guide.result() if request.guide else None
            if guide and guide.choices:
                request.settings = request.settings.with_choices(guide.choices)
            matcher = guide.new_matcher() if guide and request.reads_text else None
            self._begin(request, matcher)
            self.scheduler.waiting.add(request)
            # The host chooses these requests' beams, or calls their code: it cannot plan past them.
            holds_up = request.host_forks or request.settings.sampling.logits_processors
            traits = True, request.settings.sampling.stream, matcher, holds_up
            for kind, trait in zip(self._kinds, traits, strict=True):
                kind.update([request] if trait else [])

    def end(self, request: ActiveRequest, error: BeamwrightError | None = None) -> None:
        """Ends a request at any stage: with the error, or else as cancelled."""
        if error is not None:
            self._remove(request)
            request.send(error)
            return
        with self._failing_alone(request):
            if request not in self._started:
                self._begin(request, None)
            request.collect()
            request.cut_short("cancelled")
            self._finish(request)

    def step(self) -> None:
        """Launches a step, and takes in the one before it while the model runs."""
        step = self.scheduler.schedule()
        if step is None:
            self._commit()
            return
        self._send_streams(step)
        try:
            self.worker.forward(step.plan)
            self._commit()
            masks = self._masks(step) if self._guided else None
            self._in_flight, self._latest = self.worker.sample(masks), step
        except Exception as error:
            self._retry(step, error)
            return
        self.scheduler.record_launch(step)
        if self._holding_up or self._in_flight.done():
            self._commit()

    def stats(self, num_open: int) -> EngineStats:
        """Safe to call from any thread."""
        scheduler, step = self.scheduler, self._latest
        scheduled = self._ledger.owners_in(step.plan, step.number) if step else []
        return EngineStats(
            max_batch_size=self._config.max_batch_size,
            active_requests=len(scheduler.running),
            waiting_requests=max(num_open - len(scheduler.running), 0),
            scheduled_requests=len(scheduled),
            context_requests=sum(each.metrics.num_steps <= 1 for each in scheduled),
            total_blocks=scheduler.pool.num_blocks // len(self.runner.spec.tables),
            free_blocks=self._ledger.tables.free_columns,
            tokens_per_block=BLOCK_SIZE,
            reused_blocks=scheduler.num_reused_blocks,
            prompt_tokens=self._num_prompt_tokens,
            generated_tokens=self._ledger.num_generated,
            preemptions=scheduler.num_preemptions,
            steps=scheduler.num_steps,
            retried_batches=self._num_retried,
        )

    def _begin(self, request: ActiveRequest, matcher: Any) -> None:
        settings, request.ledger = request.settings, self._ledger
        context = settings.prompt, settings.sampling, matcher, settings.drops_first_space
        request.begin(Transcript(self.tokenizer, *context))

    def _retry(self, step: Step, error: Exception) -> None:
        """Running each request of a failed step alone finds the fault."""
        if isinstance(error, torch.AcceleratorError) or not self.worker.is_intact:
            # The device's context or the rows are lost, so no later request could succeed either.
            raise error
        requests = self._ledger.owners_in(step.plan, step.number)
        if len(requests) == 1 and len(requests[0].rows) >= len(step.plan.rows):
            with self._failing_alone(cast(ActiveRequest, requests[0])):
                raise error
        else:
            logger.exception("A step of %d requests failed. Each is run alone.", len(requests))
            self._num_retried += 1
            self.scheduler.try_alone(requests)

    def _masks(self, step: Step) -> Masks | None:
        places = step.plan.places_by_row()
        with suppress(Exception):
            return masks_for([each for request in self._guided for each in request.guided(places)])
        for request in list(self._guided):
            with self._failing_alone(request):
                masks_for(list(request.guided(places)))
        return masks_for([each for request in self._guided for each in request.guided(places)])

    def _commit(self) -> None:
        download, self._in_flight, step = self._in_flight, None, self._latest
        if download is None or step is None:
            return
        self.worker.is_intact = False
        result, ledger = download.result(), self._ledger
        ledger.recorded_at_ns = time.monotonic_ns()
        for row, message in result.errors.items():
            self.end(cast(ActiveRequest, ledger.owners[row]), GenerationError(message))
        for work in step.works:
            request = cast(ActiveRequest, work.group)
            if len(request.rows) and ledger.joined_in[request.rows[0]] <= step.number:
                with self._failing_alone(request):
                    self._commit_work(request, int(request.rows[0]), result)
        if len(step.plan.num_draws):
            self._commit_draws(step, result)
        if short_until := self.runner.model.short_rope_until:
            self.scheduler.switch_ropes(short_until)
        self.worker.is_intact = True

    def _commit_work(self, request: ActiveRequest, row: int, result: StepResult) -> None:
        if row in result.prompt_scores:
            request.scored_until, part = result.prompt_scores[row]
            request.prompt_parts.append(part)
        if row in result.exports and request.export:
            self._num_prompt_tokens += request.num_input_tokens
            request.cut_short("length")
            self._finish(request, request.export(result.exports[row]))
        if row in result.searches and isinstance(request, SearchRequest):
            if (read := result.beam_blocks.get(row)) is not None:
                self.scheduler.free_dead_beams(request, read[:, : len(request.sums)])
            self._ledger.num_generated += 1
            request.metrics.last_token_time_ns = self._ledger.recorded_at_ns
            candidates, place = result.search_at(row)
            self._conclude(request, request.advance(candidates, result, place))

    def _commit_draws(self, step: Step, result: StepResult) -> None:
        heard = {}
        for row, entry, place in self._ledger.record_draws(step.plan, step.number, result):
            if isinstance(request := self._ledger.owners.get(row), SequenceRequest):
                with self._failing_alone(request):
                    hypothesis = heard[request] = request.hear(row, result, entry, place)
                    if hypothesis.finish_reason and len(request.live) > 1:
                        request.live.remove(hypothesis)
                        self.scheduler.end_sequence(request, row)
        for request in filter(self._started.__contains__, heard):
            with self._failing_alone(request):
                self._conclude(request, goes_on=not request.live[0].finish_reason)

    def _conclude(self, request: ActiveRequest, goes_on: bool) -> None:
        if is_first := not request.metrics.first_token_time_ns:
            request.metrics.first_token_time_ns = request.metrics.last_token_time_ns
            self._num_prompt_tokens += request.num_input_tokens
        if not goes_on:
            self._finish(request)
        elif is_first and request in self._streams:
            request.report(finished=False)

    def _send_streams(self, step: Step) -> None:
        """Sends what the streams have gathered, if it would be overdue after this step."""
        earlier, self._stepped_at = self._stepped_at, (now := time.monotonic())
        if not (self._streams and self._latest):
            return
        growth = max(step.plan.counts.sum() / self._latest.plan.counts.sum(), 1)
        longest = self._config.stream_interval_ms / 1000
        gap = min(max(len(self._streams) * GAP_SECONDS_PER_STREAM, LEAST_GAP_SECONDS), longest)
        if now + (now - earlier) * growth >= self._sent_at + gap:
            self._sent_at = now
            for request in list(self._streams):
                with self._failing_alone(request):
                    request.report_progress()

    def _finish(self, request: ActiveRequest, context_phase_params: bytes | None = None) -> None:
        self._remove(request)
        request.report(True, context_phase_params)

    def _remove(self, request: ActiveRequest) -> None:
        if request in self._started:
            self.scheduler.remove(request)
        for kind in self._kinds:
            kind.discard(request)
        if not self._started:
            self._latest = None
        self._on_end(request)

    @contextmanager
    def _failing_alone(self, request: ActiveRequest) -> Iterator[None]:
        """Turns an exception into the end of this one request."""
        try:
            yield
        except BeamwrightError as error:
            self.end(request, error.with_traceback(None))
        except Exception as error:
            logger.exception("A request failed.")
            message = f"The request failed: {type(error).__name__}: {error}"
            self.end(request, GenerationError(message))
