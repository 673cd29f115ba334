"""An `LLM` on a Llama with random weights, and the time that its decode steps take."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from beamwright import LLM
from beamwright.models.loading import LoadedModel
from beamwright.models.weights.quantizing import quantizing
from tests.support.tokenizers import save_byte_level_tokenizer

_SEEDS = np.random.default_rng(0)


class Shape(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocab: int

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def token_bytes(self) -> int:
        """Of the KV cache, in bfloat16."""
        return 4 * self.layers * self.kv_width

    @property
    def read_bytes(self) -> int:
        """The matrices that a step reads whole, which the embedding is not."""
        layer = 2 * self.hidden + 2 * self.kv_width + 3 * self.mlp
        return 2 * self.hidden * (self.layers * layer + self.vocab)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """New ones each time, which miss the prefix cache."""
        return _SEEDS.integers(self.vocab, size=(count, length)).tolist()


@contextmanager
def random_llm(shape: Shape, device: torch.device, **settings: Any) -> Iterator[LLM]:
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocab,
        max_position_embeddings=8192,
    )
    with (
        TemporaryDirectory() as folder,
        patch("beamwright.worker.prepared_model.load_model", _random_model),
    ):
        config.save_pretrained(folder)
        save_byte_level_tokenizer(folder)
        with LLM(folder, device=str(device), dtype="bfloat16", **settings) as llm:
            yield llm


def decode(llm: LLM, prompts: Sequence[list[int]], steps: int, **fields: Any) -> float:
    """Seconds a step, over that many after the first token."""
    outputs = llm.generate(prompts, max_tokens=steps + 1, end_id=-1, progress=False, **fields)
    spans = (each.metrics.last_token_time_ns - each.metrics.first_token_time_ns for each in outputs)
    return statistics.median(spans) / steps / 1e9


def step_seconds(llm: LLM, prompts: Sequence[list[int]], steps: int, **fields: Any) -> float:
    # With their prompts in the prefix cache, the requests then start almost together.
    decode(llm, prompts, 1, **fields)
    return decode(llm, prompts, steps, **fields)


def _random_model(
    engine: Any, config: Any, device: torch.device, dtype: torch.dtype, *_: Any
) -> LoadedModel:
    """Made on the device, since a checkpoint of this size would take minutes to write and read."""
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    module = model.eval().requires_grad_(False)
    if engine.quantization != "none":
        with quantizing(module, engine.quantization):
            for part in module.modules():
                for name, weight in list(part.named_parameters(recurse=False)):
                    setattr(part, name, weight)
    return LoadedModel(module.to(device))
