"""Decides what each rank holds, from a model that has no weights yet.

Where the model's `tp_plan` pairs a block's layers, the first ones are cut along their outputs and
the last along its inputs, and one sum ends the block. Any other linear layer is cut along its
outputs, which are then gathered: that is right for every model, but takes more messages.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from beamwright.engine_config import MAX_TENSOR_PARALLEL_SIZE
from beamwright.kernels.collectives import Ranks
from beamwright.models.weights.experts import expert_weights
from beamwright.models.weights.projections import READ_DIRECTLY, ROUTERS, is_linear
from beamwright.models.weights.shard import Cut, Shard

_PAIRED = {"colwise": "outputs", "rowwise": "inputs"}
_LEFT_WHOLE = ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj")
_KEYS_AND_VALUES = ("k_proj", "v_proj")
_HEAD_SETTINGS = {"heads": "num_attention_heads", "key heads": "num_key_value_heads"}
_WORD = 8
"""Outputs that a quantized checkpoint may pack together."""

_ATTENTION = dict.fromkeys(("q_proj", "k_proj", "v_proj", "sinks"), "colwise")
_ADDED_STYLES = {"gpt_oss": {**_ATTENTION, "o_proj": "rowwise"}}
"""Sharding styles by a layer's last name, for families whose `tp_plan` leaves it out."""
_UNPAIRED = ("doge", "gemma3n_text")
"""Families whose `tp_plan` is wrong. Gemma 3n, for one, takes a mean over its MLP's width."""


class _Count(NamedTuple):
    name: str
    value: int
    may_repeat: bool = False

    def fits(self, size: int) -> bool:
        return Ranks(size=size).can_share(self.value) if self.may_repeat else self.value % size == 0


