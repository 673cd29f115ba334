"""Measures the GPU memory that serving takes beside the weights and the KV cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.kernels.interface import Kernels
from beamwright.kernels.transfers import upload
from beamwright.scheduling.cache_spec import CacheSpec
from beamwright.worker.capacity import MEMORY_ADVICE, Capacity, step_limits
from beamwright.worker.checks.trial_steps import blank_sources, blank_step
from beamwright.worker.hardware import free_bytes
from beamwright.worker.prepared_model import PreparedModel
from beamwright.worker.runner import ModelRunner
from beamwright.worker.startup.warm_up import capture_graphs

_FRAGMENTATION = 1.25
"""Steps of other sizes leave gaps in the allocator's blocks, which one step does not show."""


class PeakMemory(NamedTuple):
    held: int
    """Memory that stays allocated: graphs, their buffers and RoPE tables."""
    step: int
    """Memory that the largest step needs while it runs."""


@torch.inference_mode()
def measure_peak_memory(config: EngineConfig, models: Sequence[PreparedModel]) -> PeakMemory:
    """Runs the models over a cache of one block. A graph holds its cache, so none is kept."""
    device = models[0].device
    runners = [ModelRunner(model, _trial_capacity(config, model)) for model in models]
    # Only a cache of the default size depends on what the graphs take.
    graphs = [capture_graphs(runner) for runner in runners if config.kv_cache_tokens is None]
    step = _step_bytes(runners, config.max_batch_size)
    free = free_bytes(device)
    del runners, graphs
    return PeakMemory(held=max(free_bytes(device) - free, 0), step=int(_FRAGMENTATION * step))


def _trial_capacity(config: EngineConfig, model: PreparedModel) -> Capacity:
    tokens, logit_rows = step_limits(config, model.device.type)
    has_windows = any(table.window for table in model.layout.tables)
    most_tokens = None if has_windows else config.kv_cache_tokens
    tokens = min(tokens, most_tokens or tokens)
    longest = model.longest or tokens
    return Capacity(
        spec=CacheSpec(tables=model.layout.tables, num_blocks=1, num_slots=1),
        max_seq_len=min(longest, most_tokens or longest),
        max_num_tokens=tokens,
        max_logit_rows=min(logit_rows, tokens),
    )


def _step_bytes(runners: Sequence[ModelRunner], max_batch_size: int) -> int:
    device = runners[0].device
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_reserved(device)
    try:
        for runner in runners:
            if encoder := runner.model.encoder:
                count = runner.max_num_tokens // encoder.longest + 2
                runner.encode(blank_sources(encoder, [encoder.longest] * count, device))
            _decode(runner.kernels, _largest_step(runner, max_batch_size), max_batch_size)
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"A step of {runners[0].max_num_tokens} tokens does not fit in the GPU memory that "
            f"{runners[0].model.config.model} leaves free. {MEMORY_ADVICE}"
        ) from error
    return torch.cuda.max_memory_reserved(device) - before


def _largest_step(runner: ModelRunner, max_batch_size: int) -> Tensor:
    """Sequences that decode, and prompts up to the limit of tokens."""
    decoding = min(max_batch_size, runner.max_num_tokens) - 1
    whole, rest = divmod(runner.max_num_tokens - decoding, runner.max_seq_len)
    counts = [1] * decoding + [runner.max_seq_len] * whole + [rest] * bool(rest)
    step = blank_step(counts, len(runner.spec.tables), runner.device)
    step.logit_rows = upload(np.arange(runner.max_logit_rows), np.int64, runner.device)
    # Attention sizes its scratch by this bound.
    for batch in step.attention:
        batch.max_context_length = runner.max_seq_len
    return runner.forward(step)


def _decode(kernels: Kernels, logits: Tensor, max_batch_size: int) -> None:
    """The model's logits and the processed ones are alive at once, each also as log-probabilities.

    Random values stand in, since the kernels' time depends on ties.
    """
    processed = torch.randn_like(logits)
    log_probs = [kernels.log_softmax(each) for each in (logits, processed)]
    halves, top_k = logits.new_full((len(logits),), 0.5), np.full(len(logits), 8)
    top_k_column = upload(top_k, np.int32, logits.device)
    cutoffs = kernels.find_cutoffs(processed, halves, top_k_column, halves, halves)
    kernels.draw(processed, halves, cutoffs, top_k_column.long())
    beams = min(max_batch_size, len(logits))
    one_group = upload([0, beams], np.int32, logits.device)
    kernels.top_candidates(log_probs[1][:beams], halves[:beams], one_group, 2 * beams)
