from array import array
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beamwright.decoding.speculation.ngram import look_up_drafts
from beamwright.decoding.suffixes import longest_repeat
from beamwright.decoding.token_counts import TokenCounts

TOKENS = st.lists(st.integers(0, 3), min_size=1, max_size=30)
seeded = settings(derandomize=True, max_examples=200, deadline=None)


@seeded
@given(TOKENS, st.integers(1, 6))
def test_longest_repeat_equals_a_plain_search(tokens, most):
    found = 0, []
    for length in range(1, most + 1):
        ends = [
            at for at in range(length, len(tokens)) if tokens[at - length : at] == tokens[-length:]
        ]
        found = (length, ends) if ends else found
    length, followers = longest_repeat(array("i", tokens), most)
    assert (length, followers.tolist()) == found


@seeded
@given(TOKENS, TOKENS, st.integers(0, 40))
def test_counts_follow_the_sequence_and_forks_are_independent(prompt, output, ignored):
    original = TokenCounts(array("i", prompt), ignored, vocab_size=4)
    fork = original.fork()
    for token in output:
        fork.add(token)
    for counts, added in ((original, []), (fork, output)):
        counted = Counter(prompt[ignored:] + added)
        expected = {token: counted[token] for token in prompt + added}
        assert dict(zip(counts.tokens, counts.counts, strict=True)) == expected


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 1], []),
        ([1, 2, 3, 4, 1, 2], [3]),
        ([*range(20), *range(6)], [6, 7, 8, 9, 10]),
        ([1, 2] * 5, [1, 2, 1, 2, 1]),
    ],
)
def test_longer_repeats_earn_more_drafts(tokens, drafts):
    assert look_up_drafts(array("i", tokens), 5) == drafts
