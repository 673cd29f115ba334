"""What handing a prompt's keys and values over costs, and what it spares a running stream."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise
from statistics import median

import torch
from transformers import AutoConfig

from beamwright.triton_backend.pipelines.disaggregation.configs import CONTEXT, ROUTER
from beamwright_client import Client
from scripts.bench.harness import (
    DTYPE,
    MODEL,
    Table,
    median_seconds,
    random_prompts,
    report,
    seconds,
)
from scripts.bench.serving import server_flags
from tests.support.pipelines import started_together
from tests.support.server import HOST, Server, free_ports, running_server

FLAGS = server_flags(16)
PROMPT_LENGTHS = (128, 1024)
LONG_PROMPTS = 3
LONG_LENGTH = 1024
_REPEATS = 5


def payload_megabytes(length: int) -> float:
    config = AutoConfig.from_pretrained(MODEL)
    numbers = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return getattr(torch, DTYPE).itemsize * numbers * length / 1e6


def transfer(server: Server, length: int) -> tuple[float, float]:
    """Milliseconds to compute a prompt, and those that going through the router adds.

    The latter are taken with the prompt in the prefix cache, so that its noise stays out of them.
    """
    (prompt,) = random_prompts(1, length)
    with Client(server.grpc_url) as client:
        ask = partial(client.generate, prompt, max_tokens=1, exclude_input_in_output=True)
        client.generate(prompt[-8:], model=CONTEXT, max_tokens=1)
        computing = seconds(partial(ask, model=CONTEXT))
        direct, routed = (
            median_seconds(partial(ask, model=model), _REPEATS) for model in (CONTEXT, ROUTER)
        )
    return 1000 * computing, 1000 * (routed - direct)


def gaps(server: Server, model: str) -> list[float]:
    """Milliseconds: a stream's usual gap, its worst as long prompts arrive, and their wait."""
    with Client(server.grpc_url) as client, ThreadPoolExecutor(1) as sender:
        (short,) = random_prompts(1, 64)
        with closing(client.stream(short, model=model, max_tokens=4000, end_id=-1)) as stream:
            undisturbed = [time.perf_counter() for _ in zip(range(40), stream, strict=False)]
            waits = [
                sender.submit(seconds, partial(client.generate, prompt, model=model, max_tokens=1))
                for prompt in random_prompts(LONG_PROMPTS, LONG_LENGTH)
            ]
            disturbed = undisturbed[-1:]
            while not waits[-1].done():
                next(stream)
                disturbed.append(time.perf_counter())
    usual = median(after - before for before, after in pairwise(undisturbed))
    worst = max(after - before for before, after in pairwise(disturbed))
    return [1000 * usual, 1000 * worst, 1000 * median(wait.result() for wait in waits)]


def main() -> None:
    (port,) = free_ports(1)
    split, halved = (*FLAGS, "--pipeline=disaggregated"), "--engines-per-device=2"
    with started_together(running_server(*FLAGS), running_server(*split)) as (single, local):
        gap_rows = [
            ["one engine", *gaps(single, "tensorrt_llm")],
            ["disaggregated, one server", *gaps(local, ROUTER)],
        ]
        nearby = [transfer(local, length) for length in PROMPT_LENGTHS]
    with started_together(
        running_server(*FLAGS, halved, f"--grpc-port={port}"),
        running_server(*split, halved, f"--generation-url={HOST}:{port}"),
    ) as (_, remote):
        gap_rows.append(["disaggregated, two servers", *gaps(remote, ROUTER)])
        afar = [transfer(remote, length)[1] for length in PROMPT_LENGTHS]
    transfer_rows = [
        [length, payload_megabytes(length), *one_server, two_servers]
        for length, one_server, two_servers in zip(PROMPT_LENGTHS, nearby, afar, strict=True)
    ]
    report(
        "disaggregation",
        Table(
            "Milliseconds that the transfer adds to the first token, one decoding step included",
            ["Prompt tokens", "Payload, MB", "Computing the prompt", "One server", "Two servers"],
            transfer_rows,
        ),
        Table(
            f"Milliseconds between a stream's tokens while {LONG_PROMPTS} prompts of "
            f"{LONG_LENGTH:,} tokens arrive in turn. Two engines have half of the cores each",
            ["Pipeline", "Usual gap, before them", "Worst gap", "A long prompt's first token"],
            gap_rows,
        ),
    )


if __name__ == "__main__":
    main()
