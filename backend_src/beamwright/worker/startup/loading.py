"""From a config to runners that are ready to serve."""

import gc
from dataclasses import replace

import torch

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.kernels.collectives import ALONE, Ranks
from beamwright.models.support import EncoderLimits
from beamwright.worker.capacity import Memory, plan_capacity, row_table_bytes
from beamwright.worker.card_sharing import CardTurn
from beamwright.worker.devices import choose_device, require_kernel_support
from beamwright.worker.hardware import free_bytes, share_threads
from beamwright.worker.prepared_model import PreparedModel
from beamwright.worker.runner import ModelRunner
from beamwright.worker.startup.peak_memory import measure_peak_memory
from beamwright.worker.startup.warm_up import warm_up


def load_runners(
    config: EngineConfig, ranks: Ranks = ALONE
) -> tuple[ModelRunner, ModelRunner | None]:
    """The served model and the draft model, warmed up, with the same number of blocks.

    The first rank holds the whole draft model.
    """
    device = choose_device(config.device)
    load = _load_on_cpu if device.type == "cpu" else _load_on_gpu
    served, *draft = load(config, device, ranks)
    return served, draft[0] if draft else None


def _load_on_cpu(config: EngineConfig, device: torch.device, ranks: Ranks) -> list[ModelRunner]:
    if (sharers := config.engines_per_device * ranks.local_size) > 1:
        share_threads(sharers)
    models = _prepare(config, device, ranks)
    free = free_bytes(device)
    return _start(config, models, Memory(free=free, share=free // sharers))


def _load_on_gpu(config: EngineConfig, device: torch.device, ranks: Ranks) -> list[ModelRunner]:
    if config.kernels == "auto":
        require_kernel_support(device)
    # The first rank's turn comes first, or two engines could each wait for a card the other has.
    if ranks.rank:
        ranks.wait_for_all(device)
    with CardTurn(device, config.engines_per_device) as turn:
        if not ranks.rank:
            ranks.wait_for_all(device)
        models = _prepare(config, device, ranks)
        # Weights that were replaced while loading must not count as used.
        gc.collect()
        peak = measure_peak_memory(config, models)
        memory = turn.memory(working=peak.held + peak.step)
        runners = _start(config, models, memory)
        wanted = peak.step + row_table_bytes(config, runners[0].max_seq_len)
        left = memory.share - peak.held - sum(runner.cache.nbytes for runner in runners)
        turn.claim(max(min(wanted + config.lora_cache_bytes, left), wanted), owner=runners[0])
    return runners


def _prepare(config: EngineConfig, device: torch.device, ranks: Ranks) -> list[PreparedModel]:
    models = [served := PreparedModel(config, device, ranks=ranks)]
    if config.draft_model and not ranks.rank:
        own = replace(config, model=config.draft_model, revision=None, max_seq_len=None)
        own = replace(own, loras={}, lora_dir=None)
        models.append(PreparedModel(own, device, served.layout.tables))
        if not _reads_alike(served.encoder, models[1].encoder):
            raise ConfigError(
                f"draft_model {config.draft_model} cannot read the inputs of {config.model}. "
                "If one has an encoder, both need one, for the same kind and length of input."
            )
    for model in models:
        if model.obstacle and config.num_draft_tokens:
            raise ConfigError(
                f"num_draft_tokens is {config.num_draft_tokens}, but {model.config.model} runs on "
                "the fallback, where drafts would save no time."
            )
    return models


def _reads_alike(served: EncoderLimits | None, draft: EncoderLimits | None) -> bool:
    if served is None or draft is None:
        return served is draft
    return served.num_mels == draft.num_mels and served.longest <= draft.longest


def _start(config: EngineConfig, models: list[PreparedModel], memory: Memory) -> list[ModelRunner]:
    capacity = plan_capacity(
        config,
        device_type=models[0].device.type,
        memory=memory,
        block_bytes=sum(model.block_bytes for model in models),
        longest=models[0].longest,
        tables=models[0].layout.tables,
        slot_bytes=sum(model.slot_bytes for model in models),
        longest_source=models[0].encoder.longest if models[0].encoder else 0,
    )
    sizes = [capacity.spec.num_blocks, capacity.spec.num_slots, capacity.max_seq_len]
    blocks, slots, longest = models[0].ranks.least(sizes, models[0].device)
    spec = replace(capacity.spec, num_blocks=blocks, num_slots=slots)
    capacity = replace(capacity, spec=spec, max_seq_len=longest)
    runners = [ModelRunner(model, capacity.for_length(model.longest)) for model in models]
    for runner in runners:
        warm_up(runner)
    return runners
