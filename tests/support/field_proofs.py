"""For each row of the field table, a proof that the field does what it says on any tiny model."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

from tests.support.wire import TritonError

PROMPT = "one one one one, two, three"
VIRTUAL_TOKENS = ("<v0>", "<v1>")
ADAPTER = "adapter"
_NOISE = np.random.default_rng(0).normal(size=(2, 128)).astype(np.float16)
LORA_MATRICES = {"A": _NOISE[0].reshape(2, 64), "B": _NOISE[1].reshape(64, 2)}
PROOFS = {}

_LOGITS = {"return_generation_logits": True}
_HOT = {"temperature": 5, "seed": 1, **_LOGITS}
_DECAYING = {**_HOT, "top_p": 1, "top_p_decay": 1e-3}
_DIGIT = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]"}
_SCORED = {"return_log_probs": True}
_NO_WORDS = [[0], [-1]]


def proves(*keywords):
    def register(proof):
        PROOFS.update(dict.fromkeys(keywords, proof))
        return proof

    return register


def proves_together(**values_of):
    """For fields that only come together. The proof gets a `contrast` that sends them all."""

    def register(proof):
        for keyword in values_of:

            def run(probe, keyword=keyword):
                partners = {name: value_of(probe) for name, value_of in values_of.items()}
                value = partners.pop(keyword)
                proof(probe, lambda **others: probe.contrast(value, None, partners, **others))

            PROOFS[keyword] = run
        return proof

    return register


def _steps(answer):
    return list(zip(answer.ids[0], answer["generation_logits"][0], strict=True))


def _ranks(answer):
    return [int((row > row[token]).sum()) for token, row in _steps(answer)]


def _masses_above(answer):
    return [softmax(row / 5)[row > row[token]].sum() for token, row in _steps(answer)]


def _first_choices(probe):
    return np.argsort(-probe.plain["generation_logits"][0, 0]).tolist()


def _assert_best_after(penalize, answer, counted):
    for step, (token, row) in enumerate(_steps(answer)):
        row = row.copy()
        for seen, count in Counter(counted + answer.ids[0][:step]).items():
            row[seen] = penalize(row[seen], count)
        assert token == row.argmax()


def _texts(answers):
    return [answer.texts[0] for answer in answers]


@proves("max_tokens")
def _max_tokens(probe):
    assert [probe.ask(count).ids[0] for count in (1, 5)] == [probe.plain.ids[0][:n] for n in (1, 5)]
    with pytest.raises(TritonError, match="max_tokens is required"):
        probe.ask(None)


@proves("min_tokens")
def _min_tokens(probe):
    answers = probe.contrast(4, 0, **probe.script(["a", probe.eos, *"bcdef"]))
    assert _texts(answers) == ["abcd", "a"]


@proves("end_id")
def _end_id(probe):
    script = probe.script(["a", probe.eos, *"bcdefg"])
    assert _texts(probe.contrast(probe.token("d"), probe.eos, **script)) == ["abc", "a"]
    assert probe.ask(-1, **script).reasons == ["length"]


@proves("stop_token_ids")
def _stop_token_ids(probe):
    assert _texts(probe.contrast([probe.token("c")], [], **probe.script())) == ["ab", "abcdefgh"]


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
    assert _texts(probe.contrast(False, True, stop_words=["bc"], **probe.script())) == ["a", "abc"]


@proves("temperature")
def _temperature(probe):
    hot, greedy = probe.contrast(5, 1, **_HOT)
    assert sum(_ranks(greedy)) == 0 < sum(_ranks(probe.ask(1.5, **_HOT))) < sum(_ranks(hot))


@proves("top_k")
def _top_k(probe):
    given, omitted = probe.contrast(3, 0, **_HOT)
    assert 0 < max(_ranks(given)) < 3 < max(_ranks(omitted))


@proves("top_p")
def _top_p(probe):
    given, omitted = probe.contrast(0.2, 0, **_HOT)
    assert 0 < max(_masses_above(given)) < 0.2 < max(_masses_above(omitted))


@proves("min_p")
def _min_p(probe):
    given, omitted = (
        min(np.exp((row[token] - row.max()) / 5) for token, row in _steps(answer))
        for answer in probe.contrast(0.6, 0, **_HOT)
    )
    assert omitted < 0.6 <= given < 1


@proves("top_p_decay")
def _top_p_decay(probe):
    given, omitted = probe.contrast(1e-3, 1, **_DECAYING)
    assert _ranks(given) == [_ranks(omitted)[0], *[0] * 7]


@proves("top_p_min")
def _top_p_min(probe):
    given, _ = probe.contrast(0.2, 1e-6, **_DECAYING)
    assert 0 < max(_masses_above(given)[1:]) < 0.2


@proves("top_p_reset_ids")
def _top_p_reset_ids(probe):
    undecayed = probe.ask(None, **_HOT)
    given, _ = probe.contrast(undecayed.ids[0][0], -1, **_DECAYING)
    assert _ranks(given)[:3] == [*_ranks(undecayed)[:2], 0]


@proves("seed")
def _seed(probe):
    first, *others = (probe.ask(seed, **_HOT).ids[0] for seed in (7, 7, 2**64 - 1, None, None))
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
    given, _ = probe.contrast(0.1, 1, **_LOGITS)
    _assert_best_after(lambda x, _: x / 0.1 if x > 0 else x * 0.1, given, probe.prompt_ids)


@proves("presence_penalty")
def _presence_penalty(probe):
    given, _ = probe.contrast(-20, 0, **_LOGITS)
    _assert_best_after(lambda logit, _: logit + 20, given, probe.prompt_ids)


@proves("frequency_penalty")
def _frequency_penalty(probe):
    given, _ = probe.contrast(-20, 0, **_LOGITS)
    _assert_best_after(lambda logit, count: logit + 20 * count, given, probe.prompt_ids)


@proves("prompt_ignore_length")
def _prompt_ignore_length(probe):
    ignored = len(probe.prompt_ids) - 1
    given, _ = probe.contrast(ignored, 0, frequency_penalty=-50, **_LOGITS)
    _assert_best_after(lambda logit, count: logit + 50 * count, given, probe.prompt_ids[ignored:])


@proves("no_repeat_ngram_size")
def _no_repeat_ngram_size(probe):
    script = {**probe.script("ab"), "presence_penalty": 0, "max_tokens": 4}
    assert _texts(probe.contrast(2, 0, **script)) == ["aaba", "aaaa"]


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


@proves("beam_width")
def _beam_width(probe):
    given, _ = probe.contrast(3, 1, max_tokens=1)
    assert given.ids == [[token] for token in _first_choices(probe)[:3]]


@proves("beam_width_array")
def _beam_width_array(probe):
    given, _ = probe.contrast([1, 4], [], max_tokens=2)
    second = np.argsort(-probe.plain["generation_logits"][0, 1])[:4]
    assert given.ids == [[probe.plain.ids[0][0], token] for token in second]


@proves("length_penalty")
def _length_penalty(probe):
    ending_at_once = {"beam_width": 2, "end_id": _first_choices(probe)[0], **_SCORED}
    given, omitted = probe.contrast(5, 0, **ending_at_once)
    assert omitted.ids[0] == [] != given.ids[0]
    length = len(given.ids[0]) + (given.reasons[0] == "end_id")
    assert_allclose(given["beam_scores"][0], given["cum_log_probs"][0] / length**5, rtol=1e-4)


@proves("early_stopping")
def _early_stopping(probe):
    both_end = {"beam_width": 2, "stop_token_ids": _first_choices(probe)[:2], "length_penalty": 5}
    never, omitted = probe.contrast(2, 1, **both_end)
    assert omitted.ids == [[], []]
    assert all(never.ids)


@proves("beam_search_diversity_rate")
def _beam_search_diversity_rate(probe):
    given, _ = probe.contrast(100, 0, beam_width=3, max_tokens=2, **_SCORED)
    assert [ids[0] for ids in given.ids] == [_first_choices(probe)[2]] * 3
    assert_allclose(given["beam_scores"], given["output_log_probs"].sum(axis=1), atol=1e-3)


@proves_together(**{name: lambda _, value=value: value for name, value in _DIGIT.items()})
def _guide(probe, contrast):
    assert _texts(contrast(**probe.script("abc7defg"))) == ["7", "abc7defg"]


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
    assert _texts(answers) == ["7", "7"]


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
    given, omitted = probe.contrast(logits, np.zeros((0, 0)), draft_input_ids=tokens, **_HOT)
    assert (given.ids[0][:2], len(given.ids[0]), len(omitted.ids[0])) == (tokens, 3, 1)


@proves("draft_acceptance_threshold")
def _draft_acceptance_threshold(probe):
    tokens, logits = _draft(probe, 50)
    given, omitted = probe.contrast(1e-9, None, draft_input_ids=tokens, draft_logits=logits, **_HOT)
    assert (given.ids[0][:2], len(given.ids[0]), len(omitted.ids[0])) == (tokens, 3, 1)


_SENT_ADAPTER = {"lora_task_id": 1, "lora_weights": [_NOISE.ravel()], "lora_config": [[4, 0, 2]]}


@proves("lora_name")
def _lora_name(probe):
    given, _ = probe.contrast(ADAPTER, "", **_LOGITS)
    assert probe.agree(given, probe.ask(None, **_SENT_ADAPTER, **_LOGITS))


@proves_together(**{name: lambda _, value=value: value for name, value in _SENT_ADAPTER.items()})
def _sent_adapter(probe, contrast):
    given, _ = contrast(**_LOGITS)
    assert probe.agree(given, probe.ask(None, lora_name=ADAPTER, **_LOGITS))


@proves("prompt_embedding_table")
def _prompt_embedding_table(probe):
    table = probe.embeddings()[[*map(probe.token, "xz")]]
    virtual = {"prompt": "".join(VIRTUAL_TOKENS), "max_tokens": 1, **_LOGITS}
    real = probe.ask(None, **virtual | {"prompt": "xz"})
    given = probe.ask(table, **virtual)
    assert_allclose(given["generation_logits"], real["generation_logits"], atol=0.05)
    with pytest.raises(TritonError, match="input_ids holds token id"):
        probe.ask(None, **virtual)


@proves("prompt_vocab_size")
def _prompt_vocab_size(probe):
    virtual = {"prompt": "".join(VIRTUAL_TOKENS), "prompt_embedding_table": probe.embeddings()[:2]}
    assert probe.ask(2, **virtual).ids == probe.ask(None, **virtual).ids
    with pytest.raises(TritonError, match="input_ids holds token id"):
        probe.ask(1, **virtual)


@proves("stream")
def _stream(probe):
    given, omitted = probe.contrast(True, False, exclude_input_in_output=False)
    assert [probe.prompt_ids + given.ids[0]] == omitted.ids


@proves("exclude_input_in_output")
def _exclude_input_in_output(probe):
    given, omitted = probe.contrast(True, False, **probe.script())
    assert _texts([given, omitted]) == ["abcdefgh", PROMPT + "abcdefgh"]
    assert [probe.prompt_ids + given.ids[0]] == omitted.ids


@proves("return_log_probs")
def _return_log_probs(probe):
    given, _ = probe.contrast(True, False, **_HOT)
    expected = [log_softmax(row)[token] for token, row in _steps(given)]
    assert_allclose(given["output_log_probs"], [expected], atol=1e-4)
    assert_allclose(given["cum_log_probs"], [sum(expected)], atol=1e-3)


@proves("return_prompt_log_probs")
def _return_prompt_log_probs(probe):
    given, _ = probe.contrast(True, False, return_context_logits=True)
    rows = log_softmax(given["context_logits"], axis=1)
    expected = [rows[place, token] for place, token in enumerate(probe.prompt_ids[1:])]
    assert_allclose(given["prompt_log_probs"], expected, atol=1e-4)


@proves("num_top_log_probs")
def _num_top_log_probs(probe):
    given, _ = probe.contrast(3, 0, **_LOGITS)
    rows = log_softmax(given["generation_logits"], axis=2)
    assert given["top_log_prob_ids"].tolist() == np.argsort(-rows)[..., :3].tolist()
    assert_allclose(given["top_log_probs"], -np.sort(-rows)[..., :3], atol=1e-4)


@proves("return_context_logits")
def _return_context_logits(probe):
    logits = probe.contrast(True, False)[0]["context_logits"]
    assert len(logits) == len(probe.prompt_ids)
    assert_allclose(logits[-1], probe.plain["generation_logits"][0, 0], atol=1e-3)


@proves("return_generation_logits")
def _return_generation_logits(probe):
    assert _ranks(probe.contrast(True, False)[0]) == [0] * 8


@proves("return_perf_metrics")
def _return_perf_metrics(probe):
    given, _ = probe.contrast(True, False)
    events = ("arrival", "first_scheduled", "first_token", "last_token")
    assert all(0 < a <= b for a, b in pairwise(given[f"{event}_time_ns"] for event in events))
    assert given["kv_cache_alloc_total_blocks"] > 0


@proves("return_num_input_tokens")
def _return_num_input_tokens(probe):
    assert probe.contrast(True, False)[0]["num_input_tokens"] == len(probe.prompt_ids)


@proves("return_num_output_tokens")
def _return_num_output_tokens(probe):
    assert probe.contrast(True, False)[0]["num_output_tokens"] == 8
