"""Everything a request can ask of decoding, checked once. docs/fields.md describes each field."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from beamwright import field_checks as checks
from beamwright import limits
from beamwright.errors import InvalidRequestError

JSON_GUIDE_TYPES = ("json", "json_schema")
CHOICE_GUIDE_TYPES = ("choice", "catalog")
GUIDE_TYPES = (*JSON_GUIDE_TYPES, "regex", "ebnf_grammar", "structural_tag", *CHOICE_GUIDE_TYPES)

_refusal = InvalidRequestError.for_field
_COUNT = checks.integer(0)
_UINT64 = checks.integer(0, 2**64 - 1)
_FINITE = checks.number()
_FRACTION = checks.number("from 0 to 1", lambda value: 0 <= value <= 1)
_POSITIVE_FRACTION = checks.number("above 0 and at most 1", lambda value: 0 < value <= 1)
_NOT_NEGATIVE = checks.number("finite and at least 0", lambda value: 0 <= value < math.inf)
_POSITIVE = checks.number("finite and above 0", lambda value: 0 < value < math.inf)
_EXPONENT = checks.number(
    f"from {-limits.MAX_LENGTH_PENALTY:g} to {limits.MAX_LENGTH_PENALTY:g}",
    lambda value: abs(value) <= limits.MAX_LENGTH_PENALTY,
)
_BIASES = checks.array(np.float32, 1, may_ban=True)


def _checked(check: checks.Check, default: Any = None) -> Any:
    return field(default=default, metadata={"check": check})


class _KnowsWhatWasGiven:
    """A dataclass cannot tell a keyword that was left out from one set to its default."""

    given: frozenset[str]
    """The fields that the caller set. A checkpoint's defaults fill only the others."""

    def __new__(cls, **keywords: Any) -> Self:
        self = super().__new__(cls)
        given = frozenset(name for name, value in keywords.items() if value is not None)
        object.__setattr__(self, "given", given)
        return self


