"""A model's tokenizer, with the exact bytes of every token."""

import copy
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
from beamwright.sampling_config import SamplingConfig
from beamwright.text.sentencepiece_pairs import output_tokenizer

_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_TIMESTAMP_TOKEN = re.compile(r"<\|\d+\.\d\d\|>")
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
        self.unknown_id: int = -1 if pretrained.unk_token_id is None else pretrained.unk_token_id
        self._is_fast = hasattr(pretrained, "backend_tokenizer")
        backend = pretrained.backend_tokenizer if self._is_fast else output_tokenizer(pretrained)
        if backend is None:
            raise ValueError("it has no fast form.")
        self._backend: Any = backend
        # Whisper's timestamps are no text, although its tokenizer does not mark them so.
        added = backend.get_added_tokens_decoder().values()
        backend.add_special_tokens([t.content for t in added if _TIMESTAMP_TOKEN.match(t.content)])
        self._backend.no_truncation()
        self._backend.no_padding()
        self._size: int = max(self._backend.get_vocab().values()) + 1
        self._added = self._backend.get_added_tokens_decoder()
        self.special_tokens: dict[str, int] = {
            token.content: token_id for token_id, token in self._added.items() if token.special
        }
        self.special_ids = frozenset(self.special_tokens.values())
        self.skipped_ids = self.special_ids
        """The tokens that add no text."""
        self._opening = self._find_opening()
        """What the tokenizer puts before a text: its BOS, a few such tokens, or a language's."""
        marks = pretrained.special_tokens_map.values()
        named = self.special_tokens.items() if hasattr(pretrained, "src_lang") else ()
        self._languages = {name: token_id for name, token_id in named if name not in marks}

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
        try:
            tokenizer = cls(pretrained)
        except ValueError as error:
            raise ConfigError(f"The tokenizer of {model} is not supported: {error}") from None
        # Given only a model's config, transformers builds a tokenizer with no vocabulary.
        if not tokenizer.decode(tokenizer.encode_output("a")):
            raise ConfigError(f"{model} has no tokenizer files.")
        return tokenizer

    def __len__(self) -> int:
        return self._size

    def for_request(self, sampling: SamplingConfig) -> "Tokenizer":
        """This tokenizer, or a light copy that writes out the special tokens asked for."""
        kept = self.kept_ids(sampling)
        if sampling.skip_special_tokens and not kept:
            return self
        twin = copy.copy(self)
        twin.vocabulary, twin._texts = self.vocabulary, self._texts
        twin.skipped_ids = self.special_ids - kept if sampling.skip_special_tokens else frozenset()
        return twin

    def kept_ids(self, sampling: SamplingConfig) -> frozenset[int]:
        for name in sampling.keep_special_tokens:
            if name not in self.special_tokens:
                raise InvalidRequestError.for_field(
                    "A name in keep_special_tokens", name, "one of the model's special tokens"
                )
        return frozenset(self.special_tokens[name] for name in sampling.keep_special_tokens)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        _check_size("The prompt", text)
        word, _, rest = text.partition(" ")
        if add_special_tokens and word in self._languages:
            # It takes the place of the default language, at the start or, for mBART, at the end.
            token_ids, at = self._encode(rest, True), 0 if self._opening else -1
            if token_ids[at] in self._languages.values():
                token_ids[at] = self._languages[word]
                return token_ids
        token_ids, count = self._encode(text, add_special_tokens), len(self._opening)
        if add_special_tokens and token_ids[count : 2 * count] == self._opening:
            del token_ids[:count]  # The text brought its own.
        return token_ids

    def encode_output(self, text: str) -> list[int]:
        """The tokens with which an encoder-decoder would write this text."""
        _check_size("decoder_text_input", text)
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def with_opening(self, token_ids: list[int]) -> list[int]:
        """Adds the start token that `encode` would."""
        has_it = token_ids[: len(self._opening)] == self._opening
        return token_ids if has_it else self._opening + token_ids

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

    def shown_text(self, token_ids: Sequence[int]) -> str:
        return self.decode([each for each in token_ids if each not in self.skipped_ids], False)

    @cached_property
    def has_dummy_prefix(self) -> bool:
        """Whether the space in a text's first token is no part of it, as in SentencePiece."""
        return self.decode(self.encode_word(" a")) == "a"

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. Special tokens are spelt out."""
        return self.vocabulary[token_id] if 0 <= token_id < self._size else b""

    def text_bytes(self, token_id: int) -> bytes:
        """Like `token_bytes`, but skipped tokens add nothing."""
        return b"" if token_id in self.skipped_ids else self.token_bytes(token_id)

    def text_of(self, token_ids: Sequence[int]) -> bytes:
        """`text_bytes` of each, joined, with no call for each token."""
        if self.skipped_ids is not self.special_ids:
            return b"".join(map(self.text_bytes, token_ids))
        return b"".join(self._texts.take(token_ids, mode="clip").tolist())

    @cached_property
    def _texts(self) -> np.ndarray:
        """Each token's text. One more entry at the end stands for every id past the vocabulary."""
        return np.array(list(map(self.text_bytes, range(self._size + 1))), object)

    def spell(self, token_ids: Sequence[int]) -> bytes:
        return b"".join(map(self.token_bytes, token_ids))

    @cached_property
    def vocabulary(self) -> list[bytes]:
        """Every token's bytes. Each is decoded after another, as decoders trim a text's start."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        anchor = self.encode_output("a")
        start = len(self.decode(anchor))
        texts = self._backend.decode_batch(
            [[*anchor, token_id] for token_id in range(self._size)], skip_special_tokens=False
        )
        return [
            self._exact_bytes(token_id, text[start:], byte_of)
            for token_id, text in enumerate(texts)
        ]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        options = {"add_special_tokens": add_special_tokens}
        if not self._is_fast:
            return self.pretrained.encode(text, verbose=False, **options)
        # Unlike `encode`, this releases the GIL, so a long prompt stalls no other thread.
        return self._backend.encode_batch_fast([text], **options)[0].ids

    def _find_opening(self) -> list[int]:
        if not self._is_fast:
            return list(getattr(self.pretrained, "prefix_tokens", ()))
        sample = self._backend.encode("a")
        return sample.ids[: len(list(takewhile(lambda owner: owner is None, sample.sequence_ids)))]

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


def _check_size(name: str, text: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidRequestError.for_field(name, text, "valid Unicode") from None
    if size > MAX_PROMPT_BYTES:
        raise InvalidRequestError(f"{name} has {size} bytes, but the limit is {MAX_PROMPT_BYTES}.")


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
