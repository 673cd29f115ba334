"""The workloads through the real Triton server, beside other engines, at 16, 8 and 4 bits.

One engine is in memory at a time. An engine's figures are kept until it runs again.
"""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from beamwright_client import AsyncClient
from scripts.bench.harness import (
    DTYPE,
    MODEL,
    RESULTS,
    Table,
    peak_bytes,
    random_prompts,
    report,
    run_alone,
    seconds,
    times,
)
from scripts.bench.llama_cpp import LlamaCpp
from scripts.bench.peers import Peer
from scripts.bench.servers import llama_server, vllm_server
from scripts.bench.workloads import WORKLOADS, Workload, random_texts
from tests.support.server import Server, running_server

SETTINGS = {"model": MODEL, "dtype": DTYPE, "device": "cpu", "kv_cache_tokens": 8192}
QUANTIZATIONS = {16: "none", 8: "int8", 4: "int4"}
OURS, IN_PROCESS = "Beamwright", "in-process"
OTHERS = ("llama.cpp", "OpenVINO GenAI", "vLLM", "CTranslate2", "transformers")
FOLDER = RESULTS / "serving"
_NAMES = [each.name for each in WORKLOADS]
_STREAMED = WORKLOADS[:2]
_WARM_UP_TOKENS = 3

Figures = dict[str, Any]
"""Median seconds by workload, and "peaks": bytes by process."""


def rounds(run: Callable[[Workload], Any], workload: Workload, repeats: int) -> list[Any]:
    run(replace(workload, new_tokens=min(workload.new_tokens, _WARM_UP_TOKENS)))
    # A lone request is short, and so varies more.
    return [
        run(workload)
        for _ in range(repeats * (3 if workload.requests * workload.beam_width == 1 else 1))
    ]


def medians(
    run: Callable[[Workload], float], workloads: Sequence[Workload], repeats: int
) -> Figures:
    return {each.name: median(rounds(run, each, repeats)) for each in workloads}


async def served(url: str, is_streamed: bool, workload: Workload) -> tuple[float, float, float]:
    """Seconds in all, and the median request's to its first token and between its tokens."""
    fields, prompts = workload.fields | {"exclude_input_in_output": True}, random_texts(workload)

    async def request(prompt: str) -> tuple[float, float, int]:
        if is_streamed:
            stream = client.stream(prompt, **fields)
            pieces, first = [await anext(stream)], time.monotonic()
            pieces += [piece async for piece in stream]
        else:
            pieces, first = [await client.generate(prompt, **fields)], time.monotonic()
        workload.check_prompt(pieces[0].num_input_tokens)
        length = sum(len(piece.token_ids) for piece in pieces)
        return first - start, (time.monotonic() - first) / max(length - 1, 1), length

    async with AsyncClient(url) as client:
        await client.generate("a", max_tokens=1)  # It connects.
        start = time.monotonic()
        firsts, gaps, lengths = zip(*await asyncio.gather(*map(request, prompts)), strict=True)
        elapsed = time.monotonic() - start
    workload.check(list(lengths))
    return elapsed, median(firsts), median(gaps)


def server_flags(bits: int) -> list[str]:
    settings = SETTINGS | {"quantization": QUANTIZATIONS[bits]}
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def through_triton(bits: int, workloads: Sequence[Workload], repeats: int) -> Figures:
    with running_server(*server_flags(bits)) as server:

        def run(is_streamed: bool, workload: Workload) -> tuple[float, float, float]:
            return asyncio.run(served(server.grpc_url, is_streamed, workload))

        figures = medians(lambda each: run(False, each)[0], workloads, repeats)
        for each in filter(_STREAMED.__contains__, workloads):
            columns = zip(*rounds(partial(run, True), each, repeats), strict=True)
            figures[f"{each.name}, streamed"] = list(map(median, columns))
        return figures | {"peaks": server_peaks(server)}


def in_process(bits: int, workloads: Sequence[Workload], repeats: int) -> Figures:
    from beamwright import LLM

    def run(workload: Workload) -> float:
        prompts = random_prompts(workload.requests, workload.prompt_length)
        return seconds(partial(llm.generate, prompts, progress=False, **workload.fields))

    with LLM(**SETTINGS, quantization=QUANTIZATIONS[bits]) as llm:
        return medians(run, [each for each in workloads if each in _STREAMED], repeats)


def server_processes(server: Server) -> dict[str, int]:
    """Their ids. Triton names a model's process by the path of its model.py."""
    found = {}
    for process in psutil.Process(server.process.pid).children(recursive=True):
        models = [
            Path(word).parents[1].name for word in process.cmdline() if word.endswith("model.py")
        ]
        if models or process.name() == "tritonserver":
            found[f"`{(models or [process.name()])[0]}`"] = process.pid
    return found


def server_peaks(server: Server) -> dict[str, int]:
    peaks = {name: peak_bytes(each) for name, each in server_processes(server).items()}
    return dict(sorted(peaks.items(), key=lambda item: -item[1]))