@dataclass(frozen=True, kw_only=True, eq=False)
class SamplingConfig(_KnowsWhatWasGiven):
    """`None` for any field but `max_tokens` means its default.

    What depends on the model, such as the range of token ids, is checked on admission.
    """

    max_tokens: int = _checked(checks.integer(1))
    stream: bool = _checked(checks.flag, False)
    priority: int = _checked(checks.integer(-(2**31)), 0)
    cache_salt: str | None = _checked(checks.optional_word)

    add_special_tokens: bool = _checked(checks.flag, True)
    truncate_prompt_tokens: int | None = _checked(checks.integer(-1))
    skip_special_tokens: bool = _checked(checks.flag, True)
    keep_special_tokens: Sequence[str] = _checked(checks.words, ())

    temperature: float | None = _checked(_NOT_NEGATIVE)
    top_k: int = _checked(checks.integer(-1), 0)
    top_p: float = _checked(_FRACTION, 0.0)
    min_p: float = _checked(_FRACTION, 0.0)
    top_p_decay: float = _checked(_POSITIVE_FRACTION, 1.0)
    top_p_min: float = _checked(_POSITIVE_FRACTION, 1e-6)
    top_p_reset_ids: int = _checked(checks.integer(-1), -1)
    seed: int | None = _checked(_UINT64)

    repetition_penalty: float = _checked(_POSITIVE, 1.0)
    presence_penalty: float = _checked(_FINITE, 0.0)
    frequency_penalty: float = _checked(_FINITE, 0.0)
    prompt_ignore_length: int = _checked(_COUNT, 0)
    no_repeat_ngram_size: int = _checked(_COUNT, 0)
    bad_words: Sequence[str] = _checked(checks.words, ())
    bad_words_list: Sequence[Sequence[int]] = _checked(checks.token_words, ())
    allowed_token_ids: np.ndarray | None = _checked(checks.array(np.int32, 1))
    embedding_bias: np.ndarray | None = _checked(_BIASES)
    embedding_bias_words: Sequence[str] = _checked(checks.tuple_of(checks.word), ())
    embedding_bias_weights: np.ndarray | None = _checked(_BIASES)
    logit_bias_ids: np.ndarray | None = _checked(checks.array(np.int32, 1))
    logit_bias_values: np.ndarray | None = _checked(_BIASES)
    logits_processors: Sequence[str] = _checked(checks.words, ())

    min_tokens: int = _checked(_COUNT, 0)
    end_id: int | None = _checked(checks.integer(-1))
    ignore_eos: bool = _checked(checks.flag, False)
    pad_id: int | None = _checked(checks.integer(-(2**31)))
    stop_token_ids: Sequence[int] = _checked(checks.tuple_of(_COUNT), ())
    stop_words: Sequence[str] = _checked(checks.words, ())
    stop_words_list: Sequence[Sequence[int]] = _checked(checks.token_words, ())
    include_stop_words: bool = _checked(checks.flag, True)

    beam_width: int = _checked(checks.integer(1), 1)
    beam_width_array: Sequence[int] = _checked(
        checks.tuple_of(checks.integer(1), limits.MAX_BEAM_WIDTH_STEPS), ()
    )
    length_penalty: float = _checked(_EXPONENT, 0.0)
    early_stopping: int = _checked(checks.integer(0, 2), 1)
    beam_search_diversity_rate: float = _checked(_FINITE, 0.0)
    num_return_sequences: int | None = _checked(checks.integer(1))

    guided_decoding_guide_type: str | None = _checked(checks.optional_text)
    guided_decoding_guide: str | None = _checked(checks.optional_text)
    exclude_choices: np.ndarray | None = _checked(checks.array(np.int32, 1))
    complete_guide: bool = _checked(checks.flag, False)
    guidance_start_token_id: int | None = _checked(_COUNT)
    guidance_start_text: str | None = _checked(checks.optional_word)
    reasoning_start_text: str | None = _checked(checks.optional_word)
    max_reasoning_tokens: int | None = _checked(_COUNT)

    num_draft_tokens: int | None = _checked(checks.integer(0, limits.MAX_DRAFT_TOKENS))
    use_draft_logits: bool = _checked(checks.flag, False)
    draft_input_ids: Sequence[int] = _checked(checks.tuple_of(_COUNT, limits.MAX_DRAFT_TOKENS), ())
    draft_logits: np.ndarray | None = _checked(checks.array(np.float32, 2, may_ban=True))
    draft_acceptance_threshold: float | None = _checked(_FRACTION)

    lora_name: str | None = _checked(checks.optional_word)
    lora_task_id: int | None = _checked(_UINT64)
    lora_weights: np.ndarray | None = _checked(checks.array(np.float32, 2))
    lora_config: np.ndarray | None = _checked(checks.array(np.int32, 2))
    prompt_embedding_table: np.ndarray | None = _checked(checks.array(np.float32, 2))
    prompt_vocab_size: int | None = _checked(_COUNT)

    decoder_text_input: str | None = _checked(checks.optional_text)

    exclude_input_in_output: bool | None = _checked(checks.flag)
    return_log_probs: bool = _checked(checks.flag, False)
    return_prompt_log_probs: bool = _checked(checks.flag, False)
    num_top_log_probs: int = _checked(checks.integer(0, limits.MAX_TOP_LOG_PROBS), 0)
    return_context_logits: bool = _checked(checks.flag, False)
    return_generation_logits: bool = _checked(checks.flag, False)
    return_perf_metrics: bool = _checked(checks.flag, False)
    return_num_input_tokens: bool = _checked(checks.flag, False)
    return_num_output_tokens: bool = _checked(checks.flag, False)

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if value is None:
                value = spec.default
            if value is not spec.default:
                value = spec.metadata["check"](spec.name, value)
            object.__setattr__(self, spec.name, value)
        if self.max_tokens is None:
            raise InvalidRequestError("max_tokens is required.")
        if self.truncate_prompt_tokens == 0:
            raise _refusal("truncate_prompt_tokens", 0, "at least 1, or -1")
        if self.ignore_eos and self.end_id not in (None, -1):
            raise _refusal("end_id", self.end_id, "unset with ignore_eos")
        if (excluded := self.exclude_choices) is not None:  # A batch's rows are padded with -1.
            excluded = excluded[excluded != -1]
            object.__setattr__(self, "exclude_choices", excluded if len(excluded) else None)
        self._check_pairs()
        self._check_external_drafts()
        self._check_guide()
        if self.complete_guide:
            self._check_complete_guide()
        if self.is_beam_search:
            self._check_beam_search()

    @property
    def widest_beam(self) -> int:
        return max(self.beam_width_array, default=self.beam_width)

    def beam_width_at(self, step: int) -> int:
        widths = self.beam_width_array or (self.beam_width,)
        return widths[min(step, len(widths) - 1)]

    @property
    def is_beam_search(self) -> bool:
        return self.widest_beam > 1

    @property
    def is_greedy(self) -> bool:
        """Upstream's clients send a temperature of 1 by default, and expect greedy decoding."""
        if self.temperature == 0 or self.top_k == 1:
            return True
        return self.top_k <= 0 and not (self.top_p or self.min_p) and self.temperature in (None, 1)

    @property
    def num_sequences(self) -> int:
        """How many sequences come back at most."""
        return self.num_return_sequences or self.widest_beam

    @property
    def num_rows(self) -> int:
        """How many sequences run at once at most."""
        return max(self.widest_beam, self.num_sequences)

    @property
    def risks_overflow(self) -> bool:
        """Whether its own numbers could take a logit past float32's range."""
        sizes = 1 / self.repetition_penalty, abs(self.presence_penalty), abs(self.frequency_penalty)
        biases = self.embedding_bias, self.embedding_bias_weights, self.logit_bias_values
        return bool(max(*sizes, *(each.max() for each in biases if each is not None)) > 1e9)

    @property
    def may_speculate(self) -> bool:
        return not (self.is_beam_search or self.draft_input_ids or self.logits_processors)

    @property
    def has_reasoning_trigger(self) -> bool:
        return self.guidance_start_token_id is not None or self.guidance_start_text is not None

    @property
    def is_guided(self) -> bool:
        return self.guided_decoding_guide_type is not None or self.has_reasoning_trigger

    @property
    def has_choices(self) -> bool:
        return self.guided_decoding_guide_type in CHOICE_GUIDE_TYPES

    @property
    def searches_trie(self) -> bool:
        """Whether the device can follow its beams through the trie, with no help from the host."""
        has_words = self.stop_words or self.stop_words_list or self.has_reasoning_trigger
        needs_host = has_words or self.min_tokens or self.logits_processors
        return self.has_choices and self.is_beam_search and not needs_host

    def with_bans(self, token_words: Sequence[tuple[int, ...]]) -> Self:
        """Adds to `bad_words_list` what is not the request's, and so not under its limits."""
        twin = copy.copy(self)
        words = tuple(dict.fromkeys((*self.bad_words_list, *token_words)))
        object.__setattr__(twin, "bad_words_list", words)
        return twin

    def _check_pairs(self) -> None:
        if self.embedding_bias_words == ("",) and self.embedding_bias_weights is None:
            object.__setattr__(self, "embedding_bias_words", ())
        for keys, values in (
            ("embedding_bias_words", "embedding_bias_weights"),
            ("logit_bias_ids", "logit_bias_values"),
        ):
            num_keys, num_values = self._length_of(keys), self._length_of(values)
            if num_keys != num_values:
                raise InvalidRequestError(
                    f"{keys} has {num_keys} entries and {values} has {num_values}, "
                    "but they must pair up."
                )

    def _check_external_drafts(self) -> None:
        num_drafts, num_rows = len(self.draft_input_ids), self._length_of("draft_logits")
        if num_rows and num_rows != num_drafts:
            raise InvalidRequestError(
                f"draft_logits has {num_rows} rows, but draft_input_ids has {num_drafts} tokens."
            )
        if not num_drafts:
            return
        if self.is_beam_search:
            raise _refusal("draft_input_ids", self.draft_input_ids, "empty with beam search")
        if self.num_sequences > 1:
            raise _refusal("num_return_sequences", self.num_sequences, "1 with draft_input_ids")
        if self.num_draft_tokens:
            raise _refusal("num_draft_tokens", self.num_draft_tokens, "0 with draft_input_ids")
        if self.logits_processors:
            raise _refusal("draft_input_ids", self.draft_input_ids, "empty with logits_processors")

    def _length_of(self, name: str) -> int:
        value = getattr(self, name)
        return 0 if value is None else len(value)

    def _check_guide(self) -> None:
        guide_type = self.guided_decoding_guide_type
        if (guide_type or self.guided_decoding_guide) and guide_type not in GUIDE_TYPES:
            raise _refusal(
                "guided_decoding_guide_type", guide_type, f"one of {', '.join(GUIDE_TYPES)}"
            )
        if guide_type not in (None, "json") and self.guided_decoding_guide is None:
            raise InvalidRequestError(f"Guide type {guide_type} needs a guided_decoding_guide.")
        if (count := self._length_of("exclude_choices")) and not self.has_choices:
            raise InvalidRequestError("exclude_choices needs a guide of type choice or catalog.")
        if count > limits.MAX_EXCLUDED_CHOICES:
            raise InvalidRequestError(
                f"exclude_choices has {count} entries, but the limit is "
                f"{limits.MAX_EXCLUDED_CHOICES}."
            )
        if self.guidance_start_token_id is not None and self.guidance_start_text is not None:
            raise InvalidRequestError(
                "Give guidance_start_token_id or guidance_start_text, not both."
            )
        for name in ("max_reasoning_tokens", "reasoning_start_text"):
            if getattr(self, name) is not None and not self.has_reasoning_trigger:
                raise InvalidRequestError(
                    f"{name} needs guidance_start_token_id or guidance_start_text."
                )

    def _check_complete_guide(self) -> None:
        if self.guided_decoding_guide_type not in JSON_GUIDE_TYPES:
            raise InvalidRequestError(
                "complete_guide needs a guided_decoding_guide_type of json or json_schema, such as "
                "response_format gives. It cannot close a tool call or another kind of guide."
            )
        # JSON cannot close without repeating its marks, and the others cut the answer short.
        for name in ("no_repeat_ngram_size", "stop_words", "stop_words_list", "draft_input_ids"):
            if value := getattr(self, name):
                raise _refusal(name, value, "unset with complete_guide")
        if self.keep_special_tokens:
            raise InvalidRequestError("keep_special_tokens must be unset with complete_guide.")

    def _check_beam_search(self) -> None:
        width = self.widest_beam
        if self.beam_width not in (1, width):
            raise _refusal(
                "beam_width", self.beam_width, f"unset or {width}, the widest of beam_width_array"
            )
        if self.num_sequences > width:
            raise _refusal(
                "num_return_sequences", self.num_sequences, f"at most the beam width, {width}"
            )
        for name, neutral in _NEUTRAL_WITH_BEAMS.items():
            if getattr(self, name) not in (None, *neutral):
                choices = " or ".join(map(str, neutral))
                raise _refusal(name, getattr(self, name), f"{choices} with beam search")


_NEUTRAL_WITH_BEAMS = {
    "temperature": (0, 1),
    "top_k": (-1, 0, 1),
    "top_p": (0, 1),
    "min_p": (0,),
    "top_p_decay": (1,),
    "num_draft_tokens": (0,),
}
