"""How a step's time grows with beams, context and requests, and what the prefix cache saves."""

from collections.abc import Mapping
from statistics import median

import torch

from beamwright import LLM
from scripts.bench.harness import Table, median_seconds, random_prompts, report, seconds, times
from scripts.bench.serving import SETTINGS

REPEATS = 3
SHARED_TOKENS, OWN_TOKENS = 1000, 8
WEIGHT_BYTES = 269 * 10**6


def step_ms(llm: LLM, prompts: list[list[int]], **fields: int) -> float:
    """The time between a request's tokens, which leaves the prompt's own step out."""
    runs = [llm.generate(prompts, progress=False, end_id=-1, **fields) for _ in range(REPEATS)]
    return median(
        (each.last_token_time_ns - each.first_token_time_ns) / (each.num_steps - 1) / 1e6
        for each in (output.metrics for outputs in runs for output in outputs)
    )


def growth_table(title: str, quantity: str, times_ms: Mapping[int, float]) -> Table:
    rows, previous = [], None
    for size, ms in times_ms.items():
        rows.append([size, ms, times(ms / previous) if previous else ""])
        previous = ms
    return Table(title, [quantity, "ms a step", "Against the row above"], rows)


def prefix_table(llm: LLM) -> Table:
    def first_token_ms(shared: list[int]) -> float:
        (own,) = random_prompts(1, OWN_TOKENS)
        return 1000 * seconds(lambda: llm.generate(shared + own, max_tokens=1))

    prefixes = random_prompts(REPEATS, SHARED_TOKENS)
    pairs = [(first_token_ms(prefix), first_token_ms(prefix)) for prefix in prefixes]
    first, second = map(median, zip(*pairs, strict=True))
    title = f"First token after {SHARED_TOKENS:,} shared tokens and {OWN_TOKENS} of a request's own"
    columns = ["First request, ms", "Second request, ms", "Speed-up"]
    return Table(title, columns, [[first, second, times(first / second)]])


def bandwidth_table(llm: LLM) -> Table:
    """A lone stream reads every weight for each token, so memory sets its limit."""
    step = step_ms(llm, random_prompts(1, 64), max_tokens=32)
    # On the engine's thread, since a second team of threads would slow the first.
    reading = llm.engine.control(lambda _: median_seconds(torch.ones(WEIGHT_BYTES // 4).sum, 21))
    read = 1000 * reading.result()
    columns = [f"Summing {WEIGHT_BYTES // 10**6} MB, ms", "A step, ms", "Share of the bandwidth"]
    title = "One greedy request, against reading as many bytes as the weights have"
    return Table(title, columns, [[read, step, f"{read / step:.0%}"]])


def main() -> None:
    with LLM(**SETTINGS) as llm:
        beams = {
            width: step_ms(llm, random_prompts(1, 64), max_tokens=8, beam_width=width)
            for width in (4, 16, 64, 256)
        }
        contexts = {
            length: step_ms(llm, random_prompts(1, length), max_tokens=16)
            for length in (40, 400, 4000)
        }
        # Prompts this short all fit in the first step.
        requests = {
            count: step_ms(llm, random_prompts(count, 4), max_tokens=16) for count in (1, 10, 100)
        }
        report(
            "scaling",
            growth_table("One request, by beam width", "Beams", beams),
            growth_table("One request, by context", "Tokens of context", contexts),
            growth_table("Greedy requests at once", "Requests", requests),
            prefix_table(llm),
            bandwidth_table(llm),
        )


if __name__ == "__main__":
    main()
