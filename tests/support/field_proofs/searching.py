"""Proofs of the fields of beams, guides and drafts."""

import json

import numpy as np
from numpy.testing import assert_allclose

from tests.support.field_proofs.common import (
    HOT,
    SCORED,
    first_choices_of,
    proves,
    proves_together,
    texts_of,
)

_DIGIT = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]"}


@proves("beam_width")
def _beam_width(probe):
    given, _ = probe.contrast(3, 1, max_tokens=1)
    assert given.ids == [[token] for token in first_choices_of(probe)[:3]]


@proves("beam_width_array")
def _beam_width_array(probe):
    given, _ = probe.contrast([1, 4], [], max_tokens=2)
    second = np.argsort(-probe.plain["generation_logits"][0, 1])[:4]
    assert given.ids == [[probe.plain.ids[0][0], token] for token in second]


@proves("length_penalty")
def _length_penalty(probe):
    ending_at_once = {"beam_width": 2, "end_id": first_choices_of(probe)[0], **SCORED}
    given, omitted = probe.contrast(5, 0, **ending_at_once)
    assert omitted.ids[0] == [] != given.ids[0]
    length = len(given.ids[0]) + (given.reasons[0] == "end_id")
    assert_allclose(given["beam_scores"][0], given["cum_log_probs"][0] / length**5, rtol=1e-4)


@proves("early_stopping")
def _early_stopping(probe):
    both_end = {"beam_width": 2, "stop_token_ids": first_choices_of(probe)[:2], "length_penalty": 5}
    never, omitted = probe.contrast(2, 1, **both_end)
    assert omitted.ids == [[], []]
    assert all(never.ids)


@proves("beam_search_diversity_rate")
def _beam_search_diversity_rate(probe):
    given, _ = probe.contrast(100, 0, beam_width=3, max_tokens=2, **SCORED)
    assert [ids[0] for ids in given.ids] == [first_choices_of(probe)[2]] * 3
    assert_allclose(given["beam_scores"], given["output_log_probs"].sum(axis=1), atol=1e-3)


@proves_together(**{name: lambda _, value=value: value for name, value in _DIGIT.items()})
def _guide(probe, contrast):
    assert texts_of(contrast(**probe.script("abc7defg"))) == ["7", "abc7defg"]


@proves("complete_guide")
def _complete_guide(probe):
    strings = {
        "guided_decoding_guide_type": "json_schema",
        "guided_decoding_guide": '{"type": "string"}',
    }
    given, omitted = probe.contrast(True, False, max_tokens=5, **strings, **probe.script('"abcd'))
    assert json.loads(given.texts[0]).startswith("abc")
    assert (omitted.texts, given.reasons) == (['"abcd'], ["length"])


@proves("exclude_choices")
def _exclude_choices(probe):
    guide = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": '["b", "c", "a"]'}
    answers = probe.contrast([2], [], **guide, **probe.script())
    assert texts_of(answers) == ["b", "a"]
    assert [answer["choice_index"].item() for answer in answers] == [0, 2]


@proves("guidance_start_token_id")
def _guidance_start_token_id(probe):
    given, _ = probe.contrast(probe.token("c"), None, **_DIGIT, **probe.script("abcd7"))
    assert (given.sequences[0].reasoning, given.texts) == ("ab", ["7"])


@proves("guidance_start_text")
def _guidance_start_text(probe):
    given, _ = probe.contrast("bc", "", **_DIGIT, **probe.script("abcd7"))
    assert (given.sequences[0].reasoning, given.texts) == ("a", ["7"])


@proves("max_reasoning_tokens")
def _max_reasoning_tokens(probe):
    others = {**_DIGIT, **probe.script("abcdefgh7"), "guidance_start_text": "z"}
    answers = probe.contrast(2, 6, **others)
    assert [answer.sequences[0].reasoning for answer in answers] == ["ab", "abcdef"]
    assert texts_of(answers) == ["7", "7"]


@proves("num_draft_tokens")
def _num_draft_tokens(probe):
    repeating = {**probe.script("a"), "presence_penalty": 0, "max_tokens": 16}
    given, omitted = probe.contrast(3, 0, **repeating, return_perf_metrics=True)
    assert given.ids == omitted.ids
    assert given["total_accepted_draft_tokens"] > 0 == omitted["total_draft_tokens"]


@proves("draft_input_ids")
def _draft_input_ids(probe):
    given, _ = probe.contrast([*map(probe.token, "abxy")], [], **probe.script())
    assert (given.texts, given.reasons) == (["abc"], ["length"])


def _draft(probe, logit):
    """A draft that is not what the model draws, with logits that give it this score."""
    tokens = [*map(probe.token, "xy")]
    return tokens, logit * np.eye(len(probe.embeddings()))[tokens]


@proves("draft_logits")
def _draft_logits(probe):
    tokens, logits = _draft(probe, -50)
    given, omitted = probe.contrast(logits, np.zeros((0, 0)), draft_input_ids=tokens, **HOT)
    assert (given.ids[0][:2], len(given.ids[0]), len(omitted.ids[0])) == (tokens, 3, 1)


@proves("draft_acceptance_threshold")
def _draft_acceptance_threshold(probe):
    tokens, logits = _draft(probe, 50)
    given, omitted = probe.contrast(1e-9, None, draft_input_ids=tokens, draft_logits=logits, **HOT)
    assert (given.ids[0][:2], len(given.ids[0]), len(omitted.ids[0])) == (tokens, 3, 1)


@proves("reasoning_start_text")
def _reasoning_start_text(probe):
    others = {**_DIGIT, **probe.script("abcd7"), "guidance_start_text": "d"}
    answers = [*probe.contrast("ab", "", **others), probe.ask("z", **others)]
    assert [answer.sequences[0].reasoning for answer in answers] == ["c", "abc", ""]
    assert texts_of(answers) == ["7"] * 3


@proves("keep_special_tokens")
def _keep_special_tokens(probe):
    name = "<|im_start|>"
    script = probe.script(["a", probe.token(name), *"bcdefg"])
    assert texts_of(probe.contrast([name], [""], **script)) == [f"a{name}bcdefg", "abcdefg"]
    guide = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": f'["a{name}"]'}
    assert probe.ask([name], **script, **guide).ids == [[*map(probe.token, ["a", name])]]
