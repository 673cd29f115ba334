"""Reads items from a list or a file. A fault is a `ValueError` that says where it is."""

import json
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from beamwright.constraints.choices.trie import Items
from beamwright.limits import MAX_CATALOG_TOKENS, MAX_ITEM_TOKENS
from beamwright.text.tokenizer import Tokenizer

_JSON_SUFFIXES = (".jsonl", ".ndjson")
_OTHER_SUFFIXES = (".json", ".csv", ".tsv")
"""Read as lines, their marks and headers would become items."""
_ITEMS_AT_ONCE = 4096
_IDS_AT_ONCE = 2**20
_MAX_ITEM_CHARACTERS = 64 * MAX_ITEM_TOKENS
"""Spares tokenizing a text that is sure to be too long."""

Numbered = tuple[int, Any]


class ItemReader:
    """With `after_space`, texts get the space with which an encoder-decoder starts its output."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, after_space: bool) -> None:
        self._tokenizer, self._vocab_size, self._after_space = tokenizer, vocab_size, after_space
        self._special_texts = tuple(tokenizer.special_tokens)

    def read_file(self, path: str | os.PathLike) -> Items:
        suffix = Path(path).suffix.lower()
        if suffix == ".npy":
            with open(path, "rb") as array:
                return _joined(self._rows(np.lib.format.read_array(array)))
        if suffix in _OTHER_SUFFIXES:
            raise ValueError(f"{suffix} is not read. Save an item a line, as .txt or .jsonl")
        # A byte that is not UTF-8 is kept, so that its line can be named.
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            texts = (line.removeprefix("\ufeff").rstrip() for line in file)
            lines = ((number, text) for number, text in enumerate(texts, 1) if text)
            entries = map(_parse_line if suffix in _JSON_SUFFIXES else _check_line, lines)
            return _joined(self._entries("line", entries))

    def read_list(self, items: Iterable[Any]) -> Items:
        if isinstance(items, Set | Mapping):
            raise ValueError(f"a {type(items).__name__} gives its items no index")
        if hasattr(items, "__array__") and (table := np.asarray(items)).dtype.kind not in "UO":
            return _joined(self._rows(table))
        return _joined(self._entries("item", enumerate(items)))

    def _entries(self, kind: str, entries: Iterator[Numbered]) -> Iterator[Items]:
        while chunk := list(islice(entries, _ITEMS_AT_ONCE)):
            for number, item in chunk:
                if fault := self._fault_of(item):
                    raise ValueError(f"{kind} {number} {fault}")
            texts = [self._as_written(item) for _, item in chunk if isinstance(item, str)]
            encoded = iter(self._tokenizer.encode_words(texts))
            ids = [next(encoded) if isinstance(item, str) else item for _, item in chunk]
            for (number, item), own in zip(chunk, ids, strict=True):
                if isinstance(item, str) and (fault := self._fault_in_spelling(item, own)):
                    raise ValueError(f"{kind} {number} {fault}")
            tokens = np.fromiter(chain.from_iterable(ids), np.int32)
            yield Items(tokens, np.fromiter(map(len, ids), np.int32))

    def _as_written(self, text: str) -> str:
        has_space = self._after_space and text and not text.startswith(self._special_texts)
        return f" {text}" if has_space else text

    def _fault_of(self, item: Any) -> str | None:
        if isinstance(item, str):
            if len(item) > _MAX_ITEM_CHARACTERS:
                return f"is longer than the limit of {MAX_ITEM_TOKENS} tokens"
            try:
                item.encode()
            except UnicodeEncodeError:
                return "is not UTF-8 text"
            return None
        ids = item.tolist() if isinstance(item, np.ndarray) else item
        if not (isinstance(ids, list | tuple) and ids and all(map(_is_integer, ids))):
            return f"is {reprlib.repr(item)}, but must be a string or a list of token ids"
        return self._fault_in_ids(ids)

    def _fault_in_ids(self, ids: Any) -> str | None:
        if len(ids) > MAX_ITEM_TOKENS:
            return f"is longer than the limit of {MAX_ITEM_TOKENS} tokens"
        if ids and (min(ids) < 0 or max(ids) >= self._vocab_size):
            outside = min(ids) if min(ids) < 0 else max(ids)
            return f"holds token id {outside}, but ids run from 0 to {self._vocab_size - 1}"
        return None

    def _fault_in_spelling(self, text: str, ids: list[int]) -> str | None:
        unknown = self._tokenizer.unknown_id
        if unknown in ids and self._tokenizer.token_bytes(unknown) not in text.encode():
            return f"is {reprlib.repr(text)}, which the model's tokens cannot spell"
        return self._fault_in_ids(ids)

    def _rows(self, table: np.ndarray) -> Iterator[Items]:
        if table.ndim != 2 or table.dtype.kind not in "iu":
            raise ValueError(
                f"it holds {table.dtype} in shape {list(table.shape)}, but must hold integers in "
                "two dimensions"
            )
        step = _IDS_AT_ONCE // (table.shape[1] + 1) + 1
        for first in range(0, len(table), step):
            rows = table[first : first + step]
            is_token = rows != -1
            lengths = is_token.sum(1, dtype=np.int32)
            is_misplaced = is_token != (np.arange(rows.shape[1]) < lengths[:, None])
            is_wrong = (is_misplaced | (rows < -1) | (rows >= self._vocab_size)).any(1)
            is_wrong |= (lengths == 0) | (lengths > MAX_ITEM_TOKENS)
            if is_wrong.any():
                row = is_wrong.argmax()
                fault = self._fault_in_ids(rows[row, is_token[row]].tolist())
                raise ValueError(f"row {first + row} {fault or 'has -1 where a token should be'}")
            yield Items(rows[is_token].astype(np.int32), lengths)


def _is_integer(value: Any) -> bool:
    return type(value) is int or isinstance(value, np.integer)


def _check_line(line: Numbered) -> Numbered:
    if "\0" in line[1]:
        raise ValueError(f"line {line[0]} is not UTF-8 text: it holds a zero byte")
    return line


def _parse_line(line: Numbered) -> Numbered:
    try:
        return line[0], json.loads(line[1])
    except (ValueError, RecursionError):
        raise ValueError(f"line {line[0]} is not JSON in UTF-8: {reprlib.repr(line[1])}") from None


def _joined(chunks: Iterable[Items]) -> Items:
    kept, size = [], 0
    for chunk in chunks:
        kept.append(chunk)
        if (size := size + len(chunk.tokens)) > MAX_CATALOG_TOKENS:
            raise ValueError(f"it has more than the limit of {MAX_CATALOG_TOKENS} tokens")
    if not kept:
        raise ValueError("it has no items")
    return Items(*map(np.concatenate, zip(*kept, strict=True)))
