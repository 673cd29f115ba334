"""Each kernel that has no benchmark of its own, beside the time to move its bytes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamwright.engine_config import BLOCK_SIZE
from beamwright.kernels import gpu
from beamwright.kernels.packed_adapter import LowRankUpdate, PackedAdapter
from beamwright.worker.checks.trial_steps import trial_step
from beamwright.worker.spans import Span
from scripts.bench.harness import Table, times
from scripts.gpu_check.sizes import Sizes
from scripts.gpu_check.timing import device_seconds

Call = tuple[str, tuple[Any, ...], int]
"""A kernel's name, its arguments, and the bytes that it must read and write."""


def measure(device: torch.device, bandwidth: float, sizes: Sizes) -> Iterator[Table]:
    def row(name: str, arguments: tuple[Any, ...], moved: int) -> list[Any]:
        kernel = getattr(gpu, name.partition(",")[0])
        spent = device_seconds(lambda _: kernel(*arguments), device, sizes.repeats)
        return [name, 1e6 * spent, 1e6 * moved / bandwidth, times(spent * bandwidth / moved)]

    rows, vocab = sizes.logits
    for title, calls in (
        (f"Kernels on {sizes.step_tokens:,} tokens", _model_calls(device, sizes)),
        ("Kernels of recurrent layers and of experts", _mixer_calls(device, sizes)),
        (f"Kernels on {rows} × {vocab:,} logits", _decoding_calls(device, rows, vocab)),
    ):
        columns = ["Kernel", "With its launch, µs", "Floor, µs", "Over the floor"]
        yield Table(title, columns, [row(*call) for call in calls])


def _model_calls(device: torch.device, sizes: Sizes) -> Iterator[Call]:
    shape, tokens = sizes.model, sizes.step_tokens

    def normal(*size: int) -> Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=device)

    hidden, update = normal(2, tokens, shape.hidden)
    yield "add_rms_norm", (update, hidden, normal(shape.hidden), 1e-5), 4 * hidden.nbytes
    gate_up = normal(tokens, 2 * shape.mlp)
    yield "silu_gate", (gate_up,), gate_up.nbytes * 3 // 2

    caches = normal(2, tokens // BLOCK_SIZE, shape.kv_heads, BLOCK_SIZE, shape.head_dim)
    places = torch.arange(tokens, device=device)
    entries = normal(2, tokens, shape.kv_heads, shape.head_dim)
    yield "write_cache", (*entries, *caches, places), 2 * caches.nbytes
    copies = places[: tokens // BLOCK_SIZE].view(-1, 2)
    yield "copy_blocks", (caches, copies), caches.nbytes
    qkv, cos_sin = normal(tokens, shape.hidden + 2 * shape.kv_width), normal(tokens, shape.head_dim)
    yield "rotate_and_cache", (qkv, places, cos_sin.float(), *caches, places), 2 * qkv.nbytes

    matrices = torch.randn(2, 16, shape.hidden, dtype=torch.bfloat16) / shape.hidden
    adapter = PackedAdapter({0: LowRankUpdate(*matrices, 0)}, 1, device)
    addresses = torch.full_like(places, adapter.address)
    yield "add_low_rank", (update, hidden, addresses, range(1)), 3 * hidden.nbytes


def _mixer_calls(device: torch.device, sizes: Sizes) -> Iterator[Call]:
    """A decode step of the full batch, then one prompt. Each token has 4 of 32 experts."""
    shape, normal = sizes.model, partial(torch.randn, device=device)
    for sequences, count in ((sizes.full_batch.batch, 1), (1, sizes.step_tokens)):
        tokens, label = sequences * count, f", {sequences} × {count:,} tokens"
        blocks = np.zeros((1, count // BLOCK_SIZE + 1), np.int64)
        batch = trial_step(
            [Span(np.zeros(count), 1, blocks, at) for at in range(sequences)], device
        )
        inputs, taps = normal(tokens, shape.hidden).bfloat16(), normal(4, shape.hidden).bfloat16()
        states = normal(sequences, 3, shape.hidden)
        moved = 2 * (inputs.nbytes + states.nbytes)
        yield f"causal_conv{label}", (inputs, taps, None, states, batch.states), moved
        heads = normal(3, tokens, shape.heads, shape.head_dim) / shape.head_dim
        states = normal(sequences, shape.heads, shape.head_dim, shape.head_dim)
        beta = normal(tokens, shape.heads).sigmoid()
        arguments = *heads, -beta[..., None], None, beta, states, batch.states
        yield f"scan{label}", arguments, heads.nbytes * 4 // 3 + 2 * states.nbytes
        weights = gpu.pack_groups(normal(32, shape.kv_width, shape.hidden).bfloat16())
        starts = torch.linspace(0, 4 * tokens, 33, device=device).int()
        arguments = inputs.repeat(4, 1), weights, starts, shape.kv_width
        yield f"grouped_product{label}", arguments, weights.nbytes + 4 * inputs.nbytes


def _decoding_calls(device: torch.device, rows: int, vocab: int) -> Iterator[Call]:
    logits = 3 * torch.randn(rows, vocab, device=device)
    numbers = torch.arange(rows, dtype=torch.int32, device=device)
    zeros, most = logits.new_zeros(rows), logits.new_full((rows,), 0.9)
    yield "add_bias", (logits, numbers, numbers, zeros), 5 * zeros.nbytes
    yield "log_softmax", (logits,), 2 * logits.nbytes
    yield "find_cutoffs", (logits, most, zeros.int(), most, zeros), logits.nbytes
    yield "draw", (logits, most, zeros, numbers.long()), logits.nbytes
    one_group = torch.tensor([0, rows], dtype=torch.int32, device=device)
    yield "top_candidates", (logits, zeros, one_group, 2 * rows), logits.nbytes
    masks = numbers.new_ones(rows, -(-vocab // 32))
    yield "apply_masks", (logits, numbers, masks), logits.nbytes
