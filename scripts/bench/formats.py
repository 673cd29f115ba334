"""Size, quality and speed of one model in each quantized format.

Each format is measured in a process of its own, and its figures are kept until it is named again.
"""

import argparse
import json
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from scripts.bench.format_tools import DEQUANTIZED
from scripts.bench.harness import (
    RESULTS,
    ROOT,
    Table,
    median_seconds,
    random_prompts,
    report,
    run_alone,
    seconds,
)
from scripts.bench.llama_cpp import LlamaCpp
from scripts.bench.workloads import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FOLDER = RESULTS / "formats"
WINDOWS, LENGTH = 8, 512


class Format(NamedTuple):
    title: str
    settings: dict[str, str] = {}  # noqa: RUF012
    gguf_type: str | None = None
    is_from_tool: bool = False


def _gguf(kind: str) -> Format:
    return Format(f"GGUF {kind}", gguf_type=kind)


FORMATS = {
    "plain": Format("Unquantized"),
    "int8_cache": Format("`--kv-cache-dtype int8`", {"kv_cache_dtype": "int8"}),
    "int8": Format("`--quantization int8`", {"quantization": "int8"}),
    "int4": Format("`--quantization int4`", {"quantization": "int4"}),
    **{kind: _gguf(kind) for kind in ("Q8_0", "Q4_0")},
    **{
        name: Format(f"compressed-tensors {name}", is_from_tool=True)
        for name in ("W8A8", "FP8_BLOCK", "W4A16_ASYM")
    },
    **{name: Format(name, is_from_tool=True) for name in ("GPTQ", "AWQ")},
}


def text_file() -> Path:
    """Python's language reference, as every Python has it."""
    (path := FOLDER / "text.txt").write_text(" ".join(" ".join(topics.values()).split())[:30_000])
    return path


@cache
def windows() -> list[list[int]]:
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(MODEL)(text_file().read_text()).input_ids
    return [tokens[start : start + LENGTH] for start in range(0, WINDOWS * LENGTH, LENGTH)]


def exact_log_probs() -> Any:
    import torch

    from tests.support.paged import load_oracle, oracle_logits

    if not (path := FOLDER / "float32.pt").exists():
        oracle = load_oracle(MODEL)
        torch.save([_scored(oracle_logits(oracle, tokens)) for tokens in windows()], path)
    return torch.load(path, mmap=True)


def _scored(logits: Any) -> Any:
    """The positions that llama-perplexity scores."""
    return logits[LENGTH // 2 : -1].log_softmax(-1)


def measure_quality(batch: Any) -> dict[str, float]:
    from beamwright.kernels.cpu.native.huge_pages import WEIGHT_PAGES
    from tests.support.paged import paged_logits

    runner, total = batch.runner, 0.0
    others = (getattr(each, "weight", each) for each in runner.model._module.parameters())
    held = WEIGHT_PAGES.allocated + sum(each.nbytes for each in others)
    if (path := Path(runner.model.config.model, DEQUANTIZED)).exists():
        _check_reader(runner, path)
    for tokens, wanted in zip(windows(), exact_log_probs(), strict=True):
        found = _scored(paged_logits(runner, [tokens], chunks=[LENGTH])[0])
        total += float((wanted.exp() * (wanted - found)).sum(1).mean())
    return {"held": held, "divergence": total / WINDOWS}


def _check_reader(runner: Any, path: Path) -> None:
    """The libraries round what they dequantize to 16 bits."""
    import torch

    for layer, wanted in torch.load(path).items():
        part = runner.model.weights.parts[layer]
        found = part.projection.linear.read_rows(torch.arange(part.start, part.stop))
        torch.testing.assert_close(found.float(), wanted.float(), rtol=2**-7, atol=1e-6)


def measure_engine(settings: dict[str, str]) -> dict[str, float]:
    from beamwright import LLM

    def run(workload: Any) -> None:
        prompts = random_prompts(workload.requests, workload.prompt_length)
        llm.generate(prompts, progress=False, **workload.fields)

    with LLM(device="cpu", kv_cache_tokens=8192, **settings) as llm:
        single, batch = WORKLOADS[:2]
        return {
            "single": single.tokens / median_seconds(partial(run, single)),
            "batch": batch.tokens / seconds(partial(run, batch)),
            **llm.engine.control(measure_quality).result(),
        }


def measure(name: str, arguments: argparse.Namespace) -> None:
    own, figures = FORMATS[name], _figures(name)
    settings = {"model": MODEL, **own.settings}
    if own.gguf_type:
        settings["model"] = str(arguments.llama_cpp.file_of(MODEL, own.gguf_type))
        figures["stored"] = Path(settings["model"]).stat().st_size
    if own.is_from_tool:
        settings["model"] = str(FOLDER / name)
        tool = arguments.tools / "bin" / "python", "-m", "scripts.bench.format_tools"
        if not (FOLDER / name / DEQUANTIZED).exists():
            subprocess.run([*tool, MODEL, FOLDER, name], cwd=ROOT, check=True, stdout=sys.stderr)
        figures["stored"] = sum(f.stat().st_size for f in (FOLDER / name).glob("*.safetensors"))
    if own.gguf_type and "theirs" not in figures:
        sample = text_file(), WINDOWS, LENGTH
        figures["theirs"] = arguments.llama_cpp.divergence(MODEL, own.gguf_type, *sample)
    figures |= measure_engine(settings)
    (FOLDER / f"{name}.json").write_text(json.dumps(figures))


def _figures(name: str) -> dict[str, float]:
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def table() -> Table:
    rows = []
    for name, own in FORMATS.items():
        if figures := _figures(name):
            sizes = (
                round(figures[key] / 1e6) if key in figures else "" for key in ("stored", "held")
            )
            others = (figures.get(key, "") for key in ("divergence", "theirs", "single", "batch"))
            rows.append([own.title, *sizes, *(_plain(each) for each in others)])
    columns = ["File, MB", "In memory, MB", "KL", "KL in llama.cpp", "single", "batch"]
    return Table("Size, divergence from float32, and tokens a second", ["Format", *columns], rows)


def _plain(figure: float | str) -> float | str:
    return f"{abs(figure):.5f}" if isinstance(figure, float) and figure < 1 else figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.formats", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(FORMATS)}")
    parser.add_argument("--llama-cpp", type=lambda path: LlamaCpp(Path(path)), help="its folder")
    parser.add_argument("--tools", type=Path, help="an environment with the formats' own tools")
    arguments = parser.parse_args()
    possible = [
        name
        for name, own in FORMATS.items()
        if (arguments.llama_cpp or not own.gguf_type) and (arguments.tools or not own.is_from_tool)
    ]
    if missing := [name for name in arguments.names if name not in possible]:
        parser.error(f"{missing[0]} is unknown, or needs --llama-cpp or --tools.")
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or possible:
        run_alone(measure, name, arguments)
    report("formats", table())


if __name__ == "__main__":
    main()
