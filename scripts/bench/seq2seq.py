"""The "translate" and "transcribe" workloads through Triton, and beside their peers."""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import PIPE

import numpy as np
from tritonclient.grpc import InferInput
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import np_to_triton_dtype

from beamwright.media.audio import as_floats, read_audio
from scripts.bench import seq2seq_workloads as workloads
from scripts.bench.harness import DTYPE, ROOT, Table, report, times
from tests.support.server import running_server

Turn = Callable[[], tuple[float, list[str]]]
"""Runs the workload once, and gives its seconds and texts."""
_PEERS = {"translate": "CTranslate2", "transcribe": "faster-whisper"}
_WIRES = {
    "translate": ("ensemble", "text_input", "text_output"),
    "transcribe": ("whisper_bls", "WAV", "TRANSCRIPTS"),
}


def _inputs_of(name: str) -> list[np.ndarray]:
    if name == "translate":
        return [np.array([each], object) for each in workloads.translation_prompts()]
    return [as_floats(read_audio(path)) for path in workloads.speak_clips()]


async def _ask_all(url: str, name: str, inputs: list[np.ndarray]) -> tuple[float, list[str]]:
    model, given, wanted = _WIRES[name]
    fields = {
        "max_tokens": np.int32([workloads.MOST_TOKENS]),
        "beam_width": np.int32([workloads.BEAM_WIDTHS[name]]),
        "length_penalty": np.float32([1]),
    }

    if name == "translate":
        fields["num_return_sequences"] = np.int32([1])

    async def request(array: np.ndarray) -> AsyncIterator[dict]:
        tensors = [
            InferInput(key, [1, len(each)], np_to_triton_dtype(each.dtype)).set_data_from_numpy(
                each[None]
            )
            for key, each in {given: array, **fields}.items()
        ]
        yield {"model_name": model, "inputs": tensors}

    async def ask(array: np.ndarray) -> str:
        [(result, error)] = [each async for each in client.stream_infer(request(array))]
        if error:
            raise error
        return result.as_numpy(wanted)[0].decode()

    async with InferenceServerClient(url) as client:
        await client.is_server_ready()
        start = time.perf_counter()
        texts = await asyncio.gather(*map(ask, inputs))
        return time.perf_counter() - start, texts


@contextmanager
def _ours(name: str, dtype: str, inputs: list[np.ndarray]) -> Iterator[Turn]:
    flags = f"--model={workloads.MODELS[name]}", f"--dtype={dtype}", "--device=cpu"
    with running_server(*flags, "--no-kv-cache-reuse") as server:
        yield lambda: asyncio.run(_ask_all(server.grpc_url, name, inputs))


@contextmanager
def _peer(name: str, environment: Path) -> Iterator[Turn]:
    command = [environment.absolute() / "bin/python", "-m", "scripts.bench.seq2seq_peers", name]
    with subprocess.Popen(command, cwd=ROOT, stdin=PIPE, stdout=PIPE, text=True) as process:

        def turn() -> tuple[float, list[str]]:
            print(file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        if not process.stdout.readline():
            raise RuntimeError(f"{_PEERS[name]} failed; its own message is above.")
        yield turn


def measure(name: str, peers: Path | None, rounds: int) -> Iterator[list]:
    inputs, dtypes = _inputs_of(name), dict.fromkeys([DTYPE, "float32"])
    with ExitStack() as stack:
        turns = {each: stack.enter_context(_ours(name, each, inputs)) for each in dtypes}
        for turn in turns.values():
            turn()
        if peers:
            turns["peer"] = stack.enter_context(_peer(name, peers))
        runs: dict[str, list] = {each: [] for each in turns}
        for _ in range(rounds):
            for each in random.sample(list(turns), len(turns)):
                runs[each].append(turns[each]())
    medians = {each: statistics.median(run[0] for run in own) for each, own in runs.items()}
    for dtype in dtypes:
        beside = ["not run"] * 4
        if peers:
            pairs = zip(runs[dtype][0][1], runs["peer"][0][1], strict=True)
            same = f"{sum(a == b for a, b in pairs)} of {len(inputs)}"
            beside = [_PEERS[name], medians["peer"], times(medians["peer"] / medians[dtype]), same]
        yield [name, dtype, medians[dtype], *beside]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.seq2seq", description=__doc__)
    parser.add_argument("--peers", type=Path, help="the peers' virtual environment")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    rows = [row for name in _PEERS for row in measure(name, arguments.peers, arguments.rounds)]
    columns = [
        "Workload",
        "Our format",
        "Ours, s",
        "Peer",
        "Its time, s",
        "Our speed",
        "Same texts",
    ]
    report("seq2seq", Table("Encoder-decoders with beams", columns, rows))


if __name__ == "__main__":
    main()
