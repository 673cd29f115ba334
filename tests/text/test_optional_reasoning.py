"""A reply that may or may not open its reasoning, under a guide and without one."""

import random

import pytest

from beamwright import SamplingConfig
from beamwright.text.transcript import Transcript
from tests.support.guides import END, compiled, legal_tokens, spelt_at_random

MARKERS = {"reasoning_start_text": "<think>", "guidance_start_text": "</think>"}
GUIDES = [(None, None), ("regex", r"\s?<?[a-z]*>?"), ("json_schema", {"minLength": 1})]


def transcribe(guide, tokenizer, tokens):
    transcript = Transcript(tokenizer, [1], SamplingConfig(max_tokens=99), guide.new_matcher())
    for token in tokens:
        assert token in legal_tokens(transcript.matcher)
        transcript.write(token, {END})
    transcript.close()
    return transcript.whole()


@pytest.mark.parametrize("source", GUIDES[:2], ids=str)
@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<think>A b.</think>yes", ("A b.", "yes")),
        ("\n<think>A</think><b>", ("A", "<b>")),
        ("<thing>", ("", "<thing>")),
        (" <th", ("", " <th")),
        ("yes", ("", "yes")),
    ],
)
def test_only_the_opener_starts_reasoning(compiler, byte_level, source, text, parts):
    guide, rng = compiled(compiler, *source, **MARKERS), random.Random(0)
    for _ in range(5):
        assert transcribe(guide, byte_level, spelt_at_random(byte_level, text, rng)) == parts


def test_a_guide_that_cannot_start_so_lets_only_the_whole_opener_through(compiler, byte_level):
    matcher = compiled(compiler, "regex", "yes", **MARKERS).new_matcher()
    first, *rest = byte_level.encode_word("<think>")
    matcher.accept(first)
    for token in rest:
        assert legal_tokens(matcher) == [token]
        matcher.accept(token)
    assert matcher.is_reasoning and rest


@pytest.mark.parametrize("source", GUIDES, ids=str)
def test_a_draft_leaves_no_trace(compiler, byte_level, source):
    guide = compiled(compiler, *source, **MARKERS)
    answer = '"a"' if source[0] == "json_schema" else "a"
    tokens = [
        t for part in ("<think>", "b", "</think>", answer) for t in byte_level.encode_word(part)
    ]
    plain, drafting = guide.new_matcher(), guide.new_matcher()
    for at, token in enumerate(tokens):
        assert drafting.legal_prefix(tokens[at:]) == len(tokens) - at
        assert legal_tokens(drafting) == legal_tokens(plain)
        assert drafting.accept(token) == plain.accept(token)
    assert drafting.ends(END)
