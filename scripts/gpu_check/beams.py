"""A step of one wide beam search, through `LLM`: free, and over a catalogue."""

from collections.abc import Iterator

import numpy as np
import torch

from scripts.bench.harness import Table
from scripts.gpu_check.random_llama import random_llm, step_seconds
from scripts.gpu_check.sizes import Sizes
from scripts.gpu_check.timing import verdict

TARGET_MS = 25
_CATALOG = {"guided_decoding_guide_type": "catalog", "guided_decoding_guide": "items"}


def measure(device: torch.device, bandwidth: float, sizes: Sizes) -> Iterator[Table]:
    shape, widest = sizes.beam_model, sizes.beam_widths[-1]
    context, steps = sizes.full_batch.context, min(sizes.repeats, 8)
    settings = {"max_batch_size": widest, "max_beam_width": widest, "max_seq_len": 2 * context}
    # As many first tokens as beams, so that every step is full.
    items = np.random.default_rng(0).integers(2 * widest, size=(64 * widest, steps + 1))
    settings |= {"catalogs": {"items": np.unique(items, axis=0)}, "catalog_scores": "renormalized"}
    rows = []
    with random_llm(shape, device, max_num_tokens=sizes.step_tokens, **settings) as llm:
        for width in sizes.beam_widths:
            free, listed = (
                1e3 * step_seconds(llm, shape.prompts(1, context), steps, beam_width=width, **guide)
                for guide in ({}, _CATALOG)
            )
            outcome = verdict(f"{TARGET_MS} ms", free <= TARGET_MS) if width == widest else ""
            rows.append([width, free, listed, outcome])
    yield Table(
        f"A beam step after {context} tokens, on {shape.read_bytes / 1e9:.3g} GB of weights",
        ["Width", "Step, ms", "Over a catalogue, renormalized, ms", "Target"],
        rows,
    )
