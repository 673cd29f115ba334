"""The field table. Configs, tensor decoding, forwarding and docs/fields.md all come from it."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from beamwright import limits
from beamwright.errors import InvalidRequestError


@dataclass(frozen=True)
class Field:
    spellings: tuple[str, ...]
    """Its names on the wire and in `LLM.generate`. The first is `SamplingConfig`'s keyword."""
    wire_type: str
    """The `data_type` of a config.pbtxt, without the `TYPE_`."""
    dims: tuple[int, ...]
    """The tensor's shape, without the batch axis."""
    default: str
    description: str

    @property
    def keyword(self) -> str:
        return self.spellings[0]


SCALAR = (1,)
LIST = (-1,)
MATRIX = (-1, -1)
WORD_LIST = (2, -1)
"""Token sequences: all their tokens in one row, and the offset of each one's end in the other."""


def _row(spellings: str, wire_type: str, dims: tuple[int, ...], default: str, text: str) -> Field:
    return Field(tuple(spellings.split()), wire_type, dims, default, text)


# fmt: off
_LENGTH = (
    _row("max_tokens request_output_len", "INT32", SCALAR, "required",
         "Tokens to generate, at least 1. The context limit may end the sequence sooner."),
    _row("min_tokens min_length", "INT32", SCALAR, "0",
         "End tokens, stop tokens and stop strings wait until then. A finished grammar does not."),
    _row("end_id", "INT32", SCALAR, "the model's",
         "Replaces the model's end tokens. -1 never stops."),
    _row("ignore_eos", "BOOL", SCALAR, "false", "The model's end tokens do not stop it."),
    _row("stop_token_ids", "INT32", LIST, "none", "Further end tokens."),
    _row("pad_id", "INT32", SCALAR, "none", "Accepted and unused, as in TensorRT-LLM."),
    _row("stop_words", "STRING", LIST, "none",
         "Strings that end the sequence, wherever they fall in the generated text."),
    _row("stop_words_list", "INT32", WORD_LIST, "none", "Token sequences that end the sequence."),
    _row("include_stop_words include_stop_str_in_output", "BOOL", SCALAR, "true",
         "Keeps what stopped it in the text."),
)
_PROMPT_AND_TEXT = (
    _row("add_special_tokens", "BOOL", SCALAR, "true",
         "Lets the tokenizer add its start token to a text. Token ids are taken as they are."),
    _row("truncate_prompt_tokens", "INT32", SCALAR, "off",
         "Keeps only the prompt's last tokens: this many, or for -1, what `max_tokens` leaves."),
    _row("skip_special_tokens", "BOOL", SCALAR, "true", "Leaves special tokens out of the text."),
    _row("keep_special_tokens", "STRING", LIST, "none",
         "Special tokens that stay in the text all the same, and that a guide may write."),
)
_SAMPLING = (
    _row("temperature", "FP32", SCALAR, "unset",
         "Divides the logits. 0 is greedy; any value but 0 and 1 samples by itself."),
    _row("top_k runtime_top_k", "INT32", SCALAR, "unset",
         "Samples among the k likeliest tokens. 1 is greedy; 0 and -1 mean unset."),
    _row("top_p runtime_top_p", "FP32", SCALAR, "unset",
         "Samples among the likeliest tokens that hold this mass. 1 keeps all; 0 means unset."),
    _row("min_p", "FP32", SCALAR, "0",
         "Samples among tokens with at least this share of the best one's probability."),
    _row("top_p_decay runtime_top_p_decay", "FP32", SCALAR, "1",
         "Multiplies `top_p` after each token."),
    _row("top_p_min runtime_top_p_min", "FP32", SCALAR, "1e-6", "Where that decay stops."),
    _row("top_p_reset_ids runtime_top_p_reset_ids", "INT32", SCALAR, "none",
         "After this token, `top_p` is back at its first value."),
    _row("seed random_seed", "UINT64", SCALAR, "random",
         "The same seed gives the same draws in any batch. Sequence i uses seed + i."),
    _row("num_return_sequences", "INT32", SCALAR, "1, or all beams",
         "Sequences to draw from the one prompt, or how many of the best beams to return."),
)
_PENALTIES = (
    _row("repetition_penalty", "FP32", SCALAR, "1",
         "Above 0. Weakens every token that is in the prompt or the output."),
    _row("presence_penalty", "FP32", SCALAR, "0", "Taken from the logit of each token seen."),
    _row("frequency_penalty", "FP32", SCALAR, "0",
         "Taken from a token's logit once for each time it was seen."),
    _row("prompt_ignore_length", "INT32", SCALAR, "0",
         "Tokens at the prompt's start that presence and frequency do not count."),
    _row("no_repeat_ngram_size", "INT32", SCALAR, "0, off",
         "Bans a token that would repeat an n-gram of the prompt or the output."),
    _row("bad_words", "STRING", LIST, "none", "Banned as written and with a leading space."),
    _row("bad_words_list", "INT32", WORD_LIST, "none",
         "Token sequences. The last token of one is banned once the rest ends the sequence."),
    _row("allowed_token_ids", "INT32", LIST, "all", "Bans every other token, end tokens too."),
    _row("embedding_bias", "FP32", LIST, "none", "Added to the logits: one value for each token."),
    _row("embedding_bias_words", "STRING", LIST, "none",
         "Words whose every token gets the matching entry of `embedding_bias_weights`."),
    _row("embedding_bias_weights", "FP32", LIST, "none", "One bias for each of those words."),
    _row("logit_bias_ids", "INT32", LIST, "none",
         "Tokens that get the matching entry of `logit_bias_values`."),
    _row("logit_bias_values", "FP32", LIST, "none", "One bias for each of those tokens."),
    _row("logits_processors", "STRING", LIST, "none",
         "Names of the server's own processors, to run in this order. Turns speculation off."),
)
_BEAMS = (
    _row("beam_width", "INT32", SCALAR, "1", "Any width up to the server's `max_beam_width`."),
    _row("beam_width_array", "INT32", LIST, "none", "The width at each step. The last repeats."),
    _row("length_penalty len_penalty", "FP32", SCALAR, "0",
         "A beam's score is its summed log-probability over its length to this power."),
    _row("early_stopping", "INT32", SCALAR, "1",
         "0, 1 or 2, for transformers' `False`, `True` and `\"never\"`. Not a boolean."),
    _row("beam_search_diversity_rate", "FP32", SCALAR, "0",
         "Adds this times the parent beam's rank when candidates are ranked, never to a score."),
)
_GUIDES = (
    _row("guided_decoding_guide_type", "STRING", SCALAR, "none",
         "`json`, `json_schema`, `regex`, `ebnf_grammar`, `structural_tag`, `choice` or "
         "`catalog`."),
    _row("guided_decoding_guide", "STRING", SCALAR, "none",
         "The schema, pattern, grammar, tag, JSON list of choices, or catalogue's name."),
    _row("exclude_choices", "INT32", LIST, "none",
         "Indices of a choice's or a catalogue's items that may not be returned. -1 is padding."),
    _row("complete_guide", "BOOL", SCALAR, "false",
         "Steers a `json` or `json_schema` answer to a valid end within `max_tokens`."),
    _row("guidance_start_token_id", "INT32", SCALAR, "none",
         "The model reasons freely up to this token, and the guide starts after it."),
    _row("guidance_start_text", "STRING", SCALAR, "none",
         "The same for a text, however the model spells it in tokens."),
    _row("reasoning_start_text", "STRING", SCALAR, "none",
         "The model reasons only if it starts with this text. Otherwise all it writes is answer."),
    _row("max_reasoning_tokens", "INT32", SCALAR, "3/4 of `max_tokens`",
         "The trigger is forced after this many tokens."),
)
_SPECULATION = (
    _row("num_draft_tokens", "INT32", SCALAR, "server setting",
         f"Tokens to guess ahead each step, up to {limits.MAX_DRAFT_TOKENS}. 0 is off."),
    _row("use_draft_logits", "BOOL", SCALAR, "false",
         "Accepted for TensorRT-LLM's clients. Speculation gives the same tokens either way."),
    _row("draft_input_ids", "INT32", LIST, "none",
         "Your own draft. The answer is the part of it that is accepted, and one token more."),
    _row("draft_logits", "FP32", MATRIX, "none",
         "A row for each draft token, to accept it by probability rather than by equality."),
    _row("draft_acceptance_threshold", "FP32", SCALAR, "drawn uniformly",
         "With `draft_logits`, accepts while the model's probability is above this times yours."),
)
_VARIANTS = (
    _row("lora_name", "STRING", SCALAR, "none", "An adapter that the server was started with."),
    _row("lora_task_id", "UINT64", SCALAR, "none",
         "Names an adapter sent as tensors, with this request or an earlier one."),
    _row("lora_weights", "FP16", MATRIX, "none", "That adapter: a row for each layer's module."),
    _row("lora_config", "INT32", (-1, 3), "none", "Module id, layer and rank of each row."),
    _row("prompt_embedding_table", "FP16", MATRIX, "none",
         "Embeddings for the prompt's ids from the vocabulary's size up."),
    _row("prompt_vocab_size", "INT32", SCALAR, "the table's rows", "Rows of that table in use."),
)
_ENCODER_DECODERS = (
    _row("decoder_text_input", "STRING", SCALAR, "none",
         "The start of the output, such as a language's token. The start token goes before it."),
)
_QUEUEING = (
    _row("priority", "INT32", SCALAR, "0", "A lower one is admitted sooner and preempted later."),
    _row("cache_salt", "STRING", SCALAR, "none",
         "The prefix cache is shared only among requests with the same salt."),
)
_RESULTS = (
    _row("stream streaming", "BOOL", SCALAR, "false",
         "Sends tokens as they come. Needs a decoupled model."),
    _row("exclude_input_in_output", "BOOL", SCALAR, "server setting, false",
         "Leaves the prompt out of `output_ids` and `text_output`. A stream never holds it."),
    _row("return_log_probs", "BOOL", SCALAR, "false",
         "Adds `output_log_probs`, `cum_log_probs` and, with beams, `beam_scores`."),
    _row("return_prompt_log_probs", "BOOL", SCALAR, "false", "Adds `prompt_log_probs`."),
    _row("num_top_log_probs", "INT32", SCALAR, "0",
         f"Adds this many alternatives for each token, up to {limits.MAX_TOP_LOG_PROBS}."),
    _row("return_context_logits", "BOOL", SCALAR, "false", "Adds `context_logits`."),
    _row("return_generation_logits", "BOOL", SCALAR, "false", "Adds `generation_logits`."),
    _row("return_perf_metrics", "BOOL", SCALAR, "false",
         "Adds the request's times, KV cache blocks and draft counts."),
    _row("return_num_input_tokens", "BOOL", SCALAR, "false",
         "Adds `num_input_tokens` and `num_cached_tokens`."),
    _row("return_num_output_tokens", "BOOL", SCALAR, "false", "Adds `num_output_tokens`."),
)
# fmt: on

