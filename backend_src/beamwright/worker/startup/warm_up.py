"""Compiles a model's kernels and captures its graphs, so that no request has to."""

import logging
from functools import partial

import torch

from beamwright.engine_config import BLOCK_SIZE
from beamwright.errors import ConfigError
from beamwright.models.support import one_line
from beamwright.worker.capture import Work, count_host_syncs
from beamwright.worker.checks.self_check import GRAPH_ADVICE, check_graphs
from beamwright.worker.checks.trial_steps import blank_sources, blank_step
from beamwright.worker.graphs import DecodeGraphs
from beamwright.worker.runner import ModelRunner

_logger = logging.getLogger(__name__)


@torch.inference_mode()
def warm_up(runner: ModelRunner) -> None:
    no_copies = torch.zeros((1, 2), dtype=torch.int64, device=runner.device)
    runner.cache.copy_blocks(no_copies)
    runner.cache.copy_states(no_copies)
    if encoder := runner.model.encoder:
        runner.encode(blank_sources(encoder, [min(BLOCK_SIZE, encoder.longest)], runner.device))
    for counts in ([1], [1] * 4, [min(BLOCK_SIZE, runner.max_seq_len)] * 4):
        runner.run_eagerly(blank_step(counts, len(runner.spec.tables), runner.device))
    runner.graphs = capture_graphs(runner)
    if runner.graphs:
        check_graphs(runner.graphs, runner.run_eagerly, runner.cache)
    elif _wants_graphs(runner):
        _logger.warning("This model's code waits for the GPU, so it runs without graphs.")


def capture_graphs(runner: ModelRunner) -> DecodeGraphs | None:
    """None if they are off, or if no graph can hold the model since its code waits for the GPU."""
    if not _wants_graphs(runner):
        return None
    config, encoder = runner.model.config, runner.model.encoder
    try:
        graphs = DecodeGraphs(
            runner.run_eagerly,
            runner.device,
            max_batch_size=config.max_batch_size,
            max_seq_len=runner.max_seq_len,
            vocab_size=runner.vocab_size,
            num_tables=len(runner.spec.tables),
            has_long_rope=runner.model.short_rope_until > 0,
            longest_source=encoder.longest if encoder else 0,
        )
        # A mixture of experts may wait only when it has many tokens.
        if any(_waits(partial(graphs.run_eagerly, graphs.buckets[end])) for end in (0, -1)):
            return None
        # Largest first, so that the smaller graphs fit in the memory it leaves in their pool.
        for bucket in reversed(graphs.buckets):
            graphs.capture(bucket, has_adapters=False)
            # Otherwise the first step to need one captures it: most servers see no adapter.
            if config.loras or config.lora_dir:
                graphs.capture(bucket, has_adapters=True)
    except RuntimeError as error:
        message = f"Capturing CUDA graphs failed: {one_line(error)}. {GRAPH_ADVICE}"
        raise ConfigError(message) from error
    return graphs


def _wants_graphs(runner: ModelRunner) -> bool:
    """A graph of sparse attention would score every position up to `max_seq_len`."""
    model = runner.model
    is_sparse = any(not layer.heads for layer in model.layers.attention)
    return model.has_gpu_kernels and model.config.cuda_graphs and not (model.obstacle or is_sparse)


def _waits(work: Work) -> bool:
    """Judged by the second run, since the first may set things up."""
    work()
    return count_host_syncs(work) > 0