class ShardingPlan:
    def __init__(self, model: Any, ranks: Ranks, can_cut_inputs: bool = True) -> None:
        """Raises ValueError if that many ranks cannot divide the model."""
        self.ranks = ranks
        self.shards: dict[str, Shard] = {}
        """By a layer's path."""
        self.cuts: dict[str, Cut] = {}
        """By a weight's name."""
        self.zeroed: set[str] = set()
        """Biases that another rank adds to a sum."""
        self.paired: dict[str, int] = {}
        """By a paired block's path: how many ranks hold each of its key heads."""
        if ranks.size > 1:
            config = model.config.get_text_config(decoder=model.config.is_encoder_decoder or None)
            self._family, self._counts = config.model_type, list(_count_heads(config))
            self._divide(model, can_cut_inputs and self._family not in _UNPAIRED)
            self._check_counts()

    def share(self, name: str, whole: Tensor) -> Tensor:
        if name in self.zeroed:
            return torch.zeros_like(whole)
        return self.cuts[name].of(whole) if name in self.cuts else whole

    def whole_shape(self, name: str, held: torch.Size) -> torch.Size:
        return cut.resized(held, cut.length) if (cut := self.cuts.get(name)) else held

    def _divide(self, model: Any, may_pair: bool) -> None:
        ends = embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        cuts_ends = (
            isinstance(embedding, nn.Embedding)
            and is_linear(head)
            and not any(name.endswith("bias") for name in model.all_tied_weights_keys)
            and not model.config.is_encoder_decoder
        )
        for path, module in model.named_modules(remove_duplicate=False):
            parent, _, name = path.rpartition(".")
            if expert_weights(module):
                self._cut_experts(path, module)
            elif module in ends:
                if cuts_ends:
                    self._cut_and_gather(path, module)
            elif is_linear(module):
                is_in_router = not set(ROUTERS).isdisjoint(path.split("."))
                if not (parent in self.paired or is_in_router or name in READ_DIRECTLY):
                    self._cut_and_gather(path, module)
            elif may_pair and (styles := self._paired_styles(model, path, module)):
                self._cut_block(path, module, styles)
        for name, source in model.all_tied_weights_keys.items():
            if self.cuts.get(name) != self.cuts.get(source):
                raise ValueError(f"{name} is tied to {source}, so tensor_parallel_size must be 1.")

    def _paired_styles(self, model: Any, path: str, block: nn.Module) -> dict[str, str]:
        """Sharding styles by the names of the block's layers and weights.

        Empty if it cannot be paired.
        """
        plan, added = getattr(model, "tp_plan", None) or {}, _ADDED_STYLES.get(self._family, {})
        members = dict(block.named_children()) | dict(block.named_parameters(recurse=False))
        styles = {}
        for name, member in members.items():
            key = re.sub(r"(?<=\.)\d+(?=\.)", "*", f"{path}.{name}")
            if (style := plan.get(key, added.get(name))) and style not in _LEFT_WHOLE:
                if not (is_linear(member) or (isinstance(member, Tensor) and style == "colwise")):
                    return {}
                styles[name] = style
        return styles if set(styles.values()) == _PAIRED.keys() else {}

    def _cut_block(self, path: str, block: Any, styles: dict[str, str]) -> None:
        has_keys = "k_proj" in styles and hasattr(block, "head_dim")
        key_heads = len(block.k_proj.weight) // block.head_dim if has_keys else self.ranks.size
        self.paired[path] = max(self.ranks.size // key_heads, 1)
        for name, style in styles.items():
            member, along = getattr(block, name), _PAIRED[style]
            axis = _axis(member, along)
            length = getattr(member, "weight", member).shape[axis]
            if is_by_head := has_keys and name in _KEYS_AND_VALUES:
                self._counts.append(_Count("key heads", key_heads, may_repeat=True))
            else:
                self._counts.append(_Count(f"{along} of {name}", length))
            cut = self._even_cut(along, axis, length, key_heads if is_by_head else self.ranks.size)
            if isinstance(member, Tensor):
                self.cuts[f"{path}.{name}"] = cut
            else:
                self._add_layer(f"{path}.{name}", member, Shard(self.ranks, cut))

    def _cut_and_gather(self, path: str, layer: Any) -> None:
        """The last rank may get less. A layer too narrow to give it anything stays whole."""
        axis, (rank, size) = _axis(layer, "outputs"), (self.ranks.rank, self.ranks.size)
        length = layer.weight.shape[axis]
        width = -(-length // (size * _WORD)) * _WORD
        if width * (size - 1) < length:
            cut = Cut("outputs", axis, rank * width, min((rank + 1) * width, length), length)
            self._add_layer(path, layer, Shard(self.ranks, cut, gathered_width=width))

    def _cut_experts(self, path: str, experts: Any) -> None:
        count = len(experts.down_proj)
        self._counts.append(_Count("experts", count))
        cut = self._even_cut("experts", 0, count, self.ranks.size)
        self.shards[path] = Shard(self.ranks, cut)
        for name, weight in experts.named_parameters():
            if weight.ndim > 1 and len(weight) == count:
                self.cuts[f"{path}.{name}"] = cut

    def _even_cut(self, along: Any, axis: int, length: int, pieces: int) -> Cut:
        own, width = self.ranks.share(pieces), length // pieces
        return Cut(along, axis, own.start * width, own.stop * width, length)

    def _add_layer(self, path: str, layer: Any, shard: Shard) -> None:
        self.shards[path], self.cuts[f"{path}.weight"] = shard, shard.cut
        if getattr(layer, "bias", None) is None:
            return
        if shard.cut.along == "outputs":
            self.cuts[f"{path}.bias"] = shard.cut._replace(axis=0)
        elif self.ranks.rank:
            self.zeroed.add(f"{path}.bias")

    def _check_counts(self) -> None:
        if unfit := [each for each in self._counts if not each.fits(self.ranks.size)]:
            counts, sizes = set(self._counts), range(1, MAX_TENSOR_PARALLEL_SIZE + 1)
            *some, last = (n for n in sizes if all(each.fits(n) for each in counts))
            raise ValueError(
                f"tensor_parallel_size is {self.ranks.size}, which does not divide its "
                f"{unfit[0].value} {unfit[0].name}. It must be "
                f"{', '.join(map(str, some))}{' or ' * bool(some)}{last}."
            )


def _count_heads(config: Any) -> Iterator[_Count]:
    for own in config.per_layer_config if config.is_heterogeneous else [config]:
        for name, setting in _HEAD_SETTINGS.items():
            if isinstance(count := getattr(own, setting, None), int) and count:
                yield _Count(name, count, may_repeat=name == "key heads")


def _axis(layer: Any, along: str) -> int:
    return int((along == "inputs") != isinstance(layer, Conv1D))
