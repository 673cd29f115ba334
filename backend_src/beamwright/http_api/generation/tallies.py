"""Calls to Triton that tell the request log what they did."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any

from beamwright.http_api.logged_requests import LogEntry
from beamwright.triton_backend.request_log import Tally
from beamwright_client import AsyncClient, Result, ServerError, UnavailableError


async def tallied_results(
    client: AsyncClient,
    prompt: Sequence[int],
    arguments: Mapping[str, Any],
    log_entry: LogEntry,
    *,
    stream: bool,
    may_add_outputs: bool = True,
) -> AsyncGenerator[Result, None]:
    sent_at_ns = time.monotonic_ns()
    if not stream:
        # A stream would repeat these tensors in every response.
        timed = {"return_perf_metrics": True} if log_entry.wants_times and may_add_outputs else {}
        try:
            result = await client.generate(prompt, **{**arguments, **timed})
        except (asyncio.CancelledError, ServerError, UnavailableError):
            log_entry.tally.add(Tally(prompt_tokens=len(prompt), lacks_output=True))
            raise
        log_entry.tally.add(_tally_of(result, sent_at_ns, is_first=True))
        yield result
        return
    is_first = True
    async with aclosing(client.stream(prompt, **arguments)) as results:
        async for result in results:
            log_entry.tally.add(_tally_of(result, sent_at_ns, is_first))
            is_first = False
            yield result


def _tally_of(result: Result, sent_at_ns: int, is_first: bool) -> Tally:
    tensors = result.tensors
    tally = Tally(finish_reasons=[s.finish_reason for s in result.sequences if s.finish_reason])
    if "settled_lengths" not in tensors:  # A later response repeats unfinished beams.
        tally.output_tokens = tensors["num_output_tokens"].item()
    if not is_first:
        return tally
    tally.prompt_tokens = result.num_input_tokens
    if "num_cached_tokens" in tensors:
        tally.cached_tokens = tensors["num_cached_tokens"].item()

    def on_our_clock(name: str) -> int:
        moment = tensors[name].item()
        return moment and sent_at_ns + moment - tensors["arrival_time_ns"].item()

    if "arrival_time_ns" in tensors:
        tally.scheduled_at_ns = on_our_clock("first_scheduled_time_ns")
        tally.first_token_at_ns = on_our_clock("first_token_time_ns")
    else:
        tally.first_token_at_ns = time.monotonic_ns()
    return tally
