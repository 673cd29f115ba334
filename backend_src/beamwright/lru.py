"""A cache with a budget of bytes. The engine must run with no more than torch and transformers."""

from collections import OrderedDict
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class LruCache(Generic[Key, Value]):
    """Drops what was used least recently first. Threads that share one need a lock."""

    def __init__(self, most_bytes: float, most_entries: float = float("inf")) -> None:
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._most_bytes, self._most_entries, self._bytes = most_bytes, most_entries, 0

    def get(self, key: Key) -> Value | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Key, value: Value, size: int) -> None:
        self.discard(key)
        self._entries[key], self._bytes = (value, size), self._bytes + size
        self.resize(self._most_bytes)

    def discard(self, key: Key) -> None:
        if key in self._entries:
            self._bytes -= self._entries.pop(key)[1]

    def resize(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        while self._entries and (
            self._bytes > most_bytes or len(self._entries) > self._most_entries
        ):
            self.discard(next(iter(self._entries)))
