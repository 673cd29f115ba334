"""Start-up checks of the GPU's kernels and graphs, so that a fault stops the start, not a request.

Tolerances are wide enough for any order of rounding, and far below what a wrong index does.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamwright.engine_config import BLOCK_SIZE
from beamwright.errors import ConfigError
from beamwright.kernels import reference
from beamwright.kernels.int8_cache import read_entries, scales_of
from beamwright.kernels.interface import Kernels
from beamwright.kernels.quantized import Quantized
from beamwright.models.caches.paged import PagedCache
from beamwright.models.step_inputs import StepInputs
from beamwright.models.support import one_line
from beamwright.scheduling.block_pool import blocks_for
from beamwright.worker.checks.kernel_trials import ModelShape, Trial, all_trials, copy_to
from beamwright.worker.checks.trial_steps import trial_step
from beamwright.worker.graphs import DecodeGraphs
from beamwright.worker.spans import Span

GRAPH_ADVICE = "Start with --no-cuda-graphs, or with --kernels reference."
_KERNEL_ADVICE = "Start with --kernels reference to serve without the GPU kernels."
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_QUANTIZED_TOLERANCE = 0.1
"""The inputs, and not only the weights, may be rounded to FP8."""
_PROMPT_LENGTH = 300


@torch.inference_mode()
def check_kernels(kernels: Kernels, shape: ModelShape, device: torch.device) -> None:
    """Runs each kernel, which also compiles it, beside the reference on the CPU."""
    for trial in all_trials(shape):
        expected = _outcome(reference, trial, torch.device("cpu"))
        with _stopping(f"The GPU kernel {trial[0]}", _KERNEL_ADVICE):
            for found, wanted in zip(_outcome(kernels, trial, device), expected, strict=True):
                tolerance = _TOLERANCES.get(wanted.dtype, 0)
                if any(isinstance(each, Quantized) for each in trial[1]):
                    tolerance = _QUANTIZED_TOLERANCE
                torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


def _outcome(kernels: Any, trial: Trial, device: torch.device) -> list[Tensor]:
    """What the kernel returns, and its arguments afterwards."""
    name, arguments = trial[0], [copy_to(argument, device) for argument in trial[1]]
    result = getattr(kernels, name)(*arguments)
    if name == "find_cutoffs":
        # Any value in the same gap is right. The log lets rounding move one of thousands across.
        return [(arguments[0] >= result[:, None]).sum(1).cpu().float().log().half()]
    results = result if isinstance(result, tuple) else (result,)
    # The one may overwrite its input, and the other's addresses differ between devices.
    kept = {"rotate_and_cache": arguments[1:], "add_low_rank": arguments[:2]}.get(name, arguments)
    return [_comparable(value) for value in (*results, *kept) if isinstance(value, Tensor)]


def _comparable(tensor: Tensor) -> Tensor:
    """An int8 cache's elements may round either way, and so count as coarsely as bfloat16."""
    if tensor.dtype != torch.int8:
        return tensor.cpu()
    return (read_entries(tensor, slice(None)) / 4).bfloat16().cpu()


@torch.inference_mode()
def check_graphs(
    graphs: DecodeGraphs, eager: Callable[[StepInputs], Tensor], cache: PagedCache
) -> None:
    """Computes a prompt eagerly, then has every graph decode some of its positions again.

    `cache` is not yet in use, and is left zeroed.
    """
    generator, num_tables = np.random.default_rng(0), len(cache.layout.tables)
    length = min(_PROMPT_LENGTH, graphs.max_seq_len, len(cache.blocks) // num_tables * BLOCK_SIZE)
    length = min(length, graphs.longest_source or length)
    prompt, last = generator.integers(graphs.vocab_size, size=length), length - 1
    blocks = np.arange(num_tables * blocks_for(length)).reshape(num_tables, -1)
    # Only the first row writes its entry, and it gives NaN unless it does.
    positions = [last, *generator.integers(last, size=graphs.buckets[-1] - 1)]
    spans = [Span(prompt[at, None], at, blocks, writes=at == last) for at in positions]

    def decoding(count: int) -> StepInputs:
        step = trial_step(spans[:count], graphs.device)
        assert step.states
        step.states.writes[:1].fill_(1)
        return step

    tolerance = 0.01 if cache.layout.dtype == torch.float32 else 0.25
    with _stopping("The model's first step", _KERNEL_ADVICE):
        eager(trial_step([Span(prompt[:last], 0, blocks)], graphs.device))
        expected = eager(decoding(len(spans))).clone()
    for smaller, bucket in zip([0, *graphs.buckets], graphs.buckets, strict=False):
        with _stopping(f"The CUDA graph for {bucket} sequences", GRAPH_ADVICE):
            for _, table, keys, values in cache.attention:
                for part in (keys, values):
                    part = scales_of(part) if part.dtype == torch.int8 else part
                    part[blocks[table, -1], :, last % BLOCK_SIZE].fill_(math.nan)
            found = graphs.replay(decoding(smaller + 1))
            _compare_logits(found, expected[: smaller + 1], tolerance)
    cache.blocks[: blocks.size].zero_()
    cache.slots[:2].zero_()


def _compare_logits(found: Tensor, expected: Tensor, tolerance: float) -> None:
    errors = (found - expected).std(1) / expected.std(1)
    # The median passes a rare near-tie between experts. It is NaN if any row is.
    if not errors.median() <= tolerance:
        raise ValueError("its logits differ from those of an eager step.")


@contextmanager
def _stopping(subject: str, advice: str) -> Iterator[None]:
    """Compilers, the driver and comparisons each raise their own kind of error."""
    try:
        yield
    except Exception as error:
        message = f"{subject} failed its start-up check: {one_line(error)}. {advice}"
        raise ConfigError(message) from error
