"""Finding stop words in a text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable


class StopWords:
    """Immutable. The caller keeps the `open_suffix` of its text and puts it before each piece.

    An automaton would be slow to build in Python for the longest lists allowed. This needs only
    a sort, and then one comparison for each new character and word that ends with it.
    """

    def __init__(self, words: Iterable[str]) -> None:
        self._sorted = sorted(set(words))
        by_ending: dict[str, list[str]] = {}
        for word in sorted(self._sorted, key=len, reverse=True):
            by_ending.setdefault(word[-1], []).append(word)
        self._by_ending = {ending: tuple(group) for ending, group in by_ending.items()}

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def find(self, text: str, new_from: int) -> tuple[int, int] | None:
        """The span of the match that ends first in `text[new_from:]`; of several, the longest."""
        for end in range(new_from + 1, len(text) + 1):
            words = self._by_ending.get(text[end - 1])
            if words and text.endswith(words, 0, end):
                return end - next(len(word) for word in words if text.endswith(word, 0, end)), end
        return None

    def open_suffix(self, text: str) -> str:
        """The longest end of `text` that more text could turn into a stop word."""
        for start in range(len(text)):
            suffix = text[start:]
            after = bisect_right(self._sorted, suffix)
            if after < len(self._sorted) and self._sorted[after].startswith(suffix):
                return suffix
        return ""
