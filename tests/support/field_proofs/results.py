"""Proofs of the fields that vary the model, and of those that shape the response."""

import uuid
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from tests.support.field_proofs.common import (
    ADAPTER,
    HOT,
    LOGITS,
    NOISE,
    PROMPT,
    VIRTUAL_TOKENS,
    proves,
    proves_together,
    ranks_of,
    steps_of,
    texts_of,
)
from tests.support.wire import TritonError

_SENT_ADAPTER = {"lora_task_id": 1, "lora_weights": [NOISE.ravel()], "lora_config": [[4, 0, 2]]}


@proves("lora_name")
def _lora_name(probe):
    given, _ = probe.contrast(ADAPTER, "", **LOGITS)
    assert probe.agree(given, probe.ask(None, **_SENT_ADAPTER, **LOGITS))


@proves_together(**{name: lambda _, value=value: value for name, value in _SENT_ADAPTER.items()})
def _sent_adapter(probe, contrast):
    given, _ = contrast(**LOGITS)
    assert probe.agree(given, probe.ask(None, lora_name=ADAPTER, **LOGITS))


@proves("prompt_embedding_table")
def _prompt_embedding_table(probe):
    table = probe.embeddings()[[*map(probe.token, "xz")]]
    virtual = {"prompt": "".join(VIRTUAL_TOKENS), "max_tokens": 1, **LOGITS}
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
    assert texts_of([given, omitted]) == ["abcdefgh", PROMPT + "abcdefgh"]
    assert [probe.prompt_ids + given.ids[0]] == omitted.ids


@proves("return_log_probs")
def _return_log_probs(probe):
    given, _ = probe.contrast(True, False, **HOT)
    expected = [log_softmax(row)[token] for token, row in steps_of(given)]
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
    given, _ = probe.contrast(3, 0, **LOGITS)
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
    assert ranks_of(probe.contrast(True, False)[0]) == [0] * 8


@proves("return_perf_metrics")
def _return_perf_metrics(probe):
    given, _ = probe.contrast(True, False)
    events = ("arrival", "first_scheduled", "first_token", "last_token")
    assert all(0 < a <= b for a, b in pairwise(given[f"{event}_time_ns"] for event in events))
    assert given["kv_cache_alloc_total_blocks"] > 0


@proves("return_num_input_tokens")
def _return_num_input_tokens(probe):
    expected = len(probe.prompt_ids) - probe.has_encoder  # Its input has no start token.
    assert probe.contrast(True, False)[0]["num_input_tokens"] == expected


@proves("return_num_output_tokens")
def _return_num_output_tokens(probe):
    assert probe.contrast(True, False)[0]["num_output_tokens"] == 8


@proves("logits_processors")
def _logits_processors(probe):
    given, _ = probe.contrast(["only_42"], [""])
    assert given.ids == [[42] * 8]


@proves("priority")
def _priority(probe):
    """It acts only on a full server, which tests/end_to_end/test_pressure.py has."""
    assert probe.agree(probe.ask(-3, **LOGITS), probe.ask(None, **LOGITS))


@proves("cache_salt")
def _cache_salt(probe):
    def cached(salt):
        answer = probe.ask(salt, prompt="x" * 40, return_num_input_tokens=True)
        return answer["num_cached_tokens"].item()

    salt = uuid.uuid4().hex
    cached(None)
    assert [cached(salt), cached(salt), cached(None)] == [0, 32, 32]


@proves("truncate_prompt_tokens")
def _truncate_prompt_tokens(probe):
    given, _ = probe.contrast(3, -1, exclude_input_in_output=False, max_tokens=1)
    assert given.ids[0][:-1] == probe.prompt_ids[-3:]


@proves("skip_special_tokens")
def _skip_special_tokens(probe):
    script = probe.script(["a", probe.token("<|im_start|>"), *"bcdefg"])
    assert texts_of(probe.contrast(False, True, **script)) == ["a<|im_start|>bcdefg", "abcdefg"]


@proves("add_special_tokens")
def _add_special_tokens(probe):
    """This tokenizer adds none. That of tests/end_to_end/test_llmapi_pipeline.py does."""
    assert probe.agree(probe.ask(False, **LOGITS), probe.ask(None, **LOGITS))


@proves("decoder_text_input")
def _decoder_text_input(probe):
    if probe.has_encoder:
        given, _ = probe.contrast("one,", None, exclude_input_in_output=False)
        assert given.texts[0].startswith("one,")
    else:
        probe.ask(None)
        with pytest.raises(TritonError, match=r"decoder_text_input.*no encoder"):
            probe.ask("one,")
