"""The text of one sequence, from its tokens: what may be shown, and when a stop word ends it."""

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from beamwright.outputs import FinishReason
from beamwright.sampling_config import SamplingConfig
from beamwright.text.detokenizer import decode_piece, decode_rest, unfinished_character
from beamwright.text.stop_words import SpeltText, StopWords
from beamwright.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from beamwright.constraints.matching.matcher import GuideMatcher

_Chain = tuple["_Chain", str, str] | None
"""(what came before, reasoning, text). Forks share their common past."""


class _Joined(NamedTuple):
    upto: _Chain = None
    reasoning: str = ""
    text: str = ""


class Transcript:
    """Every attribute but `matcher` is immutable, which makes a fork a shallow copy."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int] | np.ndarray,
        sampling: SamplingConfig,
        matcher: "GuideMatcher | None" = None,
        drops_first_space: bool = False,
    ) -> None:
        self.matcher = matcher
        self._drops_space = drops_first_space
        self.num_too_early = sampling.min_tokens
        """Tokens that it must still gain before it may end."""
        self._tokenizer = tokenizer.for_request(sampling)
        self._stop_token_ids = sampling.stop_token_ids
        self.stop_reason: str | None = None
        """The stop string that ended it, or the stop token's id."""
        self._include_stops = sampling.include_stop_words
        self._stop_strings = StopWords(sampling.stop_words)
        # Token sequences are matched as strings with one character for each token.
        self._stop_sequences = StopWords("".join(map(chr, ids)) for ids in sampling.stop_words_list)
        # A guide's text starts afresh.
        is_fresh = matcher or sampling.is_guided
        self._unfinished = b"" if is_fresh else unfinished_character(tokenizer, prompt_token_ids)
        self._open_text = ""
        self._open_spelling: SpeltText | None = None
        self._open_tokens = ""
        self._open_token_lengths: tuple[int, ...] = ()
        self._held = ""
        self._released: _Chain = None
        self._taken: _Chain = None
        self._joined = _Joined()

    def append(self, picked: int, may_stop: bool) -> bool:
        """Adds a token and advances the matcher. True when a stop word ends the sequence."""
        if self.matcher is None:
            return self._append_answer(picked, self._tokenizer.text_bytes(picked), may_stop)
        was_reasoning = self.matcher.is_reasoning
        reasoning, answer = self.matcher.accept(picked)
        if not (was_reasoning or self.matcher.is_reasoning):
            return self._append_answer(picked, answer, may_stop)
        thought, self._unfinished = decode_piece(self._unfinished, reasoning)
        if self.matcher.is_reasoning:
            self._release(thought, "")
            return False
        self._release(thought + self._flush(), "")
        return self._append_answer(None, answer, may_stop)

    def write(self, picked: int, end_ids: Container[int]) -> tuple[int, FinishReason | None]:
        """Returns the token that a pick adds, or -1, and the reason if it ends the text."""
        matcher = self.matcher
        if matcher.ends(picked) if matcher else picked in end_ids:
            if picked in self._stop_token_ids:
                self.stop_reason = str(picked)
            return -1, "length" if matcher and matcher.is_steered else "end_id"
        token = matcher.redirect(picked) if matcher else picked
        self.num_too_early -= 1
        if self.append(picked, self.num_too_early <= 0):
            return token, "stop_words"
        return token, "end_id" if matcher and matcher.is_exhausted else None

    def extend(self, tokens: Sequence[int]) -> None:
        """`append` for many tokens at once, where there is no stop word and no guide."""
        if tokens:
            self._append_answer(None, self._tokenizer.text_of(tokens), False)

    def close(self) -> None:
        """Releases what is held back, when the sequence ends otherwise than by a stop word."""
        if self.matcher and self.matcher.is_reasoning:
            self._unfinished += self.matcher.held_reasoning
            self._release(self._flush(), "")
        else:
            self._unfinished += self.matcher.held_answer if self.matcher else b""
            self._release("", self._held + self._flush())
            self._held = ""

    def fork(self) -> "Transcript":
        twin = object.__new__(Transcript)
        twin.__dict__ = self.__dict__.copy()
        if self.matcher:
            twin.matcher = self.matcher.fork()
        return twin

    def take(self) -> tuple[str, str]:
        """The reasoning and the text released since the last call."""
        taken, self._taken = self._taken, self._released
        return _join(self._released, after=taken)

    def whole(self) -> tuple[str, str]:
        """The reasoning and the text released so far."""
        upto, old_reasoning, old_text = self._joined
        reasoning, text = _join(self._released, after=upto)
        self._joined = _Joined(self._released, old_reasoning + reasoning, old_text + text)
        return self._joined.reasoning, self._joined.text

    def _append_answer(self, token: int | None, piece: bytes, may_stop: bool) -> bool:
        """`token` is None when the piece is only what follows the trigger within a token."""
        if self._drops_space and piece:
            piece, self._drops_space = piece.removeprefix(b" "), False
        new, self._unfinished = decode_piece(self._unfinished, piece)
        text, open_text = self._held + new, self._open_text
        string_span = self._match_strings(token, new, may_stop) if self._stop_strings else None
        sequence_span = None
        if self._stop_sequences and token is not None:
            sequence_span = self._match_sequences(token, len(new), may_stop)

        if span := string_span or sequence_span:
            seen = max(text, open_text + new, key=len)
            self.stop_reason = seen[len(seen) - span[0] : len(seen) - span[1]] or None
            self._release("", text[: len(text) - span[self._include_stops]])
            self._held, self._unfinished = "", b""
            return True
        cut = len(text)
        if not self._include_stops:
            spelt = self._open_spelling.num_shown if self._open_spelling else 0
            cut -= max(len(self._open_text), spelt, sum(self._open_token_lengths))
        self._release("", text[:cut])
        self._held = text[cut:]
        return False

    def _match_strings(self, token: int | None, new: str, may_stop: bool) -> tuple[int, int] | None:
        """A match's start and end, as distances from the end of the text."""
        spans = [self._match_spelling(token, new, may_stop)]
        text = self._open_text + new
        if may_stop and (span := self._stop_strings.find(text, len(self._open_text))):
            spans.append((len(text) - span[0], len(text) - span[1]))
        self._open_text = self._stop_strings.open_suffix(text)
        return max(filter(None, spans), key=lambda span: span[::-1], default=None)

    def _match_spelling(
        self, token: int | None, new: str, may_stop: bool
    ) -> tuple[int, int] | None:
        """Like `_match_strings`, for the stop strings that name a special token."""
        before = self._open_spelling
        if token is not None and not new and token in self._tokenizer.special_ids:
            before = before or SpeltText.shown(self._open_text)
            piece = SpeltText.special(self._tokenizer.token_bytes(token).decode())
        elif before:
            piece = SpeltText.shown(new)
        else:
            return None
        span, self._open_spelling = before.match(self._stop_strings, piece, may_stop)
        return span

    def _match_sequences(self, token: int, length: int, may_stop: bool) -> tuple[int, int] | None:
        """Like `_match_strings`, for a token that added `length` characters."""
        tokens = self._open_tokens + chr(token)
        lengths = (*self._open_token_lengths, length)
        if may_stop and (span := self._stop_sequences.find(tokens, len(self._open_tokens))):
            return sum(lengths[span[0] :]), 0
        self._open_tokens = self._stop_sequences.open_suffix(tokens)
        self._open_token_lengths = lengths[len(tokens) - len(self._open_tokens) :]
        return None

    def _flush(self) -> str:
        rest, self._unfinished = decode_rest(self._unfinished), b""
        return rest

    def _release(self, reasoning: str, text: str) -> None:
        if reasoning or text:
            self._released = (self._released, reasoning, text)


def _join(chain: _Chain, after: _Chain) -> tuple[str, str]:
    reasonings, texts = [], []
    while chain is not None and chain is not after:
        chain, reasoning, text = chain
        reasonings.append(reasoning)
        texts.append(text)
    return "".join(reversed(reasonings)), "".join(reversed(texts))
