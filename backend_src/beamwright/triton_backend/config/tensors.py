"""The tensors that the models declare."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from beamwright.fields import FIELDS, LIST, MATRIX, SCALAR, WORD_LIST, Field
from beamwright.media.transcription import EXACT_FEATURES


@dataclass(frozen=True)
class TensorSpec:
    name: str
    wire_type: str
    dims: tuple[int, ...]
    description: str = ""


_CUBE = (-1, -1, -1)


def inputs_for(fields: Iterable[Field]) -> tuple[TensorSpec, ...]:
    return tuple(
        TensorSpec(spelling, field.wire_type, field.dims)
        for field in fields
        for spelling in field.spellings
    )


FIELD_INPUTS = inputs_for(FIELDS)
STOP = TensorSpec("stop", "BOOL", SCALAR)
TEXT_INPUT = TensorSpec("text_input", "STRING", SCALAR)
TOKEN_INPUTS = (
    TensorSpec("input_ids", "INT32", LIST),
    TensorSpec("input_lengths", "INT32", SCALAR),
)
# TensorRT-LLM needs an id to keep prompt tables apart in its cache. Here their contents do that.
TEXT_PLACEHOLDERS = (TensorSpec("prompt_table_extra_id", "UINT64", SCALAR),)
CORE_PLACEHOLDERS = (
    *TEXT_PLACEHOLDERS,
    TensorSpec("prompt_table_extra_ids", "UINT64", LIST),
)
ENCODER_DECODER_INPUTS = (
    TensorSpec("decoder_input_ids", "INT32", LIST),
    TensorSpec("decoder_input_lengths", "INT32", SCALAR),
    TensorSpec("encoder_input_features", "FP16", MATRIX),
    TensorSpec(EXACT_FEATURES, "FP32", MATRIX),
    TensorSpec("encoder_output_lengths", "INT32", SCALAR),
)

FORWARDED_INPUTS = (*FIELD_INPUTS, STOP, *TEXT_PLACEHOLDERS)
"""What a text entry point hands to the core as it came."""
TEXT_INPUTS = (TEXT_INPUT, *FORWARDED_INPUTS)
PHASE_PARAMS = TensorSpec(
    "context_phase_params",
    "UINT8",
    LIST,
    "On the core, for a `context_only` request: see [pipelines.md](pipelines.md).",
)
RECEIVED_AT = TensorSpec("received_at_ns", "INT64", SCALAR)
"""When an ensemble's first step got the request. Triton gives each step the whole timeout."""
CORE_INPUTS = (
    *(*TOKEN_INPUTS, *FIELD_INPUTS, STOP, *CORE_PLACEHOLDERS),
    *(*ENCODER_DECODER_INPUTS, PHASE_PARAMS, RECEIVED_AT),
)

# fmt: off
TEXT_OUTPUTS = (
    TensorSpec("text_output", "STRING", LIST, "`[W]`."),
    TensorSpec("reasoning_output", "STRING", LIST, "`[W]`. The text before the reasoning trigger."),
    TensorSpec("finish_reason", "STRING", LIST,
               "`[W]`. `end_id`, `stop_words`, `length` or `cancelled`; empty until the end."),
    TensorSpec("stop_reason", "STRING", LIST,
               "`[W]`, once a stop string or a stop token ends one: that string, or that id."),
)
PERF_OUTPUTS = (
    TensorSpec("arrival_time_ns", "INT64", SCALAR, "When the engine got the request."),
    TensorSpec("first_scheduled_time_ns", "INT64", SCALAR, "When its first step began."),
    TensorSpec("first_token_time_ns", "INT64", SCALAR, "When its first token was picked."),
    TensorSpec("last_token_time_ns", "INT64", SCALAR, "When its latest token was picked."),
    TensorSpec("kv_cache_alloc_new_blocks", "INT32", SCALAR, "KV cache blocks it filled."),
    TensorSpec("kv_cache_reused_blocks", "INT32", SCALAR, "Blocks it found in the prefix cache."),
    TensorSpec("kv_cache_alloc_total_blocks", "INT32", SCALAR, "The sum of those two."),
    TensorSpec("total_draft_tokens", "INT32", SCALAR, "Draft tokens checked."),
    TensorSpec("total_accepted_draft_tokens", "INT32", SCALAR, "Draft tokens kept."),
    TensorSpec("acceptance_rate", "FP32", SCALAR, "Kept over checked."),
)
RESULT_OUTPUTS = (
    *TEXT_OUTPUTS,
    TensorSpec("output_ids", "INT32", MATRIX,
               "`[1, W, longest]`, padded with -1. Never holds the end token."),
    TensorSpec("sequence_length", "INT32", LIST, "`[1, W]`. The lengths of those rows."),
    TensorSpec("batch_index", "INT32", SCALAR, "The row of the request that this answers."),
    TensorSpec("sequence_index", "INT32", SCALAR, "Which of that row's sequences this is."),
    TensorSpec("choice_index", "INT32", LIST,
               "`[1, W]`, with a `choice` or a `catalog`. Each item's place, or -1 if cut short."),
    TensorSpec("catalog_version", "STRING", SCALAR, "A hash of the catalogue that was searched."),
    TensorSpec("settled_lengths", "INT32", (3,),
               "`[1, 3]`, in a beam stream before its end. The tokens, and the characters of "
               "reasoning and of text, that can no longer change."),
    TensorSpec("output_log_probs", "FP32", MATRIX,
               "`[1, W, generated]`, padded with 0. The model's own, before any control."),
    TensorSpec("cum_log_probs", "FP32", LIST,
               "`[1, W]`. For beams, the search's sum: with the end token, before length penalty."),
    TensorSpec("beam_scores", "FP32", LIST, "`[1, W]`. transformers' `sequences_scores`."),
    TensorSpec("top_log_prob_ids", "INT32", _CUBE,
               "`[1, W, tokens, n]`. The likeliest tokens at each of this response's tokens."),
    TensorSpec("top_log_probs", "FP32", _CUBE, "`[1, W, tokens, n]`. Their log-probabilities."),
    TensorSpec("generation_logits", "FP32", _CUBE, "`[1, W, tokens, vocabulary]`."),
    TensorSpec("context_logits", "FP32", MATRIX, "`[1, prompt, vocabulary]`."),
    TensorSpec("prompt_log_probs", "FP32", LIST, "`[1, prompt - 1]`, from the second token on."),
    TensorSpec("prompt_top_log_prob_ids", "INT32", MATRIX,
               "`[1, prompt - 1, n]`, when `num_top_log_probs` is set too."),
    TensorSpec("prompt_top_log_probs", "FP32", MATRIX, "`[1, prompt - 1, n]`, likewise."),
    TensorSpec("num_input_tokens", "INT32", SCALAR, "The prompt's length."),
    TensorSpec("num_cached_tokens", "INT32", SCALAR, "How much of it the prefix cache held."),
    TensorSpec("num_output_tokens", "INT32", SCALAR, "Generated tokens in this response."),
)
# fmt: on