def contenders(
    bits: int, arguments: argparse.Namespace
) -> Iterator[tuple[str, Callable[[], Figures]]]:
    """Beams are compared at 16 bits, and only with the libraries."""
    chosen = [each for each in WORKLOADS if each.name in arguments.workloads]
    plain = [each for each in chosen if each.beam_width == 1]
    workloads, repeats = chosen if bits == 16 else plain, arguments.repeats

    def other(name: str, start: Callable[[], Any], own: Sequence[Workload]) -> Any:
        def run() -> Figures:
            with start() as engine:
                return medians(engine.seconds_for, own, repeats) | {
                    "peaks": {name: engine.peak_bytes()}
                }

        return name, run

    def library(name: str, environment: Path) -> Any:
        python = environment.absolute() / "bin" / "python"
        return other(name, lambda: closing(Peer(python, name, bits)), workloads)

    yield OURS, partial(through_triton, bits, workloads, repeats)
    yield IN_PROCESS, partial(run_alone, in_process, bits, workloads, repeats)
    if arguments.llama_cpp and plain:
        yield other("llama.cpp", partial(llama_server, LlamaCpp(arguments.llama_cpp), bits), plain)
    if arguments.peers:
        yield library("OpenVINO GenAI", arguments.peers)
    if bits == 16:
        if arguments.vllm and plain:
            yield other("vLLM", partial(vllm_server, arguments.vllm.absolute()), plain)
        if arguments.peers:
            yield library("CTranslate2", arguments.peers)
        yield library("transformers", Path(sys.prefix))


def _path(name: str, bits: int) -> Path:
    return FOLDER / f"{name} at {bits}.json"


def _kept(name: str, bits: int) -> Figures:
    return json.loads(_path(name, bits).read_text()) if _path(name, bits).exists() else {}


def merged(old: Figures, new: Figures) -> Figures:
    """After a run of some workloads, the others' figures stay, and so do their higher peaks."""
    before = old.get("peaks", {})
    peaks = {key: max(size, before.get(key, 0)) for key, size in new.get("peaks", {}).items()}
    return old | new | {"peaks": peaks}


def rates_table() -> Table:
    names = [name for name in OTHERS if any(_kept(name, bits) for bits in QUANTIZATIONS)]
    rows = []
    for workload, bits in ((each, bits) for each in WORKLOADS for bits in QUANTIZATIONS):
        spent = [_kept(name, bits).get(workload.name) for name in (OURS, *names)]
        if spent[0]:
            rates = [workload.tokens / each if each else "" for each in spent]
            ratio = times(min(theirs) / spent[0]) if (theirs := [*filter(None, spent[1:])]) else ""
            rows.append([f"{workload.name}, {bits} bits", *rates, ratio])
    return Table("Tokens a second", ["Workload", OURS, *names, "Against the fastest"], rows)


def streaming_table() -> Table:
    rows = []
    for workload, bits in ((each, bits) for each in _STREAMED for bits in QUANTIZATIONS):
        if (ours := _kept(OURS, bits)) and (alone := _kept(IN_PROCESS, bits).get(workload.name)):
            streamed, first, gap = ours[f"{workload.name}, streamed"]
            costs = (f"{1 - alone / each:.1%}" for each in (ours[workload.name], streamed))
            rates = workload.tokens / alone, workload.tokens / streamed
            rows.append([f"{workload.name}, {bits} bits", *rates, *costs, 1000 * first, 1000 * gap])
    columns = ["In-process, tokens/s", "Streamed, tokens/s", "Triton's cost", "Its cost, streamed"]
    columns += ["First token, ms", "Between tokens, ms"]
    return Table("What Triton and streaming cost", ["Workload", *columns], rows)


def memory_table() -> Table:
    peaks = [
        {
            key: size
            for name in (OURS, *OTHERS)
            for key, size in _kept(name, bits).get("peaks", {}).items()
        }
        for bits in QUANTIZATIONS
    ]
    names = dict.fromkeys(name for own in peaks for name in own)
    rows = [[name, *(own[name] // 10**6 if name in own else "" for own in peaks)] for name in names]
    return Table(
        "Peak resident memory, MB", ["Process", *(f"{b} bits" for b in QUANTIZATIONS)], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.serving", description=__doc__)
    parser.add_argument("--peers", type=Path, help="an environment with OpenVINO and CTranslate2")
    parser.add_argument("--vllm", type=Path, help="an environment with vLLM's CPU build")
    parser.add_argument("--llama-cpp", type=Path, help="its folder, built into build/bin")
    parser.add_argument("--bits", type=int, nargs="+", choices=QUANTIZATIONS, default=QUANTIZATIONS)
    parser.add_argument("--workloads", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--engines", nargs="*", choices=(OURS, IN_PROCESS, *OTHERS))
    parser.add_argument("--repeats", type=int, default=3, help="rounds to take the median of")
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for bits in arguments.bits:
        for name, run in contenders(bits, arguments):
            if arguments.engines is None or name in arguments.engines:
                print(f"Timing {name} at {bits} bits.", file=sys.stderr)
                is_whole = set(arguments.workloads) == set(_NAMES)
                figures = merged({} if is_whole else _kept(name, bits), run())
                _path(name, bits).write_text(json.dumps(figures))
    report("serving", rates_table(), streaming_table(), memory_table())


if __name__ == "__main__":
    main()
