"""Triton's cost on a streamed "single", and the processor time that each process takes for it.

The server and an engine in this process take turns, so that the host's drift cancels.
"""

import asyncio
import os
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from beamwright import LLM
from scripts.bench.harness import Table, random_prompts, report, seconds
from scripts.bench.serving import SETTINGS, served, server_flags, server_processes
from scripts.bench.workloads import WORKLOADS
from tests.support.server import running_server

ROUNDS = 25
SINGLE = WORKLOADS[0]


def busy_ms(process_id: int) -> float:
    """Of all its threads. The scheduler's count is finer than the clock ticks of `ps`."""
    files = Path(f"/proc/{process_id}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e6


def main() -> None:
    with running_server(*server_flags(16)) as server, LLM(**SETTINGS) as llm:
        processes = server_processes(server) | {"the client": os.getpid()}
        del processes["`tensorrt_llm`"]  # Its threads spin while they wait.
        generate = partial(llm.generate, progress=False, **SINGLE.fields)
        costs, times, busy = [], [], Counter[str]()
        for turn in range(-1, ROUNDS):
            alone = seconds(partial(generate, random_prompts(1, SINGLE.prompt_length)))
            before = {name: busy_ms(each) for name, each in processes.items()}
            streamed, _, _ = asyncio.run(served(server.grpc_url, True, SINGLE))
            if turn >= 0:
                costs.append(1 - alone / streamed)
                times.append((1000 * alone, 1000 * streamed))
                busy.update({name: busy_ms(processes[name]) - ms for name, ms in before.items()})
    low, middle, high = quantiles(costs)
    row = [*map(median, zip(*times, strict=True)), f"{middle:.1%}", f"{low:.1%} to {high:.1%}"]
    columns = ["In-process, ms", "Streamed, ms", "Triton's cost", "Middle half of the rounds"]
    rows = [[name, ms / ROUNDS] for name, ms in busy.most_common()]
    report(
        "stream_cost",
        Table(f'"single" at 16 bits, in {ROUNDS} turns each', columns, [row]),
        Table("Processor time outside the core", ["Process", "ms a request"], rows),
    )


if __name__ == "__main__":
    main()
