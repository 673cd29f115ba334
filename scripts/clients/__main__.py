"""Starts a server, and points agent frameworks or a load generator at it."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from beamwright.engine_config import DEFAULT_MODEL
from tests.support.agent_model import KEY, NAME, save_agent_model
from tests.support.server import running_server

_NO_TRACING = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
_NUM_REQUESTS, _NUM_TOKENS = 8, 16


def run_frameworks(programs: Path, folder: str, flags: list[str]) -> int:
    """Only the URL and the key are set, and they in the environment."""
    flags = flags or save_agent_model(folder)
    own = (f"--served-model-name={NAME}", f"--api-key={KEY}", "--reasoning-end=auto")
    with running_server(*flags, *own, openai=True) as server:
        environment = {
            "OPENAI_BASE_URL": server.openai_url,
            "ANTHROPIC_BASE_URL": server.openai_url.removesuffix("/v1"),
            "OPENAI_API_KEY": KEY,
            "ANTHROPIC_API_KEY": KEY,
        }
        command = [programs / "python", Path(__file__).with_name("frameworks.py"), NAME]
        return subprocess.call(command, env=os.environ | _NO_TRACING | environment)


def run_load(programs: Path, folder: str, flags: list[str]) -> int:
    """Checks that a benchmark runs and counts right. `make bench` is for speed."""
    with running_server("--kv-cache-tokens=16384", *flags, openai=True) as server:
        for kind in ("chat", "completions"):
            command = [
                *(programs / "aiperf", "profile", f"--model={DEFAULT_MODEL}", "--streaming"),
                f"--url={server.openai_url.removesuffix('/v1')}",
                *(f"--endpoint-type={kind}", f"--artifact-dir={folder}/{kind}"),
                *("--concurrency=4", f"--request-count={_NUM_REQUESTS}", "--isl=64"),
                *(f"--osl={_NUM_TOKENS}", "--extra-inputs=ignore_eos:true"),
                *("--use-server-token-count", "--ui=none", "--no-gpu-telemetry"),
            ]
            subprocess.run(command, env=os.environ | _NO_TRACING, cwd=folder, check=True)
            report = json.loads(Path(folder, kind, "profile_export_aiperf.json").read_text())
            counts = [report[name]["avg"] for name in ("request_count", "output_sequence_length")]
            print(f"{kind}: {counts[0]:g} requests of {counts[1]:g} tokens")
            if counts != [_NUM_REQUESTS, _NUM_TOKENS]:
                return 1
    return 0


def main() -> None:
    runs = {"frameworks": run_frameworks, "load": run_load}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("clients", choices=runs)
    parser.add_argument("environment", type=Path, help="the virtual environment that holds them")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(runs[arguments.clients](arguments.environment.resolve() / "bin", folder, flags))


if __name__ == "__main__":
    main()
