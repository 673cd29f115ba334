"""The bounds that a loaded model and its settings put on a request."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from beamwright import field_checks
from beamwright.errors import InvalidRequestError
from beamwright.field_checks import check_token_ids
from beamwright.logits_limit import check_logits_size
from beamwright.request import Request
from beamwright.sampling_config import SamplingConfig

_refusal = InvalidRequestError.for_field
_TOKEN_IDS = field_checks.array(np.int32, 1)


@dataclass(frozen=True, kw_only=True)
class EngineLimits:
    vocab_size: int
    max_seq_len: int
    max_beam_width: int
    max_batch_size: int
    max_num_tokens: int
    logits_processors: tuple[str, ...]

    def read_prompt(self, request: Request) -> np.ndarray:
        prompt, sampling = request.prompt_token_ids, request.sampling
        if (kept := sampling.truncate_prompt_tokens) == -1:
            # A limit as long as the context only says that the context is to end the output.
            kept = self.max_seq_len - (
                sampling.max_tokens if sampling.max_tokens < self.max_seq_len else 1
            )
        if kept:
            prompt = prompt[-kept:]
        if (length := len(prompt)) >= self.max_seq_len:
            raise InvalidRequestError(
                f"The prompt (input_ids) has {length} tokens, but max_seq_len is "
                f"{self.max_seq_len}, and that must leave room for a new token."
            )
        token_ids = _TOKEN_IDS("input_ids", prompt)
        if token_ids is None:
            raise InvalidRequestError("The prompt (input_ids) is empty, but needs a token.")
        return token_ids

    def check(self, sampling: SamplingConfig, prompt_length: int) -> None:
        if sampling.widest_beam > self.max_beam_width:
            name = "beam_width_array" if sampling.beam_width_array else "beam_width"
            allowed = f"at most the server's max_beam_width, {self.max_beam_width}"
            raise _refusal(name, sampling.widest_beam, allowed)
        if sampling.num_sequences > self.max_batch_size:
            allowed = f"at most the server's max_batch_size, {self.max_batch_size}"
            raise _refusal("num_return_sequences", sampling.num_sequences, allowed)
        if (num_drafts := len(sampling.draft_input_ids)) >= self.max_num_tokens:
            raise InvalidRequestError(
                f"draft_input_ids has {num_drafts} tokens, but with one more they must fit a "
                f"step of max_num_tokens, {self.max_num_tokens}."
            )
        for name in set(sampling.logits_processors).difference(self.logits_processors):
            known = ", ".join(self.logits_processors)
            allowed = f"one of {known}" if known else "unset, as the server has none"
            raise _refusal("A name in logits_processors", name, allowed)
        _check_against_vocabulary(sampling, self.vocab_size)
        check_logits_size([(prompt_length, sampling)], self.vocab_size, self.max_seq_len)


def _check_against_vocabulary(sampling: SamplingConfig, vocab_size: int) -> None:
    for name in ("end_id", "top_p_reset_ids", "guidance_start_token_id"):
        if getattr(sampling, name) not in (None, -1):
            check_token_ids(name, [getattr(sampling, name)], vocab_size)
    for name in ("stop_token_ids", "logit_bias_ids", "allowed_token_ids", "draft_input_ids"):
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
