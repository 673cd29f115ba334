"""The reasoning trigger: a token, or a text however it is tokenized."""

from dataclasses import dataclass
from itertools import accumulate, compress
from typing import NamedTuple

from beamwright.errors import InvalidRequestError
from beamwright.sampling_config import SamplingConfig
from beamwright.text.tokenizer import Tokenizer

_MOST_LEADING_SPACE = 4


class Spelling(NamedTuple):
    """Bytes with special tokens spelt out. `shown` is 0 for their bytes, which text leaves out."""

    data: bytes = b""
    shown: bytes = b""

    def text_before(self, end: int) -> bytes:
        return bytes(compress(self.data[:end], self.shown))


class Progress(NamedTuple):
    """What one token did. `held` may yet become the trigger; `rest` is None until it has."""

    reasoning: bytes
    held: Spelling = Spelling()
    rest: bytes | None = None


@dataclass(frozen=True)
class TokenTrigger:
    tokenizer: Tokenizer
    token_id: int

    def __len__(self) -> int:
        return 1

    def next_token(self, held: Spelling) -> int:
        return self.token_id

    def advance(self, held: Spelling, token: int) -> Progress:
        if token == self.token_id:
            return Progress(b"", rest=b"")
        return Progress(self.tokenizer.text_bytes(token))


class TextTrigger:
    def __init__(self, tokenizer: Tokenizer, text: str, token_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._text = text.encode()
        self._token_ids = token_ids
        lengths = [len(tokenizer.token_bytes(token)) for token in token_ids[:-1]]
        self._starts = list(accumulate(lengths, initial=0))

    def __len__(self) -> int:
        return len(self._token_ids)

    def next_token(self, held: Spelling) -> int:
        """The token to force. It goes on with a trigger that is already begun."""
        return next(
            token
            for start, token in zip(reversed(self._starts), reversed(self._token_ids), strict=True)
            if start <= len(held.data) and held.data.endswith(self._text[:start])
        )

    def advance(self, held: Spelling, token: int) -> Progress:
        piece = self._tokenizer.token_bytes(token)
        is_shown = token not in self._tokenizer.skipped_ids
        seen = Spelling(held.data + piece, held.shown + bytes([is_shown]) * len(piece))
        start = seen.data.find(self._text)
        if start >= 0:
            rest = seen.data[start + len(self._text) :] if is_shown else b""
            return Progress(seen.text_before(start), rest=rest)
        start = next(i for i in range(len(seen.data) + 1) if self._text.startswith(seen.data[i:]))
        return Progress(seen.text_before(start), Spelling(seen.data[start:], seen.shown[start:]))


Trigger = TokenTrigger | TextTrigger


class Opener:
    """The text with which a reply opens its reasoning, after a little white space at most."""

    def __init__(self, tokenizer: Tokenizer, text: str, token_ids: list[int]) -> None:
        self._text = text.encode()
        self._next = {tokenizer.spell(token_ids[:at]): token for at, token in enumerate(token_ids)}

    def __len__(self) -> int:
        return len(self._next)

    def next_token(self, seen: bytes) -> int | None:
        """The token that a guide must let through, so that the model can go on opening."""
        return self._next.get(seen.lstrip())

    def may_follow(self, seen: bytes) -> bool:
        start = seen.lstrip()
        return len(seen) - len(start) <= _MOST_LEADING_SPACE and self._text.startswith(start)

    def rest(self, seen: bytes) -> bytes | None:
        """What follows the opener, once it is whole."""
        start = seen.lstrip()
        return start[len(self._text) :] if start.startswith(self._text) else None


def opener_of(sampling: SamplingConfig, tokenizer: Tokenizer, vocab_size: int) -> Opener | None:
    if (given := sampling.reasoning_start_text) is None:
        return None
    text = given.lstrip()
    return Opener(tokenizer, text, _spelling("reasoning_start_text", text, tokenizer, vocab_size))


def trigger_of(sampling: SamplingConfig, tokenizer: Tokenizer, vocab_size: int) -> Trigger | None:
    token_id, text = sampling.guidance_start_token_id, sampling.guidance_start_text
    if token_id is not None:
        if token_id >= vocab_size:
            raise InvalidRequestError.for_field(
                "guidance_start_token_id", token_id, f"from 0 to {vocab_size - 1}"
            )
        return TokenTrigger(tokenizer, token_id)
    if text is None:
        return None
    token_ids = _spelling("guidance_start_text", text, tokenizer, vocab_size)
    return TextTrigger(tokenizer, text, token_ids)


def _spelling(name: str, text: str, tokenizer: Tokenizer, vocab_size: int) -> list[int]:
    token_ids = tokenizer.encode_word(text)
    if not text or tokenizer.spell(token_ids) != text.encode() or max(token_ids) >= vocab_size:
        raise InvalidRequestError.for_field(
            name, text, "a text that the model's tokens spell exactly"
        )
    return token_ids
