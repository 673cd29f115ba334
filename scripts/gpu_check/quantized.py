"""Products with each quantized layout, attention over an int8 cache, and a step at 4 bits."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from beamwright.engine_config import BLOCK_SIZE
from beamwright.kernels import gpu
from beamwright.models.caches.layers import AttentionLayer
from beamwright.models.caches.paged import entries_in
from beamwright.worker.checks.trial_steps import Span, trial_step
from scripts.bench.harness import Table, times
from scripts.gpu_check.random_llama import random_llm, step_seconds
from scripts.gpu_check.sizes import Sizes
from scripts.gpu_check.timing import device_seconds, verdict
from tests.support.quantized import random_quantized

LAYOUTS = ("int8", "int4", "int4 with zeros", "fp8", "fp4")
STEP_TARGET = 2
"""Floors, at batch 1."""


def measure(device: torch.device, bandwidth: float, sizes: Sizes) -> Iterator[Table]:
    shape = sizes.model
    yield Table(
        f"quantized_product by {2 * shape.mlp:,} × {shape.hidden:,} weights",
        ["Layout", "Rows", "µs", "Floor (weights), µs", "cuBLAS in bfloat16, µs"],
        [row for layout in LAYOUTS for row in _product_rows(device, bandwidth, sizes, layout)],
    )
    load = sizes.decodes[-1]
    yield Table(
        f"One layer's paged_attention, {load.batch} sequences of {load.context:,} tokens",
        ["Cache", "µs", "Floor, µs"],
        [_attention_row(device, bandwidth, sizes, dtype) for dtype in (torch.bfloat16, torch.int8)],
    )
    longest = 256 + 2 * sizes.repeats
    settings = {"max_batch_size": 1, "max_seq_len": longest, "kv_cache_tokens": 2 * longest}
    with random_llm(shape, device, quantization="int4", **settings) as llm:
        step = step_seconds(llm, shape.prompts(1, sizes.decodes[0].context), sizes.repeats)
    head = shape.hidden * shape.vocab
    floor = ((shape.read_bytes // 2 - head) * 4.5 + head * 8.5) / 8 / bandwidth
    outcome = verdict(f"{STEP_TARGET} ×", step <= STEP_TARGET * floor)
    yield Table(
        "A decode step at batch 1 with --quantization int4",
        ["Step, ms", "Floor, ms", "Over the floor", "Target"],
        [[1e3 * step, 1e3 * floor, times(step / floor), outcome]],
    )


def _product_rows(
    device: torch.device, bandwidth: float, sizes: Sizes, layout: str
) -> Iterator[list[Any]]:
    weight = random_quantized(layout, 2 * sizes.model.mlp, sizes.model.hidden).to(device)
    plain = weight.dequantize(torch.bfloat16)

    def microseconds(product: Any, *arguments: Any) -> float:
        return 1e6 * device_seconds(lambda _: product(*arguments), device, sizes.repeats)

    for rows in (1, sizes.decodes[-1].batch, sizes.step_tokens):
        inputs = torch.randn(rows, sizes.model.hidden, dtype=torch.bfloat16, device=device)
        ours = microseconds(gpu.quantized_product, inputs, weight, None, inputs.dtype)
        theirs = microseconds(torch.mm, inputs, plain.T)
        yield [layout, rows, ours, 1e6 * weight.nbytes / bandwidth, theirs]


def _attention_row(
    device: torch.device, bandwidth: float, sizes: Sizes, dtype: torch.dtype
) -> list[Any]:
    shape, (batch, context, _) = sizes.model, sizes.decodes[-1]
    dims = {"kv_heads": shape.kv_heads, "head_dim": shape.head_dim, "value_dim": shape.head_dim}
    layer = AttentionLayer(heads=shape.heads, scale_size=2 * (dtype == torch.int8), **dims)
    tables = np.random.default_rng(0).permutation(batch * -(-context // BLOCK_SIZE))
    blocks = torch.ones(len(tables), layer.key_size + layer.value_size, dtype=dtype, device=device)
    spans = [Span(np.zeros(1), context - 1, own[None]) for own in tables.reshape(batch, -1)]
    query = torch.randn(batch, shape.heads, shape.head_dim, dtype=torch.bfloat16, device=device)
    arguments = query, *entries_in(blocks, layer, 0, 0)[2:], *trial_step(spans, device).attention
    spent = device_seconds(
        lambda _: gpu.paged_attention(*arguments, 1, 0, 0), device, sizes.repeats
    )
    return [str(dtype).removeprefix("torch."), 1e6 * spent, 1e6 * blocks.nbytes / bandwidth]
