"""A value for every field, for models that have so few tokens that each control bites."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from tests.support.guides import guide_fields
from tests.support.paged import random_table

_SPECIAL = ["<eos>", "<s>", "<pad>", "<think>", "</think>"]
_MERGES = [("a", "b"), ("c", "d")]
TOKENS = [*_SPECIAL, *"abcdef01234[],() ", *map("".join, _MERGES)]
PROMPT = "ab0c1dea[b2]f,cd3(ea4bc)d0fe1a,b[c2]da3ef"
"""It is past the models' windows and two blocks, and the output passes LongRoPE's switch."""
NUM_DRAFTS = 6


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(TOKENS)}, _MERGES))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    fast = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_SPECIAL[0], extra_special_tokens=_SPECIAL[1:]
    )
    fast.save_pretrained(folder)
    return fast


def ids(*tokens):
    return [TOKENS.index(token) for token in tokens]


def favour_the_next_id(input_ids, scores):
    return scores + 2 * torch.eye(len(TOKENS))[(input_ids[:, -1] + 1) % len(TOKENS)]


_rng = random.Random(0)
ITEMS = [list(item) for item in sorted({(*_rng.choices(ids(*"abe0"), k=5),) for _ in range(80)})]
_LETTERS = guide_fields("regex", "[a-f]{3}[a-f0-4]{2,5}")
_DIGITS = guide_fields(
    "json_schema", {"type": "array", "items": {"enum": list(range(5))}, "minItems": 4}
)
_CATALOG = guide_fields("catalog", "items")
LANGUAGES = {
    "regex": _LETTERS["guided_decoding_guide"],
    "json_schema": r"\[_[0-4](_,_[0-4]){3,}_\]".replace("_", " {0,2}"),
    "choice": ITEMS[::2],
    "catalog": ITEMS,
}
_BEAMS = {"beam_width": 3}
_LONG_BEAMS = {**_BEAMS, "length_penalty": 1.5}
_DECAY = {"top_p": 0.9, "top_p_decay": 0.6}
_STOPS = {"stop_words": ["bc", "d", "2,", "0e", "ea", "]"]}
_TRIGGER_ID = {"guidance_start_token_id": TOKENS.index("</think>")}
_TRIGGER_TEXT = {"guidance_start_text": "()"}
_DRAFTS = {"draft_input_ids": "the request's own tokens, but for the last"}
_JUDGED = {**_DRAFTS, "top_p": 0.9, "draft_logits": "of a drafter that is half sure"}

COMMON = {"max_tokens": 12, "seed": 1}
"""Every request has these, unless a control sets them."""
WITHOUT_EFFECT = [
    {"num_draft_tokens": 3},
    {"priority": -1, "cache_salt": "own", "pad_id": 2, "use_draft_logits": True}
    | {
        f"return_{each}": True for each in ("perf_metrics", "num_input_tokens", "num_output_tokens")
    },
    {"stream": True},
]
"""On what the engine's output adds up to."""
CONTROLS = [
    {"max_tokens": 15},
    {"min_tokens": 7},
    {"end_id": TOKENS.index("f")},
    {"end_id": -1},
    {"ignore_eos": True},
    {"stop_token_ids": ids("e", "3")},
    _STOPS,
    {**_STOPS, "include_stop_words": False},
    {"stop_words_list": [ids("4"), ids("a", "a"), ids("b", "0"), ids("ab")]},
    {"add_special_tokens": False},
    {"truncate_prompt_tokens": 17},
    {"skip_special_tokens": False},
    {"keep_special_tokens": ["<s>", "<pad>"]},
    {"temperature": 1.6},
    {"top_k": 3},
    {"top_p": 0.9},
    {"min_p": 0.2},
    _DECAY,
    {**_DECAY, "top_p_min": 0.5},
    {**_DECAY, "temperature": 1.6, "top_p_reset_ids": TOKENS.index("b")},
    {"top_p": 0.9, "seed": 2**64 - 1},
    {"num_return_sequences": 2},
    {"repetition_penalty": 1.6},
    {"presence_penalty": 0.9},
    {"frequency_penalty": 0.7},
    {"frequency_penalty": 0.7, "prompt_ignore_length": 30},
    {"no_repeat_ngram_size": 3},
    {"bad_words": ["c", "2", " ", "0a", "1,"]},
    {"bad_words_list": [ids("cd"), ids("b", "b"), ids(",", "0")]},
    {"allowed_token_ids": sorted(set(range(len(TOKENS))) - set(ids("<pad>", "d", "1")))},
    {"embedding_bias": [_rng.gauss(0, 1) for _ in TOKENS]},
    {"embedding_bias_words": ["ab2", "0"], "embedding_bias_weights": [1.5, -1]},
    {"logit_bias_ids": ids("<eos>", "a", "<think>"), "logit_bias_values": [1.5, 1, 2]},
    {"logits_processors": [favour_the_next_id]},
    _BEAMS,
    {"beam_width_array": [2, 3, 1, 3]},
    _LONG_BEAMS,
    {**_LONG_BEAMS, "early_stopping": 0},
    {**_LONG_BEAMS, "early_stopping": 2},
    {**_BEAMS, "beam_search_diversity_rate": 0.8},
    _LETTERS,
    _DIGITS,
    {**_DIGITS, "complete_guide": True},
    guide_fields("choice", LANGUAGES["choice"]),
    {**_CATALOG, "exclude_choices": list(range(0, len(ITEMS), 3))},
    _TRIGGER_ID,
    {**_TRIGGER_TEXT, "max_reasoning_tokens": 3},
    {**_TRIGGER_ID, "reasoning_start_text": "<think>"},
    _DRAFTS,
    _JUDGED,
    {**_JUDGED, "draft_acceptance_threshold": 0.1},
    {"lora_name": "own"},
    dict.fromkeys(("lora_task_id", "lora_weights", "lora_config"), "the model's adapter"),
    {"prompt_embedding_table": random_table(3).tolist(), "prompt_vocab_size": 2},
    {"decoder_text_input": "ab0,c"},
    {"exclude_input_in_output": False},
    {"return_log_probs": True},
    {"return_prompt_log_probs": True},
    {"num_top_log_probs": 2},
    {"return_context_logits": True},
    {"return_generation_logits": True},
    *WITHOUT_EFFECT,
]
"""Each is a field with the others that it needs in order to act."""
