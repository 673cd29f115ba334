"""`paged_attention` beside torch's flash attention, which reads keys that are not paged."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from beamwright.engine_config import BLOCK_SIZE
from beamwright.kernels import gpu
from beamwright.worker.checks.trial_steps import trial_step
from beamwright.worker.spans import Span
from scripts.bench.harness import Table, times
from scripts.gpu_check.sizes import Load, Sizes
from scripts.gpu_check.timing import device_seconds

_WHISPER_POSITIONS = 1500


def measure(device: torch.device, bandwidth: float, sizes: Sizes) -> Iterator[Table]:
    none, tokens = Load(0, 0), sizes.step_tokens
    cases = [(tokens // 4, none), (tokens, none)]
    cases += [(prompt, load) for load in sizes.beside_prompts for prompt in (0, tokens)]
    yield Table(
        "One layer's paged_attention",
        ["Prompt", "Decoding", "Their context", "Ours, ms", "torch's flash, ms", "Ours over flash"],
        [_row(device, sizes, prompt, load) for prompt, load in cases],
    )
    length, sources = min(_WHISPER_POSITIONS, tokens), max(sizes.full_batch.batch // 8, 1)
    kinds = {
        "An encoder": (1, length, False),
        "An encoder with T5's biases": (1, length, True),
        "Cross-attention of 5 beams": (sources, 5, False),
    }
    yield Table(
        f"One layer's paged_attention over sources of {length:,} positions",
        ["Kind", "Sources", "Ours, ms", "torch's, ms", "Ours over torch's"],
        [[name, *_source_row(device, sizes, length, *kind)] for name, kind in kinds.items()],
    )


def _source_row(
    device: torch.device, sizes: Sizes, length: int, sources: int, queries: int, has_biases: bool
) -> list[Any]:
    heads, width = sizes.model.heads, -(-length // BLOCK_SIZE)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    tables = np.random.default_rng(0).permutation(sources * width).reshape(sources, 1, width)
    spans = [Span(np.zeros(queries), length - queries, table) for table in tables]
    paged = normal(sources * queries, heads, 64), *normal(2, tables.size, heads, BLOCK_SIZE, 64)
    batch, biases, mask = trial_step(spans, device).cross_attention, None, None
    if has_biases:
        biases, mask = torch.zeros(heads, 289, device=device), normal(1, heads, queries, length)
    plain = normal(sources, heads, queries, 64), *normal(2, sources, heads, length, 64), mask
    ours, theirs = (
        device_seconds(work, device, sizes.repeats)
        for work in (
            lambda _: gpu.paged_attention(*paged, batch, 0.125, 0, 0.0, biases=biases),
            lambda _: functional.scaled_dot_product_attention(*plain),
        )
    )
    return [sources, 1e3 * ours, 1e3 * theirs, times(ours / theirs)]


def _row(device: torch.device, sizes: Sizes, prompt: int, load: Load) -> list[Any]:
    shape = sizes.model

    def normal(*size: int) -> torch.Tensor:
        return torch.randn(*size, shape.head_dim, dtype=torch.bfloat16, device=device)

    # Each kind is sequences, new tokens and context. Flash attention takes a call for each.
    kinds = [kind for kind in ((1, prompt, prompt), (load.batch, 1, load.context)) if all(kind)]
    counts = [new for sequences, new, _ in kinds for _ in range(sequences)]
    lengths = [context for sequences, _, context in kinds for _ in range(sequences)]
    width = -(-max(lengths) // BLOCK_SIZE)
    tables = np.random.default_rng(0).permutation(len(counts) * width).reshape(-1, width)
    spans = zip(counts, lengths, tables, strict=True)
    step = trial_step(
        [Span(np.zeros(new), end - new, own[None]) for new, end, own in spans], device
    )
    (batch,) = step.attention
    paged = normal(sum(counts), shape.heads), *normal(2, tables.size, shape.kv_heads, BLOCK_SIZE)
    plain = [
        (normal(sequences, shape.heads, new), *normal(2, sequences, shape.kv_heads, context))
        for sequences, new, context in kinds
    ]

    def with_flash(_: int) -> None:
        for query, key, value in plain:
            is_prompt = query.shape[2] > 1
            functional.scaled_dot_product_attention(
                query, key, value, is_causal=is_prompt, enable_gqa=True
            )

    options = shape.head_dim**-0.5, 0, 0.0
    ours = device_seconds(
        lambda _: gpu.paged_attention(*paged, batch, *options), device, sizes.repeats
    )
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        theirs = device_seconds(with_flash, device, sizes.repeats)
    return [prompt, load.batch, load.context, 1e3 * ours, 1e3 * theirs, times(ours / theirs)]
