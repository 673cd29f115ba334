"""Compares a network's logits with transformers' own, for a model whose type is not tested."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamwright.models.step_inputs import StepInputs
from beamwright.worker.checks.trial_steps import TRIAL_SOURCE, trial_step
from beamwright.worker.spans import Span

TESTED_ARCHITECTURES = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama"),
    *("llama4_text", "mistral", "mixtral", "olmo2", "opt", "phi", "phi3", "qwen2", "qwen2_moe"),
    *("qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)
_TESTED_WRAPPERS = ("idefics3", "llama4", "llava", "smolvlm")
SEQUENCES = 2
_CHUNKS = ((0, 3), (3, 4), (4, 7))


def is_tested(model: Any) -> bool:
    config, text_config = model.config, model.config.get_text_config()
    return (
        type(model).__module__.startswith("transformers.")
        and text_config.model_type in TESTED_ARCHITECTURES
        and (config is text_config or config.model_type in _TESTED_WRAPPERS)
    )


class Probe:
    """Two sequences in chunks, which shows state or positions that are kept outside the cache."""

    @torch.inference_mode()
    def __init__(self, model: Any, vocab_size: int, is_rounded: bool = False) -> None:
        """Notes what `generate` would make of each prefix, if it used no cache.

        `is_rounded` tells that the kernels will round inputs or the cache to 8 bits.
        """
        length, device = _CHUNKS[-1][1], model.device
        self._tokens = np.random.default_rng(0).integers(vocab_size, size=(SEQUENCES, length))
        prefixes = (torch.from_numpy(self._tokens[:, : at + 1]).to(device) for at in range(length))
        self._expected = torch.stack([_next_logits(model, each) for each in prefixes], 1)
        self._expected = self._expected[..., :vocab_size].float()
        self.vocab_size = self._expected.shape[2]
        self._is_exact = model.dtype == torch.float32 and not is_rounded
        self._caveat = "" if self._is_exact else ", perhaps only by rounding: try another --dtype"

    @torch.inference_mode()
    def check(self, forward: Callable[[StepInputs], Tensor], num_tables: int) -> None:
        """`forward` needs a state slot for each sequence, and a block in each table."""
        blocks = np.arange(SEQUENCES * num_tables).reshape(SEQUENCES, -1, 1)
        for start, stop in _CHUNKS:
            spans = [
                Span(row[start:stop], start, blocks[i], i) for i, row in enumerate(self._tokens)
            ]
            step = trial_step(spans, self._expected.device)
            rows = torch.arange(len(step.positions), device=step.positions.device)
            step.logit_rows = rows.flip(0)
            expected = self._expected[:, start:stop].flatten(0, 1).flip(0)
            errors = (forward(step) - expected).std(-1) / expected.std(-1)
            # In 16 bits, a near-tie between a token's experts may fall either way.
            if not (errors.max() <= 1e-3 if self._is_exact else errors.median() <= 0.1):
                raise ValueError(f"its logits differ from transformers' own{self._caveat}")


def _next_logits(model: Any, token_ids: Tensor) -> Tensor:
    if model.config.is_encoder_decoder:
        source = torch.from_numpy(TRIAL_SOURCE.inputs).to(token_ids).repeat(len(token_ids), 1)
        return model(input_ids=source, decoder_input_ids=token_ids, use_cache=False).logits[:, -1]
    optional = {
        "attention_mask": torch.ones_like(token_ids),
        "position_ids": torch.arange(token_ids.shape[1]).to(token_ids).expand_as(token_ids),
    }
    taken = inspect.signature(model.forward).parameters
    arguments = {name: each for name, each in optional.items() if name in taken}
    inputs = model.prepare_inputs_for_generation(
        token_ids, use_cache=False, is_first_iteration=True, **arguments
    )
    return model(**inputs, return_dict=True).logits[:, -1]
