"""Runs benchmarks one after another, each in a process of its own."""

import argparse
import subprocess
import sys

from scripts.bench.harness import ROOT

NAMES = (
    "serving",
    "stream_cost",
    "host_cost",
    "sampling",
    "families",
    "seq2seq",
    "scaling",
    "guided",
    "catalogs",
    "speculation",
    "disaggregation",
    "neighbours",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)} (default: all)")
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(NAMES)}.")
    failed = [
        name
        for name in names
        if subprocess.run([sys.executable, "-m", f"scripts.bench.{name}"], cwd=ROOT).returncode
    ]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
