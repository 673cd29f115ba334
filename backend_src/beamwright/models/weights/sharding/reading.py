"""Has transformers' loader read only a rank's share of a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from beamwright.kernels.quantized import OWN_GROUP
from beamwright.models.weights.converting import converting
from beamwright.models.weights.formats.stored import share_of
from beamwright.models.weights.shard import Cut
from beamwright.models.weights.sharding.plan import ShardingPlan

_EXPERT_NUMBER = re.compile(r"experts\.(?:expert_)?(\d+)\.")


@contextmanager
def reading_shares(
    model: Any, plan: ShardingPlan, tensors: Mapping[str, Any], mapping: Any, will_quantize: bool
) -> Iterator[Mapping[str, Any]]:
    """Gives what to load in the place of `tensors`. `mapping` is transformers' for the model.

    A weight that transformers builds by other means than stacking experts is read whole, and
    cut as it is set. So is one whose cut would change how it is quantized.
    """
    if not plan.cuts:
        yield tensors
        return
    shares, cut_when_set = dict(tensors), {}
    sources, converted = _find_sources(model, tensors, mapping)
    for name, cut in plan.cuts.items():
        path, _, last = name.rpartition(".")
        layer, keys = model.get_submodule(path), sources[name]
        if isinstance(layer, nn.Embedding) and (padding := layer.padding_idx) is not None:
            # Some models clear that row once they have loaded.
            layer.padding_idx = padding - cut.start if cut.start <= padding < cut.stop else None
        splits_group = will_quantize and cut.along == "inputs" and cut.size % OWN_GROUP
        if numbers := _expert_numbers(keys, cut):
            for key in (key for key in keys if not cut.start <= numbers[key] < cut.stop):
                del shares[key]
        elif splits_group or (name in converted and (cut.along != "experts" or len(keys) != 1)):
            cut_when_set[layer, last] = cut
            continue
        else:
            shares |= {key: share_of(tensors[key], cut) for key in keys}
        whole = getattr(layer, last)
        shape = cut.resized(whole.shape, cut.size)
        layer._parameters[last] = nn.Parameter(whole.new_empty(shape), requires_grad=False)

    def convert(module: nn.Module, name: str, weight: Tensor) -> Tensor | None:
        cut = cut_when_set.get((module, name))
        return cut.of(weight.detach()) if cut else None

    with converting(convert):
        yield shares


def _find_sources(
    model: Any, tensors: Mapping[str, Any], mapping: Any
) -> tuple[dict[str, list[str]], set[str]]:
    """The checkpoint's keys for each weight, and the weights that are more than renamed."""
    renamings = [each for each in mapping or () if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping or () if isinstance(each, WeightConverter)]
    targets = {
        source: each.target_patterns for each in converters for source in each.source_patterns
    }
    known = model.base_model_prefix, (state := model.state_dict())
    sources, converted = defaultdict(list), set[str]()
    for key in tensors:
        name, pattern = rename_source_key(key, renamings, converters, *known)
        if name not in state and key in state:
            name, pattern = rename_source_key(key, [], [], *known)
        made = [name.replace(targets[pattern][0], e) for e in targets[pattern]] if pattern else []
        converted.update(made)
        if len(made) < 2:
            sources[name].append(key)
    return sources, converted


def _expert_numbers(keys: list[str], cut: Cut) -> dict[str, int]:
    """Empty unless the checkpoint holds each expert apart."""
    found = {key: int(match[1]) for key in keys if (match := _EXPERT_NUMBER.search(key))}
    is_complete = len(found) == len(keys) and set(found.values()) == set(range(cut.length))
    return found if cut.along == "experts" and is_complete else {}
