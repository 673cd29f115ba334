"""What the benchmarks share: timing, tables, and the record of the latest run.

A benchmark is a module that ends with `report("its_name", *tables)`, and is named in `__main__`.
Importing this needs only the standard library, so that the peers' environment can.
"""

import json
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 49_152
ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "build" / "bench"
HAS_BFLOAT16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
DTYPE = "bfloat16" if HAS_BFLOAT16 else "float32"
"""What every engine computes in. Emulated bfloat16 would time a setting that nobody runs."""

_FIRST_PLAIN_TOKEN = 300
"""Past the special tokens and the single bytes."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str | int | float]]
    """Floats are shown to three digits."""

    def markdown(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        body = "\n".join(f"| {' | '.join(map(figure, line))} |" for line in lines)
        return f"{self.title}:\n\n{body}"


def figure(value: str | int | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 99.95 else f"{value:#.3g}"


def times(ratio: float) -> str:
    return f"{figure(float(ratio))} ×"


def report(name: str, *tables: Table) -> None:
    """Prints the tables, and keeps them for `scripts.bench.publish`."""
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps([asdict(table) for table in tables]))
    for table in tables:
        print(f"\n{table.markdown()}", flush=True)


def latest_tables(name: str) -> list[Table]:
    return [Table(**table) for table in json.loads((RESULTS / f"{name}.json").read_text())]


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def median_seconds(action: Callable[[], object], repeats: int = 3) -> float:
    """After one run that is not timed."""
    action()
    return statistics.median(seconds(action) for _ in range(repeats))


def run_alone(function: Callable[..., Any], *arguments: Any) -> Any:
    """In a new process, which takes its memory and its threads with it when it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def random_prompts(count: int, length: int, seed: int | None = None) -> list[list[int]]:
    """Token ids for `MODEL`. With no seed they are new each time, and so miss the prefix cache."""
    choices = random.Random(seed).choices
    return [choices(range(_FIRST_PLAIN_TOKEN, VOCAB_SIZE), k=length) for _ in range(count)]


def peak_bytes(process_id: int) -> int:
    """The most resident memory that a running process has had."""
    words = Path(f"/proc/{process_id}/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) * 1024
