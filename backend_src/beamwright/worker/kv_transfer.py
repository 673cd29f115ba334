"""`context_phase_params`: a prompt's keys, values and states, on their way to another engine.

The payload covers all of the prompt but its last token. The receiver computes that one as an
ordinary decoding step, so no sampling state has to travel. It holds each rank's share in turn.
"""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from beamwright.engine_config import BLOCK_SIZE
from beamwright.errors import InvalidRequestError
from beamwright.kernels.int8_cache import scales_of
from beamwright.models.caches.layout import CacheLayout
from beamwright.models.caches.paged import entries_in
from beamwright.scheduling.block_pool import blocks_for
from beamwright.worker.runner import ModelRunner


def pack_context(
    runner: ModelRunner, prompt: np.ndarray, cache_salt: bytes, raw: Sequence[np.ndarray]
) -> bytes:
    layout, length = runner.model.layout, len(prompt) - 1
    counts, contents = _blocks_by_table(runner, length), []
    for (shape, dtype), own in zip(_shapes(runner, length), raw, strict=True):
        contents.append(torch.empty(shape, dtype=dtype))
        contents[-1].flatten().view(torch.uint8).copy_(torch.from_numpy(own))
    for share in contents[0].tensor_split(runner.model.ranks.size):
        _clear_unwritten(layout, share.split(counts), length)
    return safetensors.torch.save(
        {
            "blocks": contents[0],
            "states": contents[1],
            "checksum": _checksum(contents),
            "model": _digest(runner.model.fingerprint().encode()),
            "prompt": _digest(cache_salt + prompt.tobytes()),
        }
    )


def unpack_context(
    payload: bytes, runner: ModelRunner, prompt: np.ndarray, cache_salt: bytes
) -> list[Tensor]:
    try:
        parts = safetensors.torch.load(payload)
        contents, checksum = [parts["blocks"], parts["states"]], parts["checksum"]
        model, made_for = parts["model"], parts["prompt"]
    except (SafetensorError, KeyError, ValueError, RuntimeError):
        raise _refusal("is damaged, or was not made by a context_only request") from None
    if not _same(checksum, _checksum(contents)):
        raise _refusal("is damaged: its checksum does not match")
    if contents[0].dtype != (dtype := runner.model.layout.dtype):
        raise _refusal(f"holds {contents[0].dtype}, but this engine's dtype is {dtype}")
    if not _same(model, _digest(runner.model.fingerprint().encode())):
        raise _refusal(
            "comes from another model than this engine's, or another tensor_parallel_size"
        )
    fits = [(each.shape, each.dtype) for each in contents] == _shapes(runner, len(prompt) - 1)
    if not fits or not _same(made_for, _digest(cache_salt + prompt.tobytes())):
        raise _refusal("was made for another prompt, adapter or prompt table")
    return contents


def _clear_unwritten(layout: CacheLayout, by_table: Sequence[Tensor], length: int) -> None:
    """Zeroes what the prompt did not write, which may hold an earlier request's keys and values."""
    for blocks, used in zip(by_table, layout.used, strict=True):
        blocks[:, used:] = 0
    for layer, table, offset in layout.attention if length % BLOCK_SIZE else ():
        for part in entries_in(by_table[table], layer, table, offset)[2:]:
            for plane in (part, scales_of(part)) if layer.scale_size and len(part) else (part,):
                plane[-1:, :, length % BLOCK_SIZE :] = 0


def _blocks_by_table(runner: ModelRunner, length: int) -> list[int]:
    return runner.spec.within_reach(length, blocks_for(length)).sum(1).tolist()


def _shapes(runner: ModelRunner, length: int) -> list[tuple[tuple[int, int], torch.dtype]]:
    layout, has_state = runner.model.layout, bool(runner.spec.num_slots and length)
    ranks = runner.model.ranks.size
    blocks = ranks * sum(_blocks_by_table(runner, length)), layout.block_size
    return [(blocks, layout.dtype), ((ranks * has_state, layout.slot_size), torch.float32)]


def _refusal(fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"context_phase_params {fault}.")


def _same(given: Tensor, expected: Tensor) -> bool:
    return given.dtype == expected.dtype and torch.equal(given, expected)


def _checksum(contents: Sequence[Tensor]) -> Tensor:
    return _digest(
        *(each.flatten().view(torch.uint8).numpy().data for each in contents if each.numel())
    )


def _digest(*parts: bytes | memoryview) -> Tensor:
    digest = sha256()
    for part in parts:
        digest.update(part)
    return torch.tensor(list(digest.digest()), dtype=torch.uint8)
