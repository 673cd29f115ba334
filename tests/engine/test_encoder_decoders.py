"""Encoder-decoders beside transformers, and what their encoder costs."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from beamwright import LLM
from beamwright.errors import ConfigError, GenerationError, InvalidRequestError
from beamwright.models.families.stacks import FAMILIES
from beamwright.worker.runner import ModelRunner
from tests.support.adapters import adapted_oracle
from tests.support.docs import blocks
from tests.support.engines import (
    Submission,
    assert_matches_oracle,
    assert_nothing_held,
    idle_stats,
    paused,
    run_together,
)
from tests.support.marks import extended
from tests.support.oracle import Oracle
from tests.support.paged import embeddings_of, load_oracle, random_sequences, random_table
from tests.support.seq2seq import START, save_seq2seq

LONG, SHORT, MEDIUM = ([3 + token for token in each] for each in random_sequences(370, (90, 1, 33)))
SCORED = {"return_log_probs": True}
ENDS = {"stop_token_ids": list(range(0, 384, 5))}
"""So many that beams end at every step."""
MODELS = {
    "t5": ("t5", {}),
    "flan-t5": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", {"num_layers": 3}),
    "bart": ("bart", {"rules": {"forced_bos_token_id": 7, "forced_eos_token_id": 0}}),
    "mbart": ("mbart", {"rules": {"begin_suppress_tokens": list(range(3, 200))}}),
    "marian": ("marian", {"rules": {"suppress_tokens": list(range(100, 300))}}),
    "m2m_100": ("m2m_100", {"encoder_layers": 3}),
    "pegasus": ("pegasus", {}),
    "plbart": ("plbart", {}),
    "blenderbot": ("blenderbot", {}),
    "fallback": ("umt5", {}),
    "fallback for its heads": ("bart", {"encoder_attention_heads": 2}),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_seq2seq(tmp_path_factory.mktemp("seq2seq"), architecture, **settings)
        for name, (architecture, settings) in MODELS.items()
    }


@pytest.fixture
def encoded(monkeypatch):
    """The lengths of the sources in each run of a paged encoder."""
    runs, encode = [], ModelRunner.encode
    monkeypatch.setattr(
        ModelRunner,
        "encode",
        lambda runner, step: (runs.append([s.length for s in step.sources]), encode(runner, step)),
    )
    return runs


def model_of(llm):
    return llm.engine.control(lambda batch: batch.runner.model).result()


@pytest.mark.parametrize("name", MODELS)
def test_a_mixed_batch_equals_transformers(start_tiny, folders, name):
    llm, oracle = (
        start_tiny(folders[name], max_num_tokens=32, max_batch_size=16),
        Oracle(folders[name]),
    )
    assert model_of(llm).path == ("fallback" if "fallback" in name else "paged")
    beams = {"beam_width": 3, "max_tokens": 9, "length_penalty": 1.5, **ENDS}
    requests = [
        (LONG, {"max_tokens": 45, "min_tokens": 44, "no_repeat_ngram_size": 2}),
        (SHORT, {"max_tokens": 6, "repetition_penalty": 1.3}),
        *((MEDIUM[at:], {**beams, "early_stopping": at}) for at in range(3)),
    ]
    outputs = run_together(llm.engine, [(prompt, own | SCORED) for prompt, own in requests])
    for output, (prompt, fields) in zip(outputs, requests, strict=True):
        assert_matches_oracle(output, oracle.generate(prompt, **fields), fields)
        assert output.num_input_tokens == len(prompt)
    assert_nothing_held(llm.engine)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_wide_search_equals_transformers(start_tiny, folders, name):
    fields = {"beam_width": 16, "max_tokens": 20, "length_penalty": 1.5}
    output = start_tiny(folders[name]).generate(MEDIUM, **fields, **SCORED)
    assert_matches_oracle(output, Oracle(folders[name]).generate(MEDIUM, **fields))


def test_every_family_is_compared(start_tiny, folders):
    start_tiny(folders["t5"])
    assert FAMILIES.keys() - {architecture for architecture, _ in MODELS.values()} == {"whisper"}


@pytest.mark.parametrize("name", ["t5", "bart", "fallback"])
def test_the_decoders_prompt_starts_the_output(start_tiny, folders, name):
    llm, start = start_tiny(folders[name], max_num_tokens=8, max_batch_size=8), MEDIUM[:20]
    fields = {"max_tokens": 5, "beam_width": 2}
    expected = Oracle(folders[name]).generate(LONG, decoder_input_ids=[START, *start], **fields)
    for given in (start, [START, *start]):
        sent = Submission(llm.engine, LONG, {"decoder_token_ids": given}, **fields, **SCORED)
        assert_matches_oracle(sent.result(), expected)
    whole = llm.generate(
        LONG, max_tokens=2, decoder_text_input="one,", exclude_input_in_output=False
    )
    assert whole.text.startswith("one,")
    assert whole.token_ids[:3] == [START, *llm.engine.tokenizer.encode("one,")]


def test_an_encoder_runs_once_for_all_rows_and_with_others(start_tiny, folders, encoded):
    llm = start_tiny(folders["t5"])
    encoded.clear()
    requests = [
        (LONG, {"max_tokens": 4, "beam_width": 20}),
        (MEDIUM, {"max_tokens": 4, "num_return_sequences": 3, "top_p": 1, "seed": 1}),
    ]
    first = run_together(llm.engine, requests)
    assert run_together(llm.engine, requests)[1].sequences == first[1].sequences
    assert encoded == [[90, 33]]
    llm.generate(LONG, max_tokens=1, cache_salt="another")
    llm.generate([*LONG[:-1], 4], max_tokens=1)
    assert encoded[1:] == [[90], [90]]


@pytest.mark.parametrize("width", [1, 4, 32])
def test_the_encoders_keys_take_the_same_room_at_any_width(start_tiny, folders, width):
    """Six blocks for the source, and one for each beam."""
    llm = start_tiny(folders["bart"], kv_cache_tokens=16 * (6 + width))
    assert len(llm.generate(LONG, max_tokens=8, beam_width=width, end_id=-1).sequences) == width
    with pytest.raises(InvalidRequestError, match="tokens of KV cache"):
        llm.generate(LONG + LONG[:7], max_tokens=8, beam_width=width)


def test_the_fallbacks_beams_share_what_the_encoder_gave(start_tiny, folders):
    llm, held = (
        start_tiny(folders["fallback"], logits_processors={"look": lambda _, s: look(s)}),
        [],
    )
    by_slot = llm.engine.control(lambda batch: batch.runner.cache.by_slot).result()

    def look(scores):
        parts = [part for each in by_slot.values() for part in each.arguments.values()]
        crossing = [getattr(part, "cross_attention_cache", None) for part in parts]
        held.append((len(by_slot), len(set(map(id, filter(None, crossing))))))
        return scores

    llm.generate(LONG, max_tokens=3, beam_width=4, end_id=-1, logits_processors=["look"])
    assert held[-1] == (4, 1)


@pytest.mark.parametrize(
    ("results_arrive", "reuses"),
    [(False, True), (True, False), extended(False, False), extended(True, True)],
    indirect=["results_arrive"],
)
def test_preempted_requests_end_as_they_would_alone(start_tiny, folders, results_arrive, reuses):
    llm = start_tiny(folders["mbart"], kv_cache_tokens=288, enable_kv_cache_reuse=reuses)
    kinds = {}, {"beam_width": 2}, {"temperature": 2, "seed": 3, "num_return_sequences": 2}
    requests = [(MEDIUM[at:], {"max_tokens": 70, "end_id": -1, **kinds[at % 3]}) for at in range(5)]
    together = run_together(llm.engine, requests)
    assert idle_stats(llm.engine).preemptions
    for output, (prompt, fields) in zip(together, requests, strict=True):
        assert output.sequences == llm.generate(prompt, **fields).sequences
    assert_nothing_held(llm.engine)


def test_an_encoder_that_fails_costs_only_its_request(start_tiny, folders, monkeypatch):
    llm, encode = start_tiny(folders["t5"]), ModelRunner.encode

    def picky(runner, step):
        if any(source.length == len(LONG) for source in step.sources):
            raise RuntimeError("out of order")
        encode(runner, step)

    monkeypatch.setattr(ModelRunner, "encode", picky)
    with paused(llm.engine):
        bad, good = (Submission(llm.engine, each, max_tokens=5) for each in (LONG, MEDIUM))
    with pytest.raises(GenerationError, match="out of order"):
        bad.result()
    oracle = Oracle(folders["t5"])
    assert_matches_oracle(good.result(), oracle.generate(MEDIUM, max_tokens=5))
    monkeypatch.undo()
    assert_matches_oracle(llm.generate(LONG, max_tokens=5), oracle.generate(LONG, max_tokens=5))
    assert_nothing_held(llm.engine)


@pytest.mark.parametrize("name", ["t5", "bart", "fallback"])
def test_an_adapter_changes_both_stacks(start_tiny, folders, tmp_path, name):
    oracle, plain = Oracle(folders[name]), Oracle(folders[name])
    adapted_oracle(None, base=oracle.model).save_pretrained(tmp_path)
    llm, fields = (
        start_tiny(folders[name], loras={"own": str(tmp_path)}),
        {"max_tokens": 5, "beam_width": 2},
    )
    requests = [(MEDIUM, {**fields, **SCORED, "lora_name": each}) for each in ("own", None)]
    for output, reference in zip(run_together(llm.engine, requests), (oracle, plain), strict=True):
        assert_matches_oracle(output, reference.generate(MEDIUM, **fields))


@pytest.mark.parametrize("name", ["t5", "marian"])
def test_a_prompt_table_goes_to_the_encoder(start_tiny, folders, name):
    prompt, table = [384, 9, 385, 10], random_table(2)
    oracle = load_oracle(folders[name], loader=AutoModelForSeq2SeqLM)
    given = embeddings_of(oracle, prompt, table)
    given[0, 1::2] *= getattr(oracle.get_encoder(), "embed_scale", 1)
    expected = oracle(inputs_embeds=given, decoder_input_ids=torch.tensor([[START]])).logits[0]
    output = start_tiny(folders[name]).generate(
        prompt, max_tokens=1, prompt_embedding_table=table, return_context_logits=True
    )
    np.testing.assert_allclose(output.prompt.logits, expected.detach(), atol=1e-4)


def test_a_draft_model_reads_the_source_too(start_tiny, folders, tiny_folder):
    llm = start_tiny(folders["pegasus"], draft_model=folders["pegasus"], num_draft_tokens=3)
    output = llm.generate(LONG, max_tokens=20, end_id=-1)
    assert_matches_oracle(
        output, Oracle(folders["pegasus"]).generate(LONG, max_tokens=20, end_id=-1)
    )
    assert output.metrics.acceptance_rate == 1
    with pytest.raises(ConfigError, match="both need one"):
        start_tiny(folders["pegasus"], draft_model=tiny_folder)


def test_new_weights_reach_the_encoder_and_the_biases(start_tiny, folders, tmp_path):
    llm, other = start_tiny(folders["t5"]), Oracle(save_seq2seq(tmp_path, "t5", seed=1))
    fields = {"max_tokens": 6, "beam_width": 2}
    llm.generate(LONG, **fields)
    llm.update_weights(other.model.state_dict())
    assert_matches_oracle(llm.generate(LONG, **fields, **SCORED), other.generate(LONG, **fields))


@pytest.mark.parametrize("name", ["t5", extended("bart"), extended("m2m_100")])
@pytest.mark.parametrize("setting", ["quantization", "kv_cache_dtype"])
def test_int8_stays_close_to_float32(start_tiny, folders, name, setting):
    fields = {
        "max_tokens": 1,
        "decoder_text_input": "one, two, three",
        "return_context_logits": True,
    }
    plain, rounded = (
        start_tiny(folders[name], **own).generate(LONG, **fields).prompt.logits
        for own in ({}, {setting: "int8"})
    )
    assert 0 < (plain - rounded).std() < 0.2 * plain.std()


def test_a_forced_first_token_precedes_a_guide(start_tiny, folders):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{3}"}
    llm = start_tiny(folders["bart"])
    output = llm.generate(LONG, max_tokens=9, exclude_input_in_output=False, **guide)
    assert output.token_ids[:2] == [START, 7] and re.search("[0-9]{3}$", output.text)


def test_the_checkpoints_min_length_counts_the_start_token(start_tiny, tmp_path):
    model = save_seq2seq(tmp_path, "bart", rules={"min_length": 6})
    llm = start_tiny(model, generation_config="auto")
    assert (
        len(llm.generate(SHORT, max_tokens=9, logit_bias_ids=[0], logit_bias_values=[99]).token_ids)
        == 5
    )


@pytest.mark.parametrize(
    ("prompt", "options", "fields", "complaint"),
    [
        ([], {}, {}, "input_ids.*empty"),
        ([5] * 257, {}, {}, "257 tokens.*256 for the encoder"),
        ([384], {}, {}, "input_ids holds token id 384"),
        (SHORT, {"decoder_token_ids": [384]}, {}, "decoder_input_ids holds token id 384"),
        (SHORT, {"decoder_token_ids": [5] * 255}, {}, "decoder_input_ids.*256 tokens"),
        (SHORT, {"decoder_token_ids": [5]}, {"decoder_text_input": "a"}, "Give one"),
        (SHORT, {"features": np.zeros((4, 80))}, {}, "needs a Whisper model"),
        (SHORT, {"context_only": True}, {}, "is an encoder-decoder"),
        (
            SHORT,
            {},
            {"lora_task_id": 1, "lora_weights": np.ones((1, 9)), "lora_config": [[1, 0, 1]]},
            "lora_weights.*--lora",
        ),
    ],
)
def test_refusals(bart, prompt, options, fields, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        Submission(bart.engine, prompt, options, max_tokens=1, **fields)


@pytest.fixture(scope="module")
def bart(folders):
    with LLM(folders["bart"], dtype="float32", kv_cache_tokens=1024) as llm:
        yield llm


@pytest.mark.parametrize(("kept", "length"), [(-1, 256), (10, 10)])
def test_a_source_can_be_cut_to_fit(bart, kept, length):
    cut = bart.generate(LONG * 3, max_tokens=4, truncate_prompt_tokens=kept, **SCORED)
    assert cut.sequences == bart.generate((LONG * 3)[-length:], max_tokens=4, **SCORED).sequences


@pytest.fixture(scope="module")
def t5_small():
    name = "google-t5/t5-small"
    with LLM(name, dtype="float32", kv_cache_tokens=2048) as llm:
        yield SimpleNamespace(llm=llm, oracle=Oracle(name))


def test_t5_small_equals_transformers(t5_small):
    tokenizer = t5_small.llm.engine.tokenizer
    prompt = tokenizer.encode("translate English to French: Thank you. Thank you very much.")
    beams = {"max_tokens": 14, "beam_width": 3, "length_penalty": 2}
    requests = [{"max_tokens": 14}, *({**beams, "early_stopping": mode} for mode in range(3))]
    outputs = run_together(t5_small.llm.engine, [(prompt, own | SCORED) for own in requests])
    for output, fields in zip(outputs, requests, strict=True):
        assert_matches_oracle(output, t5_small.oracle.generate(prompt, **fields))
        assert output.text == tokenizer.pretrained.decode(output.token_ids)


@pytest.mark.parametrize(
    ("kind", "guide"),
    [
        ("choice", json.dumps(["Das Haus", "Nichts"])),
        ("regex", "Das Haus|Nichts"),
        ("ebnf_grammar", 'root ::= "root" root | [r] | a_root  # root\na_root ::= "Das Haus"'),
    ],
)
def test_a_guide_lets_the_first_word_keep_its_usual_token(t5_small, kind, guide):
    fields = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    output = t5_small.llm.generate("translate English to German: the house", max_tokens=9, **fields)
    assert (output.text, output.token_ids) == (
        "Das Haus",
        t5_small.llm.engine.tokenizer.encode_output("Das Haus"),
    )


def test_a_catalogues_texts_start_the_output_and_must_be_spelt(t5_small):
    t5_small.llm.load_catalog("words", ["Nichts", "Das Haus", "Die Katze"])
    fields = {"guided_decoding_guide_type": "catalog", "guided_decoding_guide": "words"}
    prompt = "translate English to German: the house"
    output = t5_small.llm.generate(prompt, max_tokens=9, beam_width=3, **fields)
    assert [each.text for each in output.sequences][:1] == ["Das Haus"]
    assert sorted(each.choice_index for each in output.sequences) == [0, 1, 2]
    with pytest.raises(ConfigError, match="item 1 is '聪', which the model's tokens cannot spell"):
        t5_small.llm.load_catalog("words", ["Haus", "聪"])


def test_the_manuals_translation(capsys):
    exec(blocks("docs/encoder-decoders.md", "python")[0], {})
    assert capsys.readouterr().out == "Das Haus ist wunderbar.\n"
