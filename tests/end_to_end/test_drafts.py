"""Speculation inside the engine, and drafts from the caller, through the server."""

import pytest

from tests.support.wire import agreed

COPYING = "Copy: red green blue black white. Copy: red green blue black white. Copy: red"
COUNTING = "one, two, three, four,"
GUIDED = {
    "guided_decoding_guide_type": "regex",
    "guided_decoding_guide": "( [a-z]+){2}",
    "guidance_start_text": " blue",
}


@pytest.mark.parametrize(
    "fields",
    [
        {"stream": True, "stop_words": ["ite. Co"]},
        {"temperature": 0.5, "seed": 1, "presence_penalty": 0.2},
        GUIDED,
    ],
    ids=["streamed", "sampled", "guided"],
)
def test_speculation_changes_no_token(gpt2, fields):
    fields = {"max_tokens": 10, "return_perf_metrics": True, **fields}
    plain = gpt2.core.start(COPYING, **fields)
    answer = agreed([*gpt2.start(COPYING, num_draft_tokens=6, **fields), plain])
    accepted, drafted = answer["total_accepted_draft_tokens"], answer["total_draft_tokens"]
    assert 0 < accepted <= drafted
    assert answer["acceptance_rate"] == pytest.approx(accepted / drafted)


def test_beams_refuse_drafts_by_name(gpt2):
    gpt2.assert_refuses("num_draft_tokens", COPYING, max_tokens=2, beam_width=2, num_draft_tokens=2)
    gpt2.assert_refuses("draft_input_ids", COPYING, max_tokens=2, beam_width=2, draft_input_ids=[1])


@pytest.mark.parametrize(
    ("draft", "text"),
    [(" five, six", " five, six,"), (" five, ten,", " five, six"), (" ten, six", " five")],
)
def test_an_external_draft_gives_its_accepted_prefix_and_one_token(gpt2, draft, text):
    draft_ids = gpt2.core.tokenizer.encode(draft)
    answer = gpt2.ask(COUNTING, max_tokens=20, draft_input_ids=draft_ids, return_perf_metrics=True)
    assert answer.texts == [text]
    assert answer["total_accepted_draft_tokens"] == len(answer.ids[0]) - 1