FIELDS_BY_TOPIC: Mapping[str, tuple[Field, ...]] = MappingProxyType(
    {
        "Length and stopping": _LENGTH,
        "Prompt and text": _PROMPT_AND_TEXT,
        "Sampling": _SAMPLING,
        "Penalties, bans and bias": _PENALTIES,
        "Beam search": _BEAMS,
        "Guided decoding": _GUIDES,
        "Speculative decoding": _SPECULATION,
        "Adapters and prompt tables": _VARIANTS,
        "Encoder-decoders": _ENCODER_DECODERS,
        "Under load": _QUEUEING,
        "What comes back": _RESULTS,
    }
)
FIELDS: tuple[Field, ...] = tuple(field for topic in FIELDS_BY_TOPIC.values() for field in topic)
FIELDS_BY_SPELLING: Mapping[str, Field] = MappingProxyType(
    {spelling: field for field in FIELDS for spelling in field.spellings}
)

_LONGEST_NAME_COMPARED = 64
_OTHER_SERVERS_NAMES = {
    "n": "num_return_sequences",
    "stop": "stop_words",
    "logprobs": "return_log_probs",
    "max_new_tokens": "max_tokens",
    "num_beams": "beam_width",
    "beam_size": "beam_width",
    "do_sample": "top_p, where 1 asks for plain sampling",
    **dict.fromkeys(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
        "guided_decoding_guide, with guided_decoding_guide_type",
    ),
}


