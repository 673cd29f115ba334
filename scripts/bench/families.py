"""Hybrids, mixtures and windows: speed beside transformers, and the memory of a load and a cache.

The models have their family's shape and random weights.
"""

import subprocess
import sys
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from beamwright import LLM
from scripts.bench.harness import (
    DTYPE,
    MODEL,
    ROOT,
    VOCAB_SIZE,
    Table,
    random_prompts,
    report,
    seconds,
    times,
)
from scripts.bench.workloads import PROMPT_LENGTH, REPETITION_PENALTY, TEMPERATURE, TOP_P

REQUESTS, NEW_TOKENS, ROUNDS, LONG_CONTEXT = 32, 64, 3, 8000
_ENDS = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5 hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 768,
        "intermediate_size": 2688,
        "num_hidden_layers": 16,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "gpt-oss mixture": {
        "model_type": "gpt_oss",
        "hidden_size": 448,
        "intermediate_size": 448,
        "num_hidden_layers": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "num_local_experts": 32,
    },
}
GEMMA_3 = {
    "model_type": "gemma3_text",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 34,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "sliding_window": 1024,
}
_LOAD = """
import os, sys
from beamwright import LLM
from scripts.bench.harness import DTYPE, peak_bytes
LLM(sys.argv[1], dtype=DTYPE, device="cpu", kv_cache_tokens=512, max_seq_len=512).close()
print(peak_bytes(os.getpid()))
"""


def save_model(folder: str, shape: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**shape, **_ENDS)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    return model


def rates(folder: str, model: Any) -> list[float]:
    """Ours and transformers', in turns."""
    shared = {"temperature": TEMPERATURE, "top_p": TOP_P, "repetition_penalty": REPETITION_PENALTY}

    def turn(llm: LLM, count: int) -> tuple[float, float]:
        prompts = random_prompts(REQUESTS, PROMPT_LENGTH)
        theirs = {"do_sample": True, "top_k": 0, "max_new_tokens": count, "min_new_tokens": count}
        return (
            seconds(
                lambda: llm.generate(prompts, progress=False, max_tokens=count, end_id=-1, **shared)
            ),
            seconds(lambda: model.generate(torch.tensor(prompts), **theirs, **shared)),
        )

    with LLM(folder, dtype=DTYPE, device="cpu", kv_cache_tokens=8192, max_seq_len=512) as llm:
        _, *rounds = [turn(llm, count) for count in (2, *[NEW_TOKENS] * ROUNDS)]
    return [REQUESTS * NEW_TOKENS / median(each) for each in zip(*rounds, strict=True)]


def peak_of_load(folder: str) -> int:
    done = subprocess.run(
        [sys.executable, "-c", _LOAD, folder], cwd=ROOT, capture_output=True, check=True
    )
    return int(done.stdout)


def window_cache(folder: str) -> Table:
    """Stats count tokens in every layer, which is what a cache without windows would hold."""
    with LLM(folder, device="cpu", kv_cache_tokens=16_384, max_seq_len=8192) as llm:
        scheduler, held = llm.engine.control(lambda batch: batch.scheduler).result(), []
        schedule = scheduler.schedule

        def watching() -> Any:
            step, stats = schedule(), llm.engine.stats()
            held.append((stats.total_blocks - stats.free_blocks) * stats.tokens_per_block)
            return step

        scheduler.schedule = watching
        llm.generate(random_prompts(1, LONG_CONTEXT - 32)[0], max_tokens=33, end_id=-1)
    rows = [["Decoding", max(held[-4:])], ["At most, during the prompt", max(held)]]
    return Table(
        f"The cache of {LONG_CONTEXT:,} tokens, with Gemma 3 4B's 34 layers and window of 1,024",
        ["When", "As tokens in every layer", "Share"],
        [[when, tokens, f"{tokens / LONG_CONTEXT:.1%}"] for when, tokens in rows],
    )


def main() -> None:
    speeds, loads = [], []
    with TemporaryDirectory() as folder:
        save_model(folder, GEMMA_3)
        cache, constant = window_cache(folder), peak_of_load(folder)
    for name, shape in SHAPES.items():
        with TemporaryDirectory() as folder:
            model = save_model(folder, shape)
            weights = sum(each.nbytes for each in model.parameters())
            ours, theirs = rates(folder, model.to(getattr(torch, DTYPE)))
            speeds.append(
                [name, model.num_parameters() // 10**6, ours, theirs, times(ours / theirs)]
            )
            peak = peak_of_load(folder) - constant
            loads.append([name, weights // 10**6, peak // 10**6, times(peak / weights)])
    columns = ["Shape", "Weights, millions", "Beamwright", "transformers", "Speed-up"]
    report(
        "families",
        Table(
            'Tokens a second on the "batch" workload, in process (target: 2.5 ×)', columns, speeds
        ),
        Table(
            f"Peak memory of a start, less a tiny model's {constant // 10**6} MB (target: 1.15 ×)",
            ["Shape", "Weights, MB", "Peak, MB", "Ratio"],
            loads,
        ),
        cache,
    )


if __name__ == "__main__":
    main()
