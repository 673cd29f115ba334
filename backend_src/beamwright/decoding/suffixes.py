"""Finds where a sequence's ending occurred before: to ban a repeat, or to guess at one."""

from array import array

import numpy as np


def longest_repeat(tokens: array, most: int) -> tuple[int, np.ndarray]:
    """The length, at most `most`, of the longest ending that also occurs earlier.

    With it come the positions that follow each of those occurrences, ascending.
    """
    known = np.array(tokens)
    followers = np.arange(len(known)) if most == 0 else np.flatnonzero(known[:-1] == known[-1]) + 1
    length = min(most, len(followers), 1)
    while 0 < length < most:
        longer = followers[followers > length]
        longer = longer[known[longer - length - 1] == known[-length - 1]]
        if not len(longer):
            break
        followers, length = longer, length + 1
    return length, followers
