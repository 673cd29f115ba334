import random

import pytest

from beamwright import SamplingConfig
from beamwright.text.tokenizer import Tokenizer
from beamwright.text.transcript import Transcript
from tests.support.guides import spelt_at_random

WORDS = [" one", ",", " two", " six", "é", "聪", "😊", " ", "\n", '","', "seven"]


def transcribe(tokenizer, tokens, prompt=(5,), may_stop_from=0, **fields):
    """The chunks, and how many tokens were read before a stop word."""
    transcript = Transcript(tokenizer, prompt, SamplingConfig(max_tokens=1, **fields))
    chunks = []
    for count, token in enumerate(tokens, 1):
        is_stopped = transcript.append(token, count > may_stop_from)
        chunks.append(transcript.take()[1])
        if is_stopped:
            return chunks, count
    transcript.close()
    return [*chunks, transcript.take()[1]], None


def test_split_characters_arrive_whole():
    gpt2 = Tokenizer.load("openai-community/gpt2")
    chunks, _ = transcribe(gpt2, [164, 223, 103, 47249, 232])
    assert chunks == ["", "", "聪", "", "😊", ""]
    assert transcribe(gpt2, [103, 13], prompt=[164, 223])[0] == ["聪", ".", ""]


def test_the_first_word_keeps_its_space_and_special_tokens_are_skipped(tokenizer):
    prompt, whole = tokenizer.encode("one,"), tokenizer.encode("one, two, three")
    chunks, _ = transcribe(tokenizer, [1, *whole[len(prompt) :], 2], prompt)
    assert "".join(chunks) == " two, three"


def test_any_tokens_give_what_the_tokenizer_decodes(byte_level):
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices(range(len(byte_level) + 5), k=8)
        assert "".join(transcribe(byte_level, tokens)[0]) == byte_level.decode(tokens)


@pytest.mark.parametrize("is_included", [True, False])
def test_stop_strings_cut_where_a_search_of_the_whole_text_would(tokenizer, is_included):
    rng, stopped = random.Random(1), 0
    for _ in range(150):
        text, other = ("".join(rng.choices(WORDS, k=8)) for _ in range(2))
        starts = rng.choices(range(len(other)), k=2)
        stops = [other[start : start + rng.randint(2, 6)] for start in starts]
        tokens = spelt_at_random(tokenizer, text, rng)
        chunks, count = transcribe(
            tokenizer, tokens, [], stop_words=stops, include_stop_words=is_included
        )
        spans = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        end, start = min(spans, default=(len(text), len(text)))
        assert "".join(chunks) == text[: end if is_included else start], (text, stops)
        assert (count is not None) == bool(spans)
        if spans:
            stopped += 1
            before, after = (len(tokenizer.spell(tokens[:n])) for n in (count - 1, count))
            assert before < len(text[:end].encode()) <= after
    assert stopped > 30


def test_only_what_could_still_become_a_stop_string_is_held_back(byte_level):
    tokens = [token for character in "a six, s" for token in byte_level.encode(character)]
    chunks, _ = transcribe(byte_level, tokens, stop_words=["six, z"], include_stop_words=False)
    assert chunks == ["a", " ", "", "", "", "", "", "six, ", "s"]


def test_stop_strings_wait_for_min_tokens(byte_level):
    tokens = byte_level.encode(",") * 5
    assert transcribe(byte_level, tokens, may_stop_from=3, stop_words=[","])[1] == 4


def test_a_stop_string_may_name_a_special_token(tokenizer):
    tokens = [*tokenizer.encode_word(" two"), tokenizer.special_tokens["<|im_end|>"], 50]
    chunks, count = transcribe(tokenizer, tokens, stop_words=["<|im_end|>"])
    assert ("".join(chunks), count) == (" two", len(tokens) - 1)


def test_forks_go_their_own_ways(byte_level):
    (a,), (b,), (c,) = map(byte_level.encode, "abc")
    sampling = SamplingConfig(max_tokens=1, stop_words=["ab"], include_stop_words=False)
    parent = Transcript(byte_level, [c], sampling)
    parent.append(a, True)
    child = parent.fork()
    assert (parent.append(b, True), child.append(c, True)) == (True, False)
    assert (parent.whole(), child.whole()) == (("", ""), ("", "ac"))