# TensorRT-LLM's clients read outputs by position, so its outputs come first, and in its order.
_UPSTREAM_SCORES = (
    *("cum_log_probs", "output_log_probs", "context_logits", "generation_logits"),
    *("batch_index", "sequence_index"),
)
_UPSTREAM_COUNTS = (
    *("kv_cache_alloc_new_blocks", "kv_cache_reused_blocks", "kv_cache_alloc_total_blocks"),
    *("arrival_time_ns", "first_scheduled_time_ns", "first_token_time_ns", "last_token_time_ns"),
    *("acceptance_rate", "total_accepted_draft_tokens", "total_draft_tokens"),
    *("num_input_tokens", "num_output_tokens"),
)


def _starting_with(names: Sequence[str], specs: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
    by_name = {spec.name: spec for spec in specs}
    return (*(by_name.pop(name) for name in names), *by_name.values())


OUTPUTS = _starting_with(
    ("text_output", *_UPSTREAM_SCORES, *_UPSTREAM_COUNTS), (*RESULT_OUTPUTS, *PERF_OUTPUTS)
)
CORE_OUTPUTS = _starting_with(
    ("output_ids", "sequence_length", *_UPSTREAM_SCORES, PHASE_PARAMS.name, *_UPSTREAM_COUNTS),
    (*OUTPUTS, PHASE_PARAMS),
)
UNSPLIT_CORE_OUTPUTS = tuple(spec for spec in CORE_OUTPUTS if spec is not PHASE_PARAMS)
"""The outputs of a model that stands in the core's place, and hands over no KV cache."""

PREPROCESSING_INPUTS = (
    TensorSpec("QUERY", "STRING", SCALAR),
    TensorSpec("REQUEST_OUTPUT_LEN", "INT32", SCALAR),
    TensorSpec("BAD_WORDS_DICT", "STRING", LIST),
    TensorSpec("STOP_WORDS_DICT", "STRING", LIST),
    TensorSpec("EMBEDDING_BIAS_WORDS", "STRING", LIST),
    TensorSpec("EMBEDDING_BIAS_WEIGHTS", "FP32", LIST),
    TensorSpec("END_ID", "INT32", SCALAR),
    TensorSpec("PAD_ID", "INT32", SCALAR),
    TensorSpec("add_special_tokens", "BOOL", SCALAR),
    STOP,
)
PREPROCESSING_OUTPUTS = (
    TensorSpec("INPUT_ID", "INT32", LIST),
    TensorSpec("REQUEST_INPUT_LEN", "INT32", SCALAR),
    TensorSpec("DECODER_INPUT_ID", "INT32", LIST),
    TensorSpec("REQUEST_DECODER_INPUT_LEN", "INT32", SCALAR),
    TensorSpec("BAD_WORDS_IDS", "INT32", WORD_LIST),
    TensorSpec("STOP_WORDS_IDS", "INT32", WORD_LIST),
    TensorSpec("EMBEDDING_BIAS", "FP32", LIST),
    TensorSpec("REQUEST_OUTPUT_LEN", "INT32", LIST),
    TensorSpec("OUT_END_ID", "INT32", SCALAR),
    TensorSpec("OUT_PAD_ID", "INT32", SCALAR),
    RECEIVED_AT,
)
TOKENIZED_AS = (("INPUT_ID", "input_ids"), ("REQUEST_INPUT_LEN", "input_lengths"))
"""The outputs of preprocessing that a text entry point uses, and the core's names for them."""

POSTPROCESSING_INPUTS = (
    TensorSpec("TOKENS_BATCH", "INT32", MATRIX),
    TensorSpec("SEQUENCE_LENGTH", "INT32", LIST),
)
POSTPROCESSING_OUTPUTS = (TensorSpec("OUTPUT", "STRING", LIST),)
