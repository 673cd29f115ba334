"""Runs a plan's prompts on Triton side by side."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from beamwright.http_api.generation.deltas import Delta, PromptReader
from beamwright.http_api.generation.plan import RequestPlan
from beamwright.http_api.generation.tallies import tallied_results
from beamwright.http_api.generation.usage import Usage
from beamwright.http_api.limits import PROMPTS_AT_ONCE
from beamwright.http_api.logged_requests import LogEntry
from beamwright_client import AsyncClient, InvalidRequestError, Result


class PromptFanOut:
    def __init__(self, client: AsyncClient, plan: RequestPlan, log_entry: LogEntry) -> None:
        self._client = client
        self._plan = plan
        self._log_entry = log_entry
        self._readers = [PromptReader(plan, index) for index in range(len(plan.prompts))]

    @property
    def usage(self) -> Usage:
        return sum((reader.usage for reader in self._readers), Usage())

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """The first error, or closing this, cancels every prompt that is still running."""
        # Bounded, so that a caller who does not read stops the reading from Triton as well.
        arrivals: asyncio.Queue[Delta | Exception | None] = asyncio.Queue(PROMPTS_AT_ONCE)
        waiting = zip(self._plan.prompts, self._readers, strict=True)

        async def work() -> None:
            try:
                for prompt, reader in waiting:
                    async with aclosing(self._run(prompt, reader)) as deltas:
                        async for delta in deltas:
                            await arrivals.put(delta)
            except Exception as error:
                await arrivals.put(error)
            else:
                await arrivals.put(None)

        workers = [asyncio.create_task(work()) for _ in self._readers[:PROMPTS_AT_ONCE]]
        try:
            for _ in workers:
                while (item := await arrivals.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)

    async def _run(self, prompt: list[int], reader: PromptReader) -> AsyncGenerator[Delta, None]:
        for guide in ({}, self._plan.simpler_guide or {}):
            try:
                async with aclosing(self._results(prompt, self._plan.fields | guide)) as results:
                    async for result in results:
                        for delta in reader.read(result):
                            yield delta
                return
            except InvalidRequestError as refusal:
                may_retry = self._plan.simpler_guide and not (guide or reader.usage.prompt)
                if not (may_retry and str(refusal).startswith("guided_decoding_guide")):
                    raise

    def _results(self, prompt: list[int], fields: dict[str, Any]) -> AsyncGenerator[Result, None]:
        plan = self._plan
        return tallied_results(
            self._client,
            prompt,
            {"model": plan.entry_point, **fields},
            self._log_entry,
            stream=plan.stream,
            may_add_outputs=not plan.wants_outputs,
        )