def keywords_from(spelled: Mapping[str, Any]) -> dict[str, Any]:
    """Turns fields under any of their spellings into keywords for `SamplingConfig`."""
    keywords: dict[str, Any] = {}
    first_spellings: dict[str, str] = {}
    for spelling, value in spelled.items():
        if spelling not in FIELDS_BY_SPELLING:
            raise unknown_field(spelling)
        if value is None:
            continue
        keyword = FIELDS_BY_SPELLING[spelling].keyword
        if keyword not in keywords:
            keywords[keyword], first_spellings[keyword] = value, spelling
        elif not np.array_equal(keywords[keyword], value):
            raise InvalidRequestError(
                f"{first_spellings[keyword]} is {reprlib.repr(keywords[keyword])} and {spelling} "
                f"is {reprlib.repr(value)}, but they are one field and must agree."
            )
    return keywords


def unknown_field(name: str) -> InvalidRequestError:
    shown = name[:_LONGEST_NAME_COMPARED]
    nearest = nearest_field(shown, FIELDS_BY_SPELLING, least_likeness=0)
    return InvalidRequestError(f"There is no field {shown!r}. The nearest is {nearest}.")


def nearest_field(name: str, known: Iterable[str], least_likeness: float) -> str | None:
    """The field that a name was meant to be: by a table of other servers' names, or by spelling."""
    alike = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=least_likeness)
    return _OTHER_SERVERS_NAMES.get(name) or next(iter(alike), None)
