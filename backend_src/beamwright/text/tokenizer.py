"""A model's tokenizer, with the exact bytes of every token."""

import os
import re
import sys
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import numpy as np

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError, InvalidRequestError
from beamwright.gguf_files import settings_of
from beamwright.limits import MAX_PROMPT_BYTES

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_ANCHORS = ("", "\n", "0")
"""Texts to put before a word, so that it is not tokenized as the start of a text."""


def keep_torch_out() -> None:
    """Call first in a process that only tokenizes: transformers imports torch wherever it can.

    From then on the process behaves as if torch were not installed. If it has already imported
    torch, nothing changes.
    """
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


class Tokenizer:
    """Safe to share between threads. `pretrained` is the transformers tokenizer behind it."""

    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained
        self.eos_token_id: int | None = pretrained.eos_token_id
        self.pad_token_id: int | None = pretrained.pad_token_id
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._size: int = max(self._backend.get_vocab().values()) + 1
        self._added = self._backend.get_added_tokens_decoder()
        self.special_tokens: dict[str, int] = {
            token.content: token_id for token_id, token in self._added.items() if token.special
        }
        self.special_ids = frozenset(self.special_tokens.values())
        sample = self._backend.encode("a")
        num_added = len(list(takewhile(lambda owner: owner is None, sample.sequence_ids)))
        self._opening: list[int] = sample.ids[:num_added]
        """What the tokenizer puts before a text: its BOS, or a few such tokens."""

    @classmethod
    def load(
        cls, model: str, trust_remote_code: bool = False, revision: str | None = None
    ) -> "Tokenizer":
        from transformers import AutoTokenizer

        # tiktoken would keep a copy of a local file by its path, and miss a new file there.
        os.environ.setdefault("TIKTOKEN_CACHE_DIR", "")
        source, revision = settings_of(model, revision)
        try:
            pretrained = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # tokenizers raises plain Exception for a damaged file.
            cause = " ".join(str(error).split())
            raise ConfigError(f"The tokenizer of {model} cannot be loaded: {cause}") from error
        if not hasattr(pretrained, "backend_tokenizer"):
            raise ConfigError(f"The tokenizer of {model} is not supported: it has no fast form.")
        tokenizer = cls(pretrained)
        # Given only a model's config, transformers builds a tokenizer with no vocabulary.
        if not tokenizer.decode(tokenizer.encode("a")):
            raise ConfigError(f"{model} has no tokenizer files.")
        return tokenizer

    def __len__(self) -> int:
        return self._size

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            size = len(text.encode())
        except UnicodeEncodeError:
            raise InvalidRequestError.for_field("The prompt", text, "valid Unicode") from None
        if size > MAX_PROMPT_BYTES:
            raise InvalidRequestError(
                f"The prompt has {size} bytes, but the limit is {MAX_PROMPT_BYTES}."
            )
        # Unlike `encode`, this releases the GIL, so a long prompt stalls no other thread.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        token_ids, count = encoding.ids, len(self._opening)
        if add_special_tokens and token_ids[count : 2 * count] == self._opening:
            del token_ids[:count]  # The text brought its own.
        return token_ids

    def encode_word(self, word: str) -> list[int]:
        return self.encode_words([word])[0]

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """The tokens of each in the middle of a text, where no space is put before it."""
        found: dict[str, list[int]] = {}
        encode = partial(self._backend.encode_batch_fast, add_special_tokens=False)
        # One that no anchor leaves intact is taken as it comes at the start of a text.
        for anchor, must_match in (*((each, True) for each in _ANCHORS), ("", False)):
            if missing := [word for word in words if word not in found]:
                start, *encodings = encode([anchor, *(anchor + word for word in missing)])
                for word, encoding in zip(missing, encodings, strict=True):
                    token_ids = encoding.ids[len(start) :]
                    if not must_match or self.spell(token_ids) == word.encode():
                        found[word] = token_ids
        return [found[word] for word in words]

    def word_spellings(self, words: Sequence[str]) -> list[tuple[int, ...]]:
        """The tokens of each word as written and with a leading space."""
        spellings = self.encode_words([text for word in words for text in (word, f" {word}")])
        return list(dict.fromkeys(map(tuple, filter(None, spellings))))

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        known = [token_id for token_id in token_ids if 0 <= token_id < self._size]
        return self._backend.decode(known, skip_special_tokens=skip_special_tokens)

    @cached_property
    def has_dummy_prefix(self) -> bool:
        """Whether the space in a text's first token is no part of it, as in SentencePiece."""
        return self.decode(self.encode_word(" a")) == "a"

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Special tokens are spelt out."""
        return self.vocabulary[token_id] if 0 <= token_id < self._size else b""

    def text_bytes(self, token_id: int) -> bytes:
        """Like `token_bytes`, but special tokens add nothing."""
        return b"" if token_id in self.special_ids else self.token_bytes(token_id)

    def text_of(self, token_ids: Sequence[int]) -> bytes:
        """`text_bytes` of each, joined, with no call for each token."""
        return b"".join(self._texts.take(token_ids, mode="clip").tolist())

    @cached_property
    def _texts(self) -> np.ndarray:
        """One more than there are tokens, which stands for every id past them."""
        return np.array(list(map(self.text_bytes, range(self._size + 1))), object)

    def spell(self, token_ids: Sequence[int]) -> bytes:
        return b"".join(map(self.token_bytes, token_ids))

    @cached_property
    def vocabulary(self) -> list[bytes]:
        """Every token's bytes. Each is decoded after another, as decoders trim a text's start."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        anchor = self.encode("a", False)
        start = len(self.decode(anchor))
        texts = self._backend.decode_batch(
            [[*anchor, token_id] for token_id in range(self._size)], skip_special_tokens=False
        )
        return [
            self._exact_bytes(token_id, text[start:], byte_of)
            for token_id, text in enumerate(texts)
        ]

    def _exact_bytes(self, token_id: int, text: str, byte_of: dict[str, int]) -> bytes:
        if token_id in self.special_ids:
            return self._added[token_id].content.encode()
        if "\ufffd" not in text:
            return text.encode()
        # The token holds part of a character, which only its name still shows.
        name = self._backend.id_to_token(token_id)
        if fallback := _BYTE_FALLBACK_TOKEN.fullmatch(name):
            return bytes.fromhex(fallback[1])
        if token_id in self._added:
            return name.encode()
        if set(name) <= byte_of.keys():
            return bytes(byte_of[character] for character in name)
        return text.encode()


def load_tokenizer_for(config: EngineConfig) -> Tokenizer:
    """A draft model's may differ from it in its few special tokens, but in little else."""
    served = Tokenizer.load(config.model, config.trust_remote_code, config.revision)
    if config.draft_model:
        draft = Tokenizer.load(config.draft_model, config.trust_remote_code)
        sample = range(0, min(len(draft), len(served)), 7)
        if sum(draft.token_bytes(t) != served.token_bytes(t) for t in sample) > len(sample) // 20:
            raise ConfigError(
                "draft_model has another tokenizer than the model, so it cannot draft."
            )
    return served
