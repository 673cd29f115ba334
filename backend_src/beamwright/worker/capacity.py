"""How many tokens fit in a sequence, in a step and in the KV cache."""

import logging
from bisect import bisect_right
from dataclasses import dataclass, replace

from beamwright.engine_config import BLOCK_SIZE, EngineConfig
from beamwright.errors import ConfigError
from beamwright.limits import MAX_EXTRA_LOGIT_ROWS
from beamwright.scheduling.block_pool import blocks_for
from beamwright.scheduling.cache_spec import WHOLE_CONTEXT, CacheSpec, Reach

MEMORY_ADVICE = "Lower --max-num-tokens or --max-batch-size, or free some of the GPU's memory."
_DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_CPU_CACHE_SHARE = 0.25
"""A host's memory is shared with other programs."""
_ROW_BYTES_PER_TOKEN = 32
"""What the worker's row table and its scans take, for each position of each row."""
_UNBOUNDED_CONTEXT = 32_768
"""The context of a model that has no limit of its own, and whose cache does not grow with it."""
_MOST_STATE_SHARE = 0.5
"""The most of the cache's memory that states take, in a model that also has keys and values."""
_SAVED_STATES = 64

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Capacity:
    spec: CacheSpec
    max_seq_len: int
    max_num_tokens: int
    max_logit_rows: int
    """The most rows of logits that a step asks for."""

    def for_length(self, longest: int | None) -> "Capacity":
        """The capacity for a model whose own limit is `longest`."""
        return replace(self, max_seq_len=min(longest or self.max_seq_len, self.max_seq_len))


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes on the device, once the weights are there."""

    free: int
    share: int
    """The part of `free` that is this engine's, when several share the device."""
    working: int = 0
    """What the graphs and the largest step were measured to take."""


def check_length(config: EngineConfig, model_limit: int | None) -> int | None:
    """The longest sequence that the settings and the model allow, if either sets a limit."""
    if config.max_seq_len and model_limit and config.max_seq_len > model_limit:
        raise ConfigError(
            f"max_seq_len is {config.max_seq_len}, "
            f"but {config.model} can be served up to {model_limit} tokens."
        )
    return config.max_seq_len or model_limit


def step_limits(config: EngineConfig, device_type: str) -> tuple[int, int]:
    """The most tokens in a step, and the most rows of logits."""
    tokens = config.max_num_tokens or max(_DEFAULT_STEP_TOKENS[device_type], config.max_batch_size)
    return tokens, min(tokens, config.max_batch_size + MAX_EXTRA_LOGIT_ROWS)


def row_table_bytes(config: EngineConfig, max_seq_len: int) -> int:
    return config.max_batch_size * max_seq_len * _ROW_BYTES_PER_TOKEN


def plan_capacity(
    config: EngineConfig,
    *,
    device_type: str,
    memory: Memory,
    block_bytes: int,
    longest: int | None,
    tables: tuple[Reach, ...] = (WHOLE_CONTEXT,),
    slot_bytes: int = 0,
    longest_source: int = 0,
) -> Capacity:
    """`kv_cache_tokens` counts tokens that every layer holds. A column is a block of each table."""
    column_bytes = block_bytes * len(tables)
    if longest is None and not (block_bytes and WHOLE_CONTEXT in tables):
        longest = _UNBOUNDED_CONTEXT
    if device_type == "cpu":
        room = int(memory.share * _CPU_CACHE_SHARE)
    else:
        room = _room_on_gpu(config, memory, column_bytes + slot_bytes)
    slots = _count_slots(config, room * (_MOST_STATE_SHARE if block_bytes else 1), slot_bytes)
    room, free = room - slots * slot_bytes, memory.free - slots * slot_bytes
    if config.kv_cache_tokens is not None:
        columns = config.kv_cache_tokens // BLOCK_SIZE
    else:
        row_bytes = 0 if device_type == "cpu" else row_table_bytes(config, 1)
        sizes = column_bytes, row_bytes, len(tables)
        columns = _default_columns(config, room, *sizes, longest, longest_source)
    if columns * column_bytes > free:
        raise ConfigError(
            f"kv_cache_tokens is {columns * BLOCK_SIZE}, but the memory that {config.model} leaves "
            f"free holds {max(free, 0) // max(column_bytes, 1) * BLOCK_SIZE}."
        )
    if (config.max_beam_width or 1) > columns:
        raise ConfigError(
            f"max_beam_width {config.max_beam_width} needs a block for each beam, but the KV "
            f"cache has {columns}; raise kv_cache_tokens or lower the width."
        )
    spec = CacheSpec(tables=tables, num_blocks=columns * len(tables), num_slots=slots)
    tokens = _longest_that_fits(spec, longest, config.num_draft_tokens)
    if (config.max_seq_len or 0) > tokens:
        raise ConfigError(
            f"max_seq_len is {config.max_seq_len}, but the KV cache holds {tokens} tokens. "
            f"{_advice_for_more(config, device_type)}."
        )
    if (longest or 0) > tokens:
        _logger.warning(
            f"The context is shortened from {longest} to {tokens} tokens, all that the KV cache "
            f"holds. {_advice_for_more(config, device_type)}, or set --max-seq-len to accept it."
        )
    step_tokens, logit_rows = step_limits(config, device_type)
    return Capacity(
        spec=spec,
        max_seq_len=min(longest or tokens, tokens),
        max_num_tokens=step_tokens,
        max_logit_rows=logit_rows,
    )


