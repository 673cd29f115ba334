"""The other servers that Beamwright is compared with, each called through its own HTTP API."""

import asyncio
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from scripts.bench.harness import DTYPE, HAS_BFLOAT16, MODEL, peak_bytes
from scripts.bench.llama_cpp import LlamaCpp
from scripts.bench.workloads import WORKLOADS, Workload, random_texts
from tests.support.server import HOST, free_ports

GGUF_TYPES = {16: "BF16" if HAS_BFLOAT16 else "F16", 8: "Q8_0", 4: "Q4_0"}
_START_SECONDS = 600
_LONGEST = 1088


class OtherServer:
    def __init__(
        self, process: psutil.Process, url: str, fields: Callable[[Workload], Any]
    ) -> None:
        self._process, self._url, self._fields = process, url, fields

    def seconds_for(self, workload: Workload) -> float:
        return asyncio.run(self._run(workload, random_texts(workload)))

    def peak_bytes(self) -> int:
        return sum(peak_bytes(each.pid) for each in [self._process, *self._process.children(True)])

    async def _run(self, workload: Workload, prompts: list[str]) -> float:
        fields = {"model": MODEL, "max_tokens": workload.new_tokens, "ignore_eos": True}
        fields |= {"temperature": 0, **workload.sampling, **self._fields(workload)}

        async def complete(prompt: str) -> int:
            async with session.post(
                f"{self._url}/v1/completions", json=fields | {"prompt": prompt}
            ) as reply:
                usage = (await reply.json())["usage"]
            workload.check_prompt(usage["prompt_tokens"])
            return usage["completion_tokens"]

        async with aiohttp.ClientSession(raise_for_status=True) as session:
            start = time.perf_counter()
            workload.check(await asyncio.gather(*map(complete, prompts)))
            return time.perf_counter() - start


@contextmanager
def llama_server(build: LlamaCpp, bits: int) -> Iterator[OtherServer]:
    def fields(workload: Workload) -> dict[str, Any]:
        penalty = workload.sampling.get("repetition_penalty", 1)
        order = ["penalties", "temperature", "top_p"]
        own = {"repeat_penalty": penalty, "repeat_last_n": _LONGEST, "samplers": order}
        return {"top_k": 0, "min_p": 0, "cache_prompt": False, **own}

    slots, file = max(each.requests for each in WORKLOADS), build.file_of(MODEL, GGUF_TYPES[bits])
    sizes = "--parallel", slots, "--ctx-size", slots * _LONGEST, "--cache-ram", 0
    threads = "--threads", len(os.sched_getaffinity(0))
    with _serving([build.program("server"), "-m", file, *sizes, *threads], {}, fields) as server:
        yield server


@contextmanager
def vllm_server(environment: Path) -> Iterator[OtherServer]:
    # Its `vllm` command looks for a distribution of that name, which the CPU build is not.
    program = environment / "bin" / "python", "-m", "vllm.entrypoints.openai.api_server"
    # Compiling the model would add minutes to its start.
    command = [*program, f"--model={MODEL}", f"--dtype={DTYPE}", "--enforce-eager"]
    settings = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        # It would leave one core to its front end.
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",
    }
    with _serving([*command, "--max-model-len=2048"], settings, lambda _: {}) as server:
        yield server


@contextmanager
def _serving(
    command: Sequence[Any], settings: dict[str, str], fields: Any
) -> Iterator[OtherServer]:
    [port] = free_ports(1)
    words, url = map(str, [*command, "--host", HOST, "--port", port]), f"http://{HOST}:{port}"
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(
            list(words), env=os.environ | settings, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.2)
            yield OtherServer(process, url, fields)
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
