"""Proofs of the fields that pick each token and end a sequence."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import softmax

from tests.support.field_proofs.common import (
    HOT,
    LOGITS,
    proves,
    proves_together,
    ranks_of,
    steps_of,
    texts_of,
)
from tests.support.wire import TritonError

_DECAYING = {**HOT, "top_p": 1, "top_p_decay": 1e-3}
_NO_WORDS = [[0], [-1]]


def _masses_above(answer):
    return [softmax(row / 5)[row > row[token]].sum() for token, row in steps_of(answer)]


def _assert_best_after(penalize, answer, counted):
    for step, (token, row) in enumerate(steps_of(answer)):
        row = row.copy()
        for seen, count in Counter(counted + answer.ids[0][:step]).items():
            row[seen] = penalize(row[seen], count)
        assert token == row.argmax()


@proves("max_tokens")
def _max_tokens(probe):
    assert [probe.ask(count).ids[0] for count in (1, 5)] == [probe.plain.ids[0][:n] for n in (1, 5)]
    with pytest.raises(TritonError, match="max_tokens is required"):
        probe.ask(None)


@proves("min_tokens")
def _min_tokens(probe):
    answers = probe.contrast(4, 0, **probe.script(["a", probe.eos, *"bcdef"]))
    assert texts_of(answers) == ["abcd", "a"]


@proves("end_id")
def _end_id(probe):
    script = probe.script(["a", probe.eos, *"bcdefg"])
    assert texts_of(probe.contrast(probe.token("d"), probe.eos, **script)) == ["abc", "a"]
    assert probe.ask(-1, **script).reasons == ["length"]


@proves("stop_token_ids")
def _stop_token_ids(probe):
    assert texts_of(probe.contrast([probe.token("c")], [], **probe.script())) == ["ab", "abcdefgh"]


@proves("pad_id", "use_draft_logits")
def _has_no_effect(probe):
    assert probe.ask(1).ids == probe.ask(None).ids == probe.plain.ids


@proves("stop_words")
def _stop_words(probe):
    given, _ = probe.contrast(["zz", "bc"], [""], **probe.script())
    assert (given.texts, given.reasons) == (["abc"], ["stop_words"])


@proves("stop_words_list")
def _stop_words_list(probe):
    words = [[*map(probe.token, "acbc")], [2, 4, -1, -1]]
    given, _ = probe.contrast(words, _NO_WORDS, **probe.script())
    assert (given.texts, given.reasons) == (["abc"], ["stop_words"])


@proves("include_stop_words")
def _include_stop_words(probe):
    assert texts_of(probe.contrast(False, True, stop_words=["bc"], **probe.script())) == [
        "a",
        "abc",
    ]


@proves("temperature")
def _temperature(probe):
    hot, greedy = probe.contrast(5, 1, **HOT)
    assert sum(ranks_of(greedy)) == 0 < sum(ranks_of(probe.ask(1.5, **HOT))) < sum(ranks_of(hot))


@proves("top_k")
def _top_k(probe):
    given, omitted = probe.contrast(3, 0, **HOT)
    assert 0 < max(ranks_of(given)) < 3 < max(ranks_of(omitted))


@proves("top_p")
def _top_p(probe):
    given, omitted = probe.contrast(0.2, 0, **HOT)
    assert 0 < max(_masses_above(given)) < 0.2 < max(_masses_above(omitted))


@proves("min_p")
def _min_p(probe):
    given, omitted = (
        min(np.exp((row[token] - row.max()) / 5) for token, row in steps_of(answer))
        for answer in probe.contrast(0.6, 0, **HOT)
    )
    assert omitted < 0.6 <= given < 1


@proves("top_p_decay")
def _top_p_decay(probe):
    given, omitted = probe.contrast(1e-3, 1, **_DECAYING)
    assert ranks_of(given) == [ranks_of(omitted)[0], *[0] * 7]


@proves("top_p_min")
def _top_p_min(probe):
    given, _ = probe.contrast(0.2, 1e-6, **_DECAYING)
    assert 0 < max(_masses_above(given)[1:]) < 0.2


@proves("top_p_reset_ids")
def _top_p_reset_ids(probe):
    undecayed = probe.ask(None, **HOT)
    given, _ = probe.contrast(undecayed.ids[0][0], -1, **_DECAYING)
    assert ranks_of(given)[:3] == [*ranks_of(undecayed)[:2], 0]


@proves("seed")
def _seed(probe):
    first, *others = (probe.ask(seed, **HOT).ids[0] for seed in (7, 7, 2**64 - 1, None, None))
    assert first == others[0]
    assert len(set(map(tuple, others))) == 4


@proves("num_return_sequences")
def _num_return_sequences(probe):
    given, first = probe.contrast(2, 1, temperature=5, seed=1)
    assert given.ids == first.ids + probe.ask(None, temperature=5, seed=2).ids
    two, every = probe.contrast(2, 3, beam_width=3)
    assert two.ids == every.ids[:2]


@proves("repetition_penalty")
def _repetition_penalty(probe):
    given, _ = probe.contrast(0.1, 1, **LOGITS)
    _assert_best_after(lambda x, _: x / 0.1 if x > 0 else x * 0.1, given, probe.prompt_ids)


@proves("presence_penalty")
def _presence_penalty(probe):
    given, _ = probe.contrast(-20, 0, **LOGITS)
    _assert_best_after(lambda logit, _: logit + 20, given, probe.prompt_ids)


@proves("frequency_penalty")
def _frequency_penalty(probe):
    given, _ = probe.contrast(-20, 0, **LOGITS)
    _assert_best_after(lambda logit, count: logit + 20 * count, given, probe.prompt_ids)


@proves("prompt_ignore_length")
def _prompt_ignore_length(probe):
    ignored = len(probe.prompt_ids) - 1
    given, _ = probe.contrast(ignored, 0, frequency_penalty=-50, **LOGITS)
    _assert_best_after(lambda logit, count: logit + 50 * count, given, probe.prompt_ids[ignored:])


@proves("no_repeat_ngram_size")
def _no_repeat_ngram_size(probe):
    script = {**probe.script("ab"), "presence_penalty": 0, "max_tokens": 4}
    assert texts_of(probe.contrast(2, 0, **script)) == ["aaba", "aaaa"]


@proves("bad_words")
def _bad_words(probe):
    assert probe.contrast(["b", "d"], [""], **probe.script(), max_tokens=3)[0].texts == ["ace"]


@proves("bad_words_list")
def _bad_words_list(probe):
    words = [[*map(probe.token, "bce")], [2, 3, -1]]
    assert probe.contrast(words, _NO_WORDS, **probe.script(), max_tokens=5)[0].texts == ["abdcf"]


@proves("embedding_bias")
def _embedding_bias(probe):
    bias = 100 * np.eye(len(probe.embeddings()))[probe.token("x")]
    assert probe.contrast(bias, [])[0].texts == ["x" * 8]


@proves_together(
    embedding_bias_words=lambda _: ["x", "y"], embedding_bias_weights=lambda _: [100, 200]
)
@proves_together(
    logit_bias_ids=lambda probe: [*map(probe.token, "xy")], logit_bias_values=lambda _: [100, 200]
)
def _bias(probe, contrast):
    assert contrast()[0].texts == ["y" * 8]


@proves("ignore_eos")
def _ignore_eos(probe):
    script = probe.script(["a", probe.eos, *"bcdefg"]) | {"stop_token_ids": [probe.token("d")]}
    given, omitted = probe.contrast(True, False, **script)
    assert texts_of([given, omitted]) == ["abc", "a"]
    assert given.responses[-1]["stop_reason"].item() == str(probe.token("d")).encode()


@proves("allowed_token_ids")
def _allowed_token_ids(probe):
    allowed = [*map(probe.token, "xyz")]
    assert set(probe.contrast(allowed, [], **HOT)[0].ids[0]) <= set(allowed)