def _default_columns(
    config: EngineConfig,
    room: int,
    column_bytes: int,
    row_bytes: int,
    num_tables: int,
    longest: int | None,
    longest_source: int,
) -> int:
    """The row table takes `row_bytes` a token of context, which is the model's or the cache's."""
    # One more a sequence, for the partial block that a beam copies.
    beside = blocks_for(longest_source) + 1
    most = config.max_batch_size * (blocks_for(longest) + beside) if longest else room
    if not column_bytes:
        return most
    if_shortened = room // (column_bytes + row_bytes * BLOCK_SIZE * num_tables)
    if_whole = (room - row_bytes * longest) // column_bytes if longest else 0
    return max(min(max(if_shortened, if_whole), most), 1)


def _longest_that_fits(spec: CacheSpec, longest: int | None, drafts: int) -> int:
    """With windows, a sequence may be longer than the cache."""
    lengths = range(1, max(blocks_for(longest or 0), spec.num_blocks) + 1)
    count = bisect_right(lengths, spec.num_blocks, key=lambda n: spec.blocks_needed(0, [n], drafts))
    return count * BLOCK_SIZE


def _count_slots(config: EngineConfig, room: float, slot_bytes: int) -> int:
    if not slot_bytes:
        return 0
    wanted = config.max_batch_size * (1 + config.num_draft_tokens) + _SAVED_STATES
    # Two, since a prompt that is computed for another engine needs as many.
    slots = max(min(wanted, int(room) // slot_bytes), 2)
    if (config.max_beam_width or 1) > slots:
        raise ConfigError(
            f"max_beam_width {config.max_beam_width} needs a recurrent state for each beam, but "
            f"the free memory holds {slots}; lower the width."
        )
    if slots < config.max_batch_size:
        _logger.warning(f"At most {slots} sequences run at once: the memory holds no more states.")
    return slots


def _room_on_gpu(config: EngineConfig, memory: Memory, least: int) -> int:
    # The last hundredth is for the driver, which loads each of a library's kernels on first use.
    room = memory.share - memory.share // 100 - memory.working
    if config.kv_cache_tokens is None and room < least + row_table_bytes(config, BLOCK_SIZE):
        raise ConfigError(
            f"{config.model} leaves {max(memory.share, 0) / 2**30:.2f} GiB of this engine's GPU "
            f"memory, and its steps take {memory.working / 2**30:.2f}, so no KV cache fits. "
            f"{MEMORY_ADVICE}"
        )
    # Adapters that may never be sent do not push the cache and its rows below a third.
    return max(room - config.lora_cache_bytes, min(room, memory.share // 3))


def _advice_for_more(config: EngineConfig, device_type: str) -> str:
    if config.kv_cache_tokens is None and device_type != "cpu":
        return "To make room, lower --lora-cache-bytes, --max-num-tokens or --max-batch-size"
    return "Raise --kv-cache-tokens"
