"""From a `choice` or `catalog` guide to the items that a request may pick."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from beamwright.constraints.choices.catalogs import Catalogs
from beamwright.constraints.choices.items import ItemReader
from beamwright.constraints.choices.trie import ROOT, Choices, Trie
from beamwright.errors import InvalidRequestError
from beamwright.limits import MAX_CHOICE_BYTES
from beamwright.lru import LruCache
from beamwright.sampling_config import SamplingConfig
from beamwright.text.tokenizer import Tokenizer

T = TypeVar("T")

_QUICK_SIZE = 4096
"""Characters and excluded items that take the caller's own thread a few milliseconds."""
_MAX_CACHE_BYTES = 128 * 2**20
_BYTES_BESIDE_A_TRIE = 4096


class ChoiceCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, catalogs: Catalogs) -> None:
        self._tokenizer, self._vocab_size, self._catalogs = tokenizer, vocab_size, catalogs
        self._tries: LruCache[tuple[str, bool], Trie] = LruCache(_MAX_CACHE_BYTES)
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(2, "choices")

    def request(
        self, sampling: SamplingConfig, after_space: bool, finish: Callable[[Choices], T]
    ) -> Future[T]:
        text, excluded = sampling.guided_decoding_guide or "", sampling.exclude_choices
        key, choices = (text.removeprefix("\ufeff"), after_space), None
        if sampling.guided_decoding_guide_type == "catalog":
            choices = self._catalogs.find(text)
        elif (size := len(text.encode())) > MAX_CHOICE_BYTES:
            raise InvalidRequestError(
                f"guided_decoding_guide has {size} bytes, but the limit is {MAX_CHOICE_BYTES}. "
                "Load so many items as a catalogue."
            )
        elif (trie := self._cached(key)) is not None:
            choices = Choices(trie)

        def compile_guide() -> T:
            every = choices or Choices(self._cached(key) or self._build(key))
            return finish(every if excluded is None else _excluding(every, excluded))

        work = (0 if choices else len(text)) + (0 if excluded is None else len(excluded))
        if work > _QUICK_SIZE:
            return self._threads.submit(compile_guide)
        ready: Future[T] = Future()
        ready.set_result(compile_guide())
        return ready

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _cached(self, key: tuple[str, bool]) -> Trie | None:
        with self._lock:
            return self._tries.get(key)

    def _build(self, key: tuple[str, bool]) -> Trie:
        text, after_space = key
        try:
            items = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise _refusal(f"it is not JSON ({error})") from None
        if not (isinstance(items, list) and items):
            raise _refusal("it must be a JSON list of one or more strings, or lists of token ids")
        try:
            trie = Trie(ItemReader(self._tokenizer, self._vocab_size, after_space).read_list(items))
        except ValueError as error:
            raise _refusal(str(error)) from None
        with self._lock:
            self._tries.put(key, trie, len(text) + trie.nbytes + _BYTES_BESIDE_A_TRIE)
        return trie


def _refusal(cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"guided_decoding_guide is not a valid choice: {cause}.")


def _excluding(choices: Choices, indices: np.ndarray) -> Choices:
    count = len(choices.trie)
    if len(outside := indices[(indices < 0) | (indices >= count)]):
        allowed = f"from 0 to {count - 1}, the last item's index"
        raise InvalidRequestError.for_field("An entry of exclude_choices", int(outside[0]), allowed)
    if not (left := choices.without(indices)).flags_of(ROOT):
        raise InvalidRequestError("exclude_choices leaves no item to return.")
    return left
