import random
import re

import pytest

from beamwright import InvalidRequestError, SamplingConfig
from beamwright.text.transcript import Transcript
from tests.support.guides import END, compiled, legal_tokens, random_text, spelt_at_random

ANSWER = ("regex", "(true|false)")
CALL = {"begin": "<f>", "schema": {"type": "boolean"}, "end": "</f>"}
TAG = {"type": "tag", "begin": "<f>", "end": "</f>"}


def transcript_of(tokenizer, guide, tokens):
    transcript = Transcript(tokenizer, [5], SamplingConfig(max_tokens=1), guide.new_matcher())
    for token in tokens:
        assert token in legal_tokens(transcript.matcher)
        transcript.append(token, True)
    return transcript


@pytest.mark.parametrize(
    ("guide_type", "guide", "pattern"),
    [
        ("regex", r"\d{2}-(é|聪)+\.", r"\d{2}-(é|聪)+\."),
        ("regex", "^a.$|^b$", "a.|b"),
        ("choice", ["a|b", 'q"', "é", "", "yes", "yesterday"], r'a\|b|q"|é||yes|yesterday'),
        ("ebnf_grammar", 'root ::= "(" root ")" | "x"', r"\(*x\)*"),
        ("json", None, r"(?s)\[.*\]|\{.*\}"),
        (
            "structural_tag",
            {"format": TAG | {"content": {"type": "json_schema", "json_schema": {"const": 1}}}},
            "<f>1</f>",
        ),
    ],
)
def test_every_type_of_guide_allows_only_its_texts(compiler, guide_type, guide, pattern):
    ready, rng = compiled(compiler, guide_type, guide), random.Random(0)
    texts = {random_text(ready, rng) for _ in range(25)} - {None}
    assert texts
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


def test_the_older_form_of_structural_tag_guides_what_follows_its_trigger(compiler, byte_level):
    guide = compiled(compiler, "structural_tag", {"structures": [CALL], "triggers": ["<f"]})
    right, wrong = (byte_level.encode(f"one <f>{word}</f> two") for word in ("true", "yes"))
    assert guide.new_matcher().legal_prefix(right) == len(right)
    assert guide.new_matcher().legal_prefix(wrong) < len(wrong)


@pytest.mark.parametrize("trigger", ["</think>", "ee, f", "聪é", "aab"])
def test_the_trigger_is_found_however_it_is_spelt(compiler, byte_level, trigger):
    guide = compiled(compiler, *ANSWER, guidance_start_text=trigger, max_reasoning_tokens=99)
    rng = random.Random(0)
    for thought in ("", "one, two", f"x{trigger[:-1]} {trigger[0]}"):
        for _ in range(10):
            tokens = spelt_at_random(byte_level, f"{thought}{trigger}false", rng)
            transcript = transcript_of(byte_level, guide, tokens)
            assert transcript.whole() == (thought, "false")
            assert legal_tokens(transcript.matcher) == [END]


@pytest.mark.parametrize(("pattern", "answer"), [("ital[0-9]", "ital"), ("[0-9]", "")])
def test_the_rest_of_the_triggers_token_is_kept_if_it_fits(compiler, byte_level, pattern, answer):
    guide = compiled(compiler, "regex", pattern, guidance_start_text=" cap")
    (word,) = byte_level.encode(" capital")
    transcript = transcript_of(byte_level, guide, [word])
    assert transcript.whole() == ("", answer)
    assert all(byte_level.decode([token]).isdigit() for token in legal_tokens(transcript.matcher))


def test_a_trigger_may_hold_special_tokens(compiler, byte_level):
    header = "<|im_end|><|im_start|>final"
    guide = compiled(compiler, *ANSWER, guidance_start_text=header)
    tokens = byte_level.encode(f"one<|im_end|> two{header}true")
    assert transcript_of(byte_level, guide, tokens).whole() == ("one two", "true")


@pytest.mark.parametrize("how", ["budget", "end"])
def test_the_trigger_is_forced(compiler, byte_level, how):
    budget = 2 if how == "budget" else 50
    guide = compiled(compiler, *ANSWER, guidance_start_text="</x y>", max_reasoning_tokens=budget)
    tokens = byte_level.encode(" two,") + [END] * (how == "end")
    transcript = transcript_of(byte_level, guide, tokens)
    while transcript.matcher.is_reasoning:
        (forced,) = legal_tokens(transcript.matcher)
        transcript.append(forced, True)
    assert transcript.whole() == (" two,", "")
    assert legal_tokens(transcript.matcher) == legal_tokens(
        compiled(compiler, *ANSWER).new_matcher()
    )


@pytest.mark.parametrize(
    "trigger", [{"guidance_start_text": " cap"}, {"guidance_start_token_id": 2}]
)
def test_forks_and_rollbacks_cross_the_trigger(compiler, byte_level, trigger):
    guide = compiled(compiler, "regex", "(ital)?[a-c]{9}", max_reasoning_tokens=3, **trigger)
    rng, (word,) = random.Random(0), byte_level.encode(" capital")
    matcher, masks, crossings = guide.new_matcher(), [], 0
    for _ in range(400):
        legal = [token for token in legal_tokens(matcher) if not matcher.ends(token)]
        if legal and rng.random() < 0.8:
            masks.append(legal_tokens(matcher))
            parent, matcher = matcher, matcher.fork()
            matcher.accept(word if word in legal and rng.random() < 0.3 else rng.choice(legal))
            assert legal_tokens(parent) == masks[-1]
        elif masks:
            count, was_reasoning = rng.randint(1, len(masks)), matcher.is_reasoning
            matcher.rollback(count)
            assert legal_tokens(matcher) == masks[-count]
            del masks[-count:]
            crossings += matcher.is_reasoning != was_reasoning
    assert crossings > 5


def test_only_a_finished_grammar_overrides_min_tokens(compiler, byte_level):
    matcher, (a,) = compiled(compiler, "regex", "aa?").new_matcher(), byte_level.encode("a")
    assert legal_tokens(matcher) == [a]
    matcher.accept(a)
    assert (legal_tokens(matcher), legal_tokens(matcher, may_end=False)) == ([END, a], [a])
    matcher.accept(a)
    assert legal_tokens(matcher, may_end=False) == [END]


def test_a_trigger_outside_the_vocabulary_is_refused(compiler):
    with pytest.raises(InvalidRequestError, match="guidance_start_token_id is 9999"):
        compiled(compiler, *ANSWER, guidance_start_token_id=9999)
