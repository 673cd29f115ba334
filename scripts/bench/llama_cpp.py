"""A llama.cpp that the user built: its files, and the KL divergence that it measures itself."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from scripts.bench.harness import RESULTS


@dataclass(frozen=True)
class LlamaCpp:
    source: Path
    """With the programs in `build/bin`."""

    def program(self, name: str) -> Path:
        if not (path := self.source / "build" / "bin" / f"llama-{name}").exists():
            raise SystemExit(f"There is no {path}. docs/performance.md says how to build it.")
        return path

    def file_of(self, model: str, kind: str) -> Path:
        """`kind` is BF16, F32, or a type that llama-quantize knows."""
        path = RESULTS / "gguf" / f"{Path(model).name}-{kind}.gguf"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".part")
            if kind == "BF16":
                converter = sys.executable, self.source / "convert_hf_to_gguf.py"
                _run(*converter, _folder_of(model), "--outtype=bf16", "--outfile", unfinished)
            else:
                _run(self.program("quantize"), self.file_of(model, "BF16"), unfinished, kind)
            unfinished.rename(path)
        return path

    def divergence(self, model: str, kind: str, text: Path, windows: int, length: int) -> float:
        """From its own float32, over the second half of each window of `length` tokens."""
        base = RESULTS / "gguf" / f"{Path(model).name}-{windows}x{length}.logits"
        common = self.program("perplexity"), "-c", str(length), "--kl-divergence-base", base
        if not base.exists():
            _run(*common, "-m", self.file_of(model, "F32"), "-f", text, "--chunks", str(windows))
        report = _run(*common, "-m", self.file_of(model, kind), "--kl-divergence")
        return float(re.search(r"Mean\s+KLD:\s+(\S+)", report)[1])


def _folder_of(model: str) -> Path:
    from transformers.utils import cached_file

    return Path(cached_file(model, "model.safetensors")).parent


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr
