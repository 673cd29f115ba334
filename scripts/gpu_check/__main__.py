"""Tests the GPU kernels and the engine on this machine's GPU, then measures them.

It needs torch, triton, transformers and pytest, uses no network, and ends within 12 minutes.
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

from scripts.bench.harness import ROOT

TEST_SECONDS = 240
BENCHMARK_SECONDS = {
    "sampling attention kernels": 60,
    "steps": 130,
    "host": 80,
    "beams": 80,
    "quantized": 120,
}
"""Each has a process of its own, since a fault on the card spoils the rest of a process."""
REHEARSAL_SECONDS = 460

_NEEDED = ("torch", "triton", "transformers", "pytest")
_PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_KERNEL_TESTS = tuple(
    f"tests/kernels/test_{name}.py" for name in ("decoding", "model", "mixers", "quantized")
)
_ENGINE_TESTS = tuple(
    f"tests/gpu/test_{name}.py"
    for name in ("engine", "families", "steps", "start_up", "ranks", "simulated_card")
)
_BENCHMARKS = ("-m", "scripts.gpu_check.benchmarks")

Stages = dict[str, tuple[str, ...]]
"""Python's arguments for each process, by name."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    parser.add_argument(
        "--rehearse",
        nargs="*",
        metavar="STAGE",
        help="with no GPU: small sizes, Triton's interpreter and a simulated card. "
        f"The stages are {', '.join(_rehearsal())}",
    )
    stages = parser.parse_args().rehearse
    if unknown := set(stages or ()) - _rehearsal().keys():
        parser.error(f"There is no stage {min(unknown)}.")
    is_rehearsal = stages is not None
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Run `make install` first.")
    if is_rehearsal:
        chosen = {name: _rehearsal()[name] for name in stages or _rehearsal()}
        failed = _run_together(chosen, REHEARSAL_SECONDS)
    else:
        _require_gpu()
        # Most of the tests' time is compiling, on one core a process.
        tests = {path: (*_PYTEST, path) for path in (*_KERNEL_TESTS, *_ENGINE_TESTS)}
        failed = _run_together(tests, TEST_SECONDS)
        for names, seconds in BENCHMARK_SECONDS.items():
            failed += _run_together({names: (*_BENCHMARKS, *names.split())}, seconds)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")
    print(
        "\nThe rehearsal passed. Nothing ran on a GPU." if is_rehearsal else "\nAll tests passed."
    )


def _rehearsal() -> Stages:
    interpreted = (*_PYTEST, "-p", "tests.gpu.interpreter", "-m")
    return {
        "kernels": (*interpreted, "not large and not extended", *_KERNEL_TESTS),
        "float16": (*interpreted, "not large and extended", *_KERNEL_TESTS),
        "engine": (*interpreted, "interpreted", _ENGINE_TESTS[0]),
        "benchmarks": (*_BENCHMARKS, "--rehearse", *" ".join(BENCHMARK_SECONDS).split()),
    }


def _require_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. Without one, pass --rehearse.")


def _run_together(stages: Stages, seconds: int) -> list[str]:
    """Prints each stage's output whole, and returns the names of those that failed."""
    failed = []
    with ThreadPoolExecutor(len(stages)) as pool:
        runs = {name: pool.submit(_run, arguments, seconds) for name, arguments in stages.items()}
        for name, run in runs.items():
            print(f"\n== {name}", flush=True)
            has_passed, output = run.result()
            print(output, flush=True)
            if not has_passed:
                failed.append(name)
    return failed


def _run(arguments: tuple[str, ...], seconds: int) -> tuple[bool, str]:
    paths = filter(None, [str(ROOT / "backend_src"), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "BEAMWRIGHT_TEST_KERNELS": "gpu",
    }
    start = time.monotonic()
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as late:
        return False, f"{(late.output or b'').decode(errors='replace')}\nStopped after {seconds} s."
    output = done.stdout.decode(errors="replace")
    return not done.returncode, f"{output}({time.monotonic() - start:.0f} s)"


if __name__ == "__main__":
    main()
