"""The four workloads through the real Triton server, beside other engines in the same run."""

import argparse
import asyncio
import random
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from transformers import AutoTokenizer

from beamwright import LLM
from beamwright_client import AsyncClient
from scripts.bench.harness import (
    MODEL,
    Table,
    peak_bytes,
    random_prompts,
    report,
    seconds,
    times,
)
from scripts.bench.peers import LOADERS, Peer
from scripts.bench.workloads import PROMPT_LENGTH, WORKLOADS, Workload
from tests.support.server import Server, running_server

SETTINGS = {"model": MODEL, "dtype": "bfloat16", "device": "cpu", "kv_cache_tokens": 8192}
_WARM_UP_TOKENS = 3
_SETTLE_SECONDS = 0.25
"""An engine's threads spin for a while after its turn."""


@dataclass(frozen=True)
class Round:
    """In seconds. The latencies are those of the median request."""

    served: float
    first_token: float
    between_tokens: float
    in_process: float
    peers: dict[str, float]


Rounds = dict[Workload, list[Round]]


def whole_words() -> list[str]:
    """Texts of one token each, wherever they stand, so that a prompt's length is known."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    words = [text for text in texts if text[0] == " " and text[1:].isalpha() and text.isascii()]
    encoded = tokenizer(words).input_ids
    return [word for word, tokens in zip(words, encoded, strict=True) if len(tokens) == 1]


async def request(client: AsyncClient, workload: Workload, prompt: str) -> tuple[float, float, int]:
    """When the first and the last tokens came, and how many there were. Beams are not streamed."""
    fields = workload.fields | {"exclude_input_in_output": True}
    if workload.beam_width > 1:
        pieces = [await client.generate(prompt, return_perf_metrics=True, **fields)]
        first = pieces[0].tensors["first_token_time_ns"].item() / 1e9
    else:
        stream = client.stream(prompt, **fields)
        pieces = [await anext(stream)]
        first = time.monotonic()
        pieces += [piece async for piece in stream]
    if pieces[0].num_input_tokens != PROMPT_LENGTH:
        raise RuntimeError(f"A prompt came to {pieces[0].num_input_tokens} tokens.")
    return first, time.monotonic(), sum(len(piece.token_ids) for piece in pieces)


@dataclass(frozen=True)
class Contest:
    """The engines take turns, so that a drift of the machine meets them all."""

    client: AsyncClient
    llm: LLM
    peers: list[Peer]
    words: list[str]

    async def run(self, repeats: int) -> Rounds:
        rounds = {}
        async with self.client:
            for workload in WORKLOADS:
                print(f"Timing {workload.name}.", file=sys.stderr)
                await self._round(replace(workload, new_tokens=_WARM_UP_TOKENS))
                rounds[workload] = [await self._round(workload) for _ in range(repeats)]
        return rounds

    async def _round(self, workload: Workload) -> Round:
        prompts = random_prompts(workload.requests, PROMPT_LENGTH)
        texts = ["".join(random.choices(self.words, k=PROMPT_LENGTH)) for _ in prompts]
        time.sleep(_SETTLE_SECONDS)
        start = time.monotonic()
        answers = await asyncio.gather(*(request(self.client, workload, text) for text in texts))
        served = time.monotonic() - start
        workload.check([length for _, _, length in answers])
        generate = partial(self.llm.generate, prompts, progress=False, **workload.fields)
        time.sleep(_SETTLE_SECONDS)
        in_process, peers = seconds(generate), {}
        for peer in self.peers:
            time.sleep(_SETTLE_SECONDS)
            peers[peer.name] = peer.seconds_for(workload)
        return Round(
            served=served,
            first_token=median(first - start for first, _, _ in answers),
            between_tokens=median((last - first) / (length - 1) for first, last, length in answers),
            in_process=in_process,
            peers=peers,
        )


def server_peaks(server: Server) -> dict[str, int]:
    """Triton names a model's process by the path of its model.py."""
    peaks = {}
    for process in psutil.Process(server.process.pid).children(recursive=True):
        models = [
            Path(word).parents[1].name for word in process.cmdline() if word.endswith("model.py")
        ]
        if models or process.name() == "tritonserver":
            peaks[f"`{(models or [process.name()])[0]}`"] = peak_bytes(process.pid)
    return dict(sorted(peaks.items(), key=lambda item: -item[1]))


def rates_table(rounds: Rounds) -> Table:
    names, rows = list(next(iter(rounds.values()))[0].peers), []
    for workload, runs in rounds.items():
        ours = workload.tokens / median(run.served for run in runs)
        theirs = [workload.tokens / median(run.peers[name] for run in runs) for name in names]
        rows.append([workload.name, ours, *theirs, *(times(ours / rate) for rate in theirs)])
    ratios = [f"Against {name}" for name in names]
    return Table("Tokens a second", ["Workload", "Beamwright", *names, *ratios], rows)


def latency_table(rounds: Rounds) -> Table:
    columns = ["First token, ms", "Between tokens, ms", "In-process, tokens/s", "Triton's cost"]
    rows = []
    for workload, runs in rounds.items():
        in_process = median(run.in_process for run in runs)
        rows.append(
            [
                workload.name,
                median(run.first_token for run in runs) * 1000,
                median(run.between_tokens for run in runs) * 1000,
                workload.tokens / in_process,
                f"{1 - in_process / median(run.served for run in runs):.1%}",
            ]
        )
    return Table("Latency through Triton, and what its layer costs", ["Workload", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.serving", description=__doc__)
    parser.add_argument("--peers", type=Path, help="an environment that has the other engines")
    parser.add_argument("--repeats", type=int, default=3, help="rounds to take the median of")
    arguments = parser.parse_args()
    pythons = {"transformers": Path(sys.executable)}
    if arguments.peers:
        pythons = dict.fromkeys(LOADERS, arguments.peers.absolute() / "bin" / "python") | pythons
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    with ExitStack() as stack:
        peers = [stack.enter_context(closing(Peer(path, name))) for name, path in pythons.items()]
        server = stack.enter_context(running_server(*flags))
        llm = stack.enter_context(LLM(**SETTINGS))
        contest = Contest(AsyncClient(server.grpc_url), llm, peers, whole_words())
        rounds = asyncio.run(contest.run(arguments.repeats))
        peaks = server_peaks(server) | {peer.name: peak_bytes(peer.process.pid) for peer in peers}
    memory = [[name, size // 10**6] for name, size in peaks.items()]
    report(
        "serving",
        rates_table(rounds),
        latency_table(rounds),
        Table("Peak resident memory", ["Process", "MB"], memory),
    )


if __name__ == "__main__":
    main()
