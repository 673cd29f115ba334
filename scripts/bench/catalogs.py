"""Wide beams over a catalogue: a step against its matrix products, and the trie's own cost."""

import os
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
import torch
from transformers import AutoModelForCausalLM

from beamwright import LLM, RequestOutput
from beamwright.constraints.choices.catalogs import Catalogs
from beamwright.constraints.choices.items import ItemReader
from beamwright.decoding.trie_beams import TrieRanking
from beamwright.engine.batch import Batch
from beamwright.text.tokenizer import Tokenizer
from scripts.bench.harness import (
    DTYPE,
    MODEL,
    VOCAB_SIZE,
    Table,
    peak_bytes,
    random_prompts,
    report,
    run_alone,
    seconds,
    times,
)

WIDTH, PROMPT_TOKENS, ITEM_TOKENS, IDS_A_PLACE, ROUNDS = 256, 256, 4, 256, 15
SIZES = (10_000, 100_000, 10_000_000)
_FIRST_ID = 1000
_SEARCH = {
    "beam_width": WIDTH,
    "max_tokens": ITEM_TOKENS,
    "end_id": -1,
    "guided_decoding_guide_type": "catalog",
    "guided_decoding_guide": "items",
}


def random_items(count: int) -> np.ndarray:
    numbers = np.random.default_rng(0).choice(IDS_A_PLACE**ITEM_TOKENS, count, replace=False)
    places = np.arange(ITEM_TOKENS)
    return _FIRST_ID + places * IDS_A_PLACE + numbers[:, None] // IDS_A_PLACE**places % IDS_A_PLACE


def search(llm: LLM, prompt: list[int]) -> RequestOutput:
    return llm.generate(prompt, return_log_probs=True, **_SEARCH)


def time_search(llm: LLM) -> tuple[float, float, float]:
    """Seconds of a request, of a step of all its beams, and of the trie's part in that step."""
    steps: list[Counter[str]] = []

    def timed(name: str, function: Callable) -> Callable:
        def run(*arguments: Any) -> Any:
            steps.extend([Counter()] * (name == "step"))
            start, result = time.perf_counter(), function(*arguments)
            steps[-1]["step" if name == "step" else "trie"] += time.perf_counter() - start
            return result

        return run

    with ExitStack() as stack:
        parts = [(TrieRanking, name) for name in ("__init__", "_gather_offers", "rank")]
        for owner, name in [(Batch, "step"), *parts]:
            stack.enter_context(patch.object(owner, name, timed(name, getattr(owner, name))))
        whole = seconds(lambda: search(llm, *random_prompts(1, PROMPT_TOKENS)))
        llm.engine.control(lambda _: None).result()
    step, trie = (statistics.mean(each[name] for each in steps[1:]) for name in ("step", "trie"))
    return whole, step, trie


def time_products(batch: Batch) -> float:
    """Every linear layer once, on as many rows as there are beams."""
    network = batch.runner.network
    layers = [p for one in network._layers for p in (one.qkv, one.output, one.gate_up, one.down)]
    inputs = {p.in_features: torch.randn(WIDTH, p.in_features, dtype=p.dtype) for p in layers}
    narrow = next(reversed(network._head._narrow_heads.values()), None)
    head = narrow[1] if narrow else network._head.linear

    def multiply() -> None:
        for layer in layers:
            layer.linear(inputs[layer.in_features])
        head.float32(inputs[network._head.in_features])

    return seconds(multiply)


def measure_steps(scores: str) -> list[list[Any]]:
    rows = []
    with LLM(MODEL, dtype=DTYPE, kv_cache_tokens=16384, catalog_scores=scores) as llm:
        for size in SIZES:
            llm.load_catalog("items", random_items(size))
            time_search(llm)
            rounds = [
                (*time_search(llm), llm.engine.control(time_products).result())
                for _ in range(ROUNDS)
            ]
            whole, step, trie, products = (1e3 * np.median(rounds, 0)).tolist()
            # Within a round, since a machine's speed drifts.
            shares = times(statistics.median(r[1] / r[3] for r in rounds)), f"{trie / step:.1%}"
            rows.append([scores, size, whole, step, products, *shares])
    return rows


def measure_load(path: Path) -> tuple[float, float]:
    catalogs = Catalogs(ItemReader(Tokenizer.load(MODEL), VOCAB_SIZE, False), {})
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    before = psutil.Process().memory_info().rss
    return seconds(lambda: catalogs.load("items", path)), (peak_bytes(os.getpid()) - before) / 1e6


def measure_loads() -> list[list[Any]]:
    with tempfile.TemporaryDirectory() as folder:
        np.save(ids := Path(folder, "items.npy"), random_items(SIZES[-1]))
        words = [each.decode() for each in Tokenizer.load(MODEL).vocabulary if each.isalpha()]
        names = {" ".join(random.sample(words, 2)) for _ in range(10**6)}
        (texts := Path(folder, "items.txt")).write_text("\n".join(names))
        return [
            ["`.npy` of int64, 4 tokens each", SIZES[-1], *run_alone(measure_load, ids)],
            ["Text, two words each", len(names), *run_alone(measure_load, texts)],
        ]


def compare_with_transformers() -> list[list[Any]]:
    items, (prompt,) = random_items(SIZES[1]), random_prompts(1, PROMPT_TOKENS, seed=0)
    with LLM(MODEL, dtype="float32", kv_cache_tokens=16384, catalogs={"items": items}) as llm:
        ours = {(*each.token_ids,): each.cum_log_prob for each in search(llm, prompt).sequences}
    allowed = defaultdict(set)
    for item in items.tolist():
        for depth, token in enumerate(item):
            allowed[*item[:depth]].add(token)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.inference_mode():  # `generate` would compute the prompt once for each beam.
        cache = model(torch.tensor([prompt[:-1]])).past_key_values
        cache.batch_repeat_interleave(WIDTH)
    rows = model.generate(
        torch.tensor([prompt]),
        cache=cache,
        attention_mask=torch.ones(1, len(prompt)),
        max_new_tokens=ITEM_TOKENS,
        num_beams=WIDTH,
        num_return_sequences=WIDTH,
        prefix_allowed_tokens_fn=lambda _, ids: list(allowed[*ids[len(prompt) :].tolist()]),
    )[:, len(prompt) :].tolist()
    theirs = list(map(tuple, rows))
    moved = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    gap = max((abs(ours[own] - ours.get(other, -np.inf)) for own, other in moved), default=0)
    return [[len(ours.keys() & theirs), WIDTH - len(moved), f"{gap:.0e}"]]


def main() -> None:
    steps = [row for scores in ("exact", "renormalized") for row in measure_steps(scores)]
    timings = "Request, ms", "Step, ms", "Its products, ms", "Step over products", "Trie's share"
    report(
        "catalogs",
        Table(f"One search of width {WIDTH}, in process", ["Scores", "Items", *timings], steps),
        Table("Loading", ["File", "Items", "Seconds", "Peak, MB"], measure_loads()),
        Table(
            f"One search of {SIZES[1]:,} items in float32, beside transformers",
            [
                "Same items",
                "At the same rank",
                "Largest gap in score between two that trade places",
            ],
            run_alone(compare_with_transformers),
        ),
    )


if __name__ == "__main__":
    main()
