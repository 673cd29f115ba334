"""A request's sampling fields, resolved against one model and tokenizer."""

import secrets
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from beamwright.errors import BeamwrightError, GenerationError, InvalidRequestError
from beamwright.sampling_config import SamplingConfig
from beamwright.text.tokenizer import Tokenizer

_OVERFLOW_RISK = 1e9


class DecodingRules:
    """Built once a request, off the engine's thread, and shared by its sequences."""

    def __init__(
        self,
        sampling: SamplingConfig,
        tokenizer: Tokenizer,
        *,
        vocab_size: int,
        model_end_ids: Iterable[int],
        prompt_length: int,
        max_new_tokens: int,
    ) -> None:
        _check_against_vocabulary(sampling, vocab_size)
        self.sampling = sampling
        self.vocab_size = vocab_size
        self.prompt_length = prompt_length
        self.max_new_tokens = max_new_tokens
        self.seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        self.temperature = 0.0 if sampling.is_greedy else sampling.temperature or 1.0
        own_end_ids = model_end_ids if sampling.end_id is None else [sampling.end_id]
        self.end_ids = frozenset([*own_end_ids, *sampling.stop_token_ids]) - {-1}
        self.penalties = (
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        self.has_penalties = self.penalties != (1, 0, 0)
        self.wants_log_probs = sampling.return_log_probs or sampling.num_top_log_probs > 0
        self.keeps_records = self.wants_log_probs or sampling.return_generation_logits

        spellings = chain.from_iterable(map(tokenizer.word_spellings, sampling.bad_words))
        bad_words = {word for word in chain(spellings, sampling.bad_words_list) if word}
        bad_words = {word for word in bad_words if word[-1] < vocab_size}
        self.bias_tokens, self.bias_values = _merged_bias(
            sampling, tokenizer, vocab_size, [word[0] for word in bad_words if len(word) == 1]
        )
        self._bans_by_last_token: dict[int, list[tuple[array, int]]] = {}
        for *start, banned in bad_words:
            if start:
                self._bans_by_last_token.setdefault(start[-1], []).append(
                    (array("i", start), banned)
                )

    def bad_word_endings(self, tokens: array) -> list[int]:
        """The tokens that would complete a bad word of several tokens."""
        candidates = self._bans_by_last_token.get(tokens[-1], ())
        return [banned for start, banned in candidates if tokens[-len(start) :] == start]

    def broken_logits_error(self) -> BeamwrightError:
        repetition, presence, frequency = self.penalties
        largest_bias = self.bias_values.max(initial=0)
        if max(1 / repetition, abs(presence), abs(frequency), largest_bias) > _OVERFLOW_RISK:
            return InvalidRequestError("The bias and penalties take a logit past float32's range.")
        return GenerationError("The model gave NaN or infinite logits for this request.")

    @staticmethod
    def no_legal_token_error() -> BeamwrightError:
        return InvalidRequestError(
            "No legal token is left: the request's bans, min_tokens and grammar rule out every one."
        )


def check_token_ids(name: str, token_ids: Sequence[int] | np.ndarray, limit: int) -> None:
    ids = np.asarray(token_ids)
    outside = ids[(ids < 0) | (ids >= limit)]
    if len(outside):
        raise InvalidRequestError(
            f"{name} holds token id {outside[0]}, but the vocabulary has {limit} tokens, "
            f"so ids run from 0 to {limit - 1}."
        )


def _check_against_vocabulary(sampling: SamplingConfig, vocab_size: int) -> None:
    for name in ("end_id", "top_p_reset_ids", "guidance_start_token_id"):
        if getattr(sampling, name) not in (None, -1):
            check_token_ids(name, [getattr(sampling, name)], vocab_size)
    for name in ("stop_token_ids", "logit_bias_ids", "draft_input_ids"):
        if getattr(sampling, name) is not None:
            check_token_ids(name, getattr(sampling, name), vocab_size)
    for name in ("stop_words_list", "bad_words_list"):
        check_token_ids(name, list(chain.from_iterable(getattr(sampling, name))), vocab_size)
    for name in ("embedding_bias", "draft_logits"):
        values = getattr(sampling, name)
        if values is not None and values.shape[-1] != vocab_size:
            raise InvalidRequestError(
                f"{name} covers {values.shape[-1]} tokens, but the vocabulary has {vocab_size}."
            )
    if sampling.draft_logits is not None and np.isinf(sampling.draft_logits.max(axis=1)).any():
        raise InvalidRequestError("draft_logits has a row that is all minus infinity.")


def _merged_bias(
    sampling: SamplingConfig, tokenizer: Tokenizer, vocab_size: int, banned: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Every kind of bias, and the bans that always hold, as distinct tokens with their values."""
    parts: list[tuple[Sequence[int] | np.ndarray, np.ndarray | float]] = []
    if sampling.embedding_bias is not None:
        parts.append((np.arange(vocab_size), sampling.embedding_bias))
    if sampling.logit_bias_ids is not None and sampling.logit_bias_values is not None:
        parts.append((sampling.logit_bias_ids, sampling.logit_bias_values))
    if sampling.embedding_bias_weights is not None:
        for word, weight in zip(
            sampling.embedding_bias_words, sampling.embedding_bias_weights, strict=True
        ):
            word_tokens = sorted(set(tokenizer.encode_word(word)))
            check_token_ids("embedding_bias_words", word_tokens, vocab_size)
            parts.append((word_tokens, weight))
    if not parts and not banned:
        return np.empty(0, np.int32), np.empty(0, np.float32)

    total = np.zeros(vocab_size)
    for tokens, values in parts:
        np.add.at(total, np.asarray(tokens, np.int64), values)
    total[banned] = -np.inf
    biased = np.flatnonzero(total)
    with np.errstate(over="ignore"):
        return biased.astype(np.int32), total[biased].astype(np.float32)
