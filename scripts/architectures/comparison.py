"""One checkpoint through the engine, beside transformers' `generate`."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, GenerationConfig

from beamwright.errors import ConfigError
from beamwright.models.support import auto_class_for, one_line
from tests.support.ranks import sharded_llm
from tests.support.tokenizers import VOCAB_SIZE

PROMPT_LENGTHS, NEW_TOKENS, BEAMS = (53, 5, 20), 8, 3
_ENGINE = {"dtype": "float32", "device": "cpu", "kv_cache_tokens": 512, "max_seq_len": 96}
_STEP = {"max_num_tokens": 32, "max_batch_size": 8}
_TOLERANCE = 2e-3
"""Of a logit, in standard deviations of the logits. The context must move them ten times more."""


class Verdict(NamedTuple):
    path: str
    """fused, paged, fallback, refused, wrong, or unbuilt if transformers cannot run it."""
    reason: str = ""


class Expected(NamedTuple):
    prompts: list[list[int]]
    greedy: list[Any]
    beams: Any


@torch.inference_mode()
def run_transformers(folder: str) -> Expected:
    loader = auto_class_for(AutoConfig.from_pretrained(folder))
    model = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    start = model.generation_config.decoder_start_token_id
    model.generation_config = GenerationConfig(decoder_start_token_id=start)
    generator = np.random.default_rng(0)
    prompts = [generator.integers(3, VOCAB_SIZE - 8, length).tolist() for length in PROMPT_LENGTHS]

    def generate(prompt: list[int], **settings: Any) -> Any:
        token_ids = torch.tensor([prompt])
        return model.generate(
            input_ids=token_ids,
            attention_mask=torch.ones_like(token_ids),
            # Without its cache, FSMT's `generate` lets a token see later ones.
            use_cache=model.config.model_type == "fsmt",
            return_dict_in_generate=True,
            output_logits=True,
            output_scores=True,
            **{"max_new_tokens": NEW_TOKENS, **settings},
        )

    greedy = [generate(prompt) for prompt in prompts]
    other = generate(prompts[2][:4] + prompts[1][-1:], max_new_tokens=1)
    if not _distance(other.logits[0], greedy[1].logits[0]) > 10 * _TOLERANCE:
        raise ValueError("its output does not depend on the context")
    beams = generate(prompts[2], num_beams=BEAMS, num_return_sequences=BEAMS, length_penalty=0.0)
    return Expected(prompts, greedy, beams)


def compare(folder: str, expected: Expected, ranks: int = 1) -> Verdict:
    with ExitStack() as stack:
        try:
            llm = stack.enter_context(sharded_llm(folder, ranks, **_ENGINE, **_STEP))
        except ConfigError as error:
            return Verdict("refused", one_line(error).partition(": ")[2])
        model = llm.engine.control(lambda batch: batch.runner.model).result()
        fields = {"max_tokens": NEW_TOKENS, "end_id": -1, "exclude_input_in_output": True}
        outputs = llm.generate(
            expected.prompts, progress=False, return_generation_logits=True, **fields
        )
        searched = llm.generate(
            expected.prompts[2], beam_width=BEAMS, return_log_probs=True, **fields
        )
    for output, theirs in zip(outputs, expected.greedy, strict=True):
        ours = torch.from_numpy(np.stack(output.sequences[0].generation_logits))
        if not (distance := _distance(ours, torch.cat(theirs.logits))) < _TOLERANCE:
            return Verdict("wrong", f"{model.path}: logits are off by {distance:.2g}")
    tokens = expected.beams.sequences[:, -NEW_TOKENS:].tolist()
    scores = torch.tensor([beam.beam_score for beam in searched.sequences])
    if [beam.token_ids for beam in searched.sequences] != tokens or not torch.allclose(
        scores, expected.beams.sequences_scores, rtol=_TOLERANCE
    ):
        return Verdict("wrong", f"{model.path}: beams differ")
    return Verdict(model.path, model.obstacle or "")


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    expected = expected[:, : logits.shape[1]]
    return float((logits - expected).abs().max() / expected.std())
