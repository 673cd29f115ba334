"""xgrammar and the automaton give the same masks, and each takes over from the other."""

import random
import re
import threading
import time

import pytest

from beamwright.constraints.automata.automaton import Automaton
from beamwright.constraints.automata.expressions import TooComplexError
from beamwright.constraints.grammars import limits
from beamwright.constraints.grammars.grammar import XgrammarParser
from beamwright.constraints.matching.matcher import fill_masks
from beamwright.errors import GenerationError
from tests.support.guides import allows, compiled, legal_tokens
from tests.support.schemas import SCHEMAS

AMBIGUOUS = r"(\w+ ?){1,50}\."
CALL = {"type": "tag", "begin": "<é>", "content": {"type": "any_text"}, "end": "aab"}
GUIDES = [
    ("regex", AMBIGUOUS),
    ("regex", r"[\^a-c]{2}[^é聪]{0,3}(x|)*[\]\-]é\x01"),
    ("ebnf_grammar", 'root ::= e "."\ne ::= e "+" e | t\nt ::= e "!" | "(" e ")" | [a-c]+'),
    ("structural_tag", {"format": {"type": "triggered_tags", "triggers": ["<é"], "tags": [CALL]}}),
    ("json", None),
    *(("json_schema", SCHEMAS[name]) for name in ("range", "nested", "matrix", "Tree")),
]


@pytest.fixture
def fresh(compiler):
    """Compiles a guide. What a test teaches the cached grammar is forgotten afterwards."""
    grammars = []

    def guide_of(*guide):
        ready = compiled(compiler, *guide)
        grammars.append(ready.grammar)
        return ready

    yield guide_of
    for grammar in grammars:
        grammar.is_slow_in_xgrammar = False


@pytest.fixture
def stuck_xgrammar(monkeypatch):
    """Its masks use the processor until the test ends, and only then write."""
    is_over = threading.Event()

    def fill_mask(parser, mask):
        while not is_over.is_set():
            sum(range(20_000))
            time.sleep(0)
        mask[:] = 0

    yield lambda: monkeypatch.setattr(XgrammarParser, "fill_mask", fill_mask)
    is_over.set()


def give_up(*_):
    raise TooComplexError


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: str(guide)[:40])
def test_both_parsers_give_the_same_masks(fresh, byte_level, monkeypatch, guide):
    monkeypatch.setattr(limits, "HANDOVER_SECONDS", 100)
    ready, rng = fresh(*guide), random.Random(0)
    marks = {*byte_level.encode('<é>aab"]},')}
    for _ in range(3):
        ready.grammar.is_slow_in_xgrammar = False
        first, tokens, masks = ready.new_matcher(), [], []
        while len(tokens) < 12 and not (tokens and first.ends(tokens[-1])):
            if tokens:
                first.accept(tokens[-1])
            masks.append(legal_tokens(first))
            favoured = [token for token in masks[-1] if token in marks]
            tokens.append(rng.choice(favoured if favoured and rng.random() < 0.4 else masks[-1]))
        assert ready.uses_xgrammar
        ready.grammar.is_slow_in_xgrammar = True
        second = ready.new_matcher()
        for token, mask in zip(tokens, masks, strict=True):
            assert legal_tokens(second) == mask
            if not second.ends(token):
                second.accept(token)


def test_a_mask_that_hangs_is_left_behind_and_the_request_goes_on(
    fresh, byte_level, stuck_xgrammar
):
    guide, other = fresh("regex", "one, [a-z]+"), fresh("regex", "[0-9]")
    matchers = [other.new_matcher(), guide.new_matcher(), guide.new_matcher()]
    tokens = byte_level.encode("one, two")
    for token in tokens:
        matchers[1].accept(token)
    expected = fill_masks(matchers, [True] * 3)
    stuck_xgrammar()
    assert (fill_masks(matchers, [True] * 3) == expected).all()
    assert not fresh("regex", "one, [a-z]+").uses_xgrammar
    matchers[1].rollback(len(tokens))
    assert legal_tokens(matchers[1]) == legal_tokens(matchers[2])


def test_xgrammar_gets_another_try_when_the_automaton_is_slow_too(fresh, byte_level, monkeypatch):
    guide = fresh("regex", "one, [0-9]")
    guide.grammar.is_slow_in_xgrammar = True
    matcher = guide.new_matcher()
    for token in byte_level.encode("one,") + byte_level.encode(" "):
        matcher.accept(token)
    expected = legal_tokens(matcher)
    monkeypatch.setattr(Automaton, "mask", give_up)
    assert legal_tokens(matcher) == expected


def test_a_guide_whose_masks_are_slow_fails_alone(fresh, monkeypatch):
    slow, sound = fresh("regex", "a+").new_matcher(), fresh("regex", "b+").new_matcher()
    expected = legal_tokens(sound)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "HANDOVER_SECONDS", -1)
        patch.setattr(limits, "MAX_MASK_SECONDS", -1)
        token = legal_tokens(slow)[0]
    with pytest.raises(GenerationError, match="too complex"):
        slow.accept(token)
    assert legal_tokens(sound) == expected


@pytest.mark.parametrize(
    "guide",
    [
        ("regex", AMBIGUOUS),
        ("ebnf_grammar", 'root ::= (word " "?){1,50} "."\nword ::= [a-zA-Z0-9_]+'),
        ("structural_tag", {"format": {"type": "regex", "pattern": AMBIGUOUS}}),
        ("json_schema", {"type": "string", "pattern": f"^{AMBIGUOUS}$"}),
    ],
    ids=lambda guide: guide[0],
)
def test_ambiguity_does_not_multiply_the_automatons_states(fresh, byte_level, guide):
    ready = fresh(*guide)
    ready.grammar.is_slow_in_xgrammar = True
    quote = '"' * (guide[0] == "json_schema")
    for words in (50, 51):
        text = " ".join(["abcdefghij"] * words) + "."
        expected = words <= 50
        assert allows(ready, byte_level, quote + text + quote) == expected
    assert len(ready.grammar.automaton._nodes) < 250


@pytest.mark.parametrize("pattern", [r"[\^a]", r"[\^]", r"[\^-a]", r"[\^-]", r"[\x5e\^^b]"])
def test_a_class_that_starts_with_a_caret_is_not_negated(compiler, byte_level, pattern):
    legal = legal_tokens(compiled(compiler, "regex", pattern).new_matcher())
    expected = {chr(code) for code in range(128) if re.fullmatch(pattern, chr(code))}
    assert {byte_level.decode([token]) for token in legal} == expected
