"""What goes over the wire: batches, placeholders, the outputs' shapes, streams and HTTP."""

import json
import re

import numpy as np
import pytest
import tritonclient.http
from numpy.testing import assert_allclose

from tests.support.tokenizers import VOCAB_SIZE
from tests.support.wire import ENTRY_POINTS, EntryPoint, TritonError, agreed, post

PROMPTS = ["one, two, three, four, five", "The", "Hello world."]
PLAIN = {"exclude_input_in_output": True, "end_id": -1}
EVERYTHING = {
    "return_log_probs": True,
    "return_prompt_log_probs": True,
    "return_context_logits": True,
    "return_generation_logits": True,
    "return_perf_metrics": True,
    "return_num_input_tokens": True,
    "return_num_output_tokens": True,
    "num_top_log_probs": 2,
}


def test_each_row_of_a_batch_has_its_own_settings_and_responses(decoupled):
    rows = {"max_tokens": [[5], [3], [4]], "beam_width": [[1], [2], [1]], "top_k": [[0], [0], [9]]}
    batch = decoupled.ask(PROMPTS, seed=4, **rows)
    assert sorted(response["batch_index"].item() for response in batch.responses) == [0, 1, 2]
    alone = [
        decoupled.ask(prompt, seed=4, **{name: values[row] for name, values in rows.items()})
        for row, prompt in enumerate(PROMPTS)
    ]
    assert batch.sequences == [sequence for answer in alone for sequence in answer.sequences]


def test_a_bad_row_is_named(decoupled):
    with pytest.raises(TritonError, match=r"INVALID_ARGUMENT.*Row 1: max_tokens is 0"):
        decoupled.ask(PROMPTS, max_tokens=[[5], [0], [4]])


def test_the_unary_model_refuses_a_batch(all_tiny):
    with pytest.raises(TritonError, match=r"INVALID_ARGUMENT.*3 rows"):
        all_tiny.points[-1].ask(PROMPTS, max_tokens=1)


def test_sequences_come_in_their_own_responses_or_along_w(tiny):
    answer = tiny.ask("one", max_tokens=4, num_return_sequences=3, top_p=1, seed=1, **PLAIN)
    shapes = [response["output_ids"].shape for response in answer.responses]
    assert shapes == ([(1, 1, 4)] * 3 if tiny.is_decoupled else [(1, 3, 4)])
    assert len(set(answer.texts)) == 3


def test_greedy_sequences_are_copies(all_tiny):
    copies = all_tiny.ask("one", max_tokens=4, num_return_sequences=2)
    assert copies.ids == all_tiny.ask("one", max_tokens=4).ids * 2


def test_placeholders_and_upstreams_defaults_change_nothing(all_tiny):
    plain = all_tiny.ask("one", max_tokens=4)
    defaults = {"temperature": 1, "top_k": 1, "top_p": 0, "len_penalty": 1, "pad_id": 0}
    empty = {"embedding_bias": [], "draft_input_ids": [], "draft_logits": np.zeros((0, 0))}
    for no_words in (np.zeros((2, 0)), [[0], [-1]]):
        words = {"stop_words_list": no_words, "bad_words_list": no_words}
        words |= {"stop_words": [""], "bad_words": [""]}
        fields = {**defaults, **empty, **words, "parameters": {"Streaming": "false"}, "stop": False}
        assert all_tiny.ask("one", max_tokens=4, **fields).ids == plain.ids
    decoder = {"decoder_input_ids": [0], "decoder_input_lengths": 1}
    assert all_tiny.core.ask("one", max_tokens=4, **decoder).ids == plain.ids


def test_what_is_missing_or_misplaced_is_refused(all_tiny):
    all_tiny.assert_refuses("is required", None, max_tokens=1)
    all_tiny.assert_refuses("empty", "", max_tokens=1)
    for pattern, parameters in {
        "top_k must be an input tensor": {"top_k": 5},
        "no field 'beamwright_reply_to'": {"beamwright_reply_to": "nobody"},
    }.items():
        all_tiny.assert_refuses(pattern, "one", max_tokens=1, parameters=parameters)


def test_a_prompt_past_the_byte_limit_is_refused(all_tiny):
    for point in all_tiny.points[1:]:
        with pytest.raises(TritonError, match=r"INVALID_ARGUMENT.*4194305 bytes.*4194304"):
            point.ask("a" * (2**22 + 1), max_tokens=1)


def test_every_output_has_its_shape(tiny):
    length = len(tiny.tokenizer.encode(PROMPTS[0]))
    (response,) = tiny.ask(
        PROMPTS[0], max_tokens=4, beam_width=3, end_id=-1, **EVERYTHING
    ).responses
    shapes = {name: tensor.shape for name, tensor in response.items() if tensor.shape != (1, 1)}
    assert shapes == {
        **dict.fromkeys(("text_output", "reasoning_output", "finish_reason"), (3,)),
        **dict.fromkeys(("sequence_length", "cum_log_probs", "beam_scores"), (1, 3)),
        **dict.fromkeys(("top_log_prob_ids", "top_log_probs"), (1, 3, 4, 2)),
        **dict.fromkeys(("prompt_top_log_prob_ids", "prompt_top_log_probs"), (1, length - 1, 2)),
        "output_ids": (1, 3, length + 4),
        "output_log_probs": (1, 3, 4),
        "generation_logits": (1, 3, 4, VOCAB_SIZE),
        "context_logits": (1, length, VOCAB_SIZE),
        "prompt_log_probs": (1, length - 1),
    }
    occasional = {"settled_lengths", "context_phase_params", "stop_reason"}
    assert set(tiny.outputs) - set(response) <= {*occasional, "choice_index", "catalog_version"}
    shop = {"guided_decoding_guide_type": "catalog", "guided_decoding_guide": "shop"}
    (response,) = tiny.ask("Buy", max_tokens=9, beam_width=2, **shop).responses
    assert (response["choice_index"].shape, response["catalog_version"].shape) == ((1, 2), (1, 1))


def test_shorter_beams_are_padded_and_hold_no_end_token(all_tiny):
    end_id = all_tiny.ask("one", max_tokens=1).ids[0][0]
    answer = all_tiny.ask("one", max_tokens=3, beam_width=2, end_id=end_id)
    empty, longest = answer["sequence_length"]
    assert empty == 0 < longest
    assert answer["output_ids"][0].tolist() == [-1] * longest


def test_only_the_outputs_asked_for_come(tiny):
    call = tiny.start("one", max_tokens=2, outputs=["output_ids"])
    assert [list(response) for response in call] == [["output_ids"]]


def test_context_logits_are_whole_on_a_prefix_hit(tiny):
    fields = {"max_tokens": 1, "return_context_logits": True}
    first, second = (tiny.ask(PROMPTS[0] * 5, **fields)["context_logits"] for _ in range(2))
    assert len(first) == len(tiny.tokenizer.encode(PROMPTS[0] * 5)) > 32
    assert_allclose(first, second, atol=1e-3)


def test_a_stream_holds_new_tokens_and_all_log_probs_so_far(decoupled):
    fields = {"max_tokens": 120, "return_log_probs": True, "return_num_output_tokens": True}
    stream, whole = (decoupled.ask("one", stream=s, **fields, **PLAIN) for s in (True, False))
    assert stream.sequences == whole.sequences
    assert len(stream.responses) > 1
    so_far = 0
    for response in stream.responses:
        assert response["num_output_tokens"] == response["output_ids"].size
        so_far += response["output_ids"].size
        expected = whole["output_log_probs"][0, :so_far]
        assert_allclose(response["output_log_probs"][0, 0], expected, atol=1e-3)
        assert_allclose(response["cum_log_probs"], [[expected.sum()]], atol=1e-2)
        assert response["finish_reason"] == (b"length" if so_far == 120 else b"")


def test_a_beam_stream_replaces_itself(decoupled):
    fields = {"max_tokens": 80, "beam_width": 3, **PLAIN}
    stream = decoupled.ask("one", stream=True, **fields)
    assert stream.sequences == decoupled.ask("one", **fields).sequences
    lengths = [response["output_ids"].shape[1:] for response in stream.responses]
    assert len(lengths) > 1
    assert lengths == sorted((3, length) for _, length in lengths)


def test_streamed_sequences_add_up_to_the_whole_ones(all_tiny):
    fields = {"max_tokens": 30, "num_return_sequences": 3, "top_p": 1, "seed": 1}
    answer = agreed(all_tiny.start("one", stream=True, **fields) + all_tiny.start("one", **fields))
    assert len(answer.sequences) == 3


def test_an_error_in_the_middle_of_a_stream_arrives(decoupled):
    fields = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]{60}#"}
    call = decoupled.start("one", stream=True, max_tokens=99, bad_words=["#"], **fields)
    with pytest.raises(TritonError, match=r"^INVALID_ARGUMENT.*legal token"):
        call.answer()


@pytest.mark.parametrize("model", ENTRY_POINTS[1:3])
def test_the_generate_routes(all_tiny, model):
    body = {"text_input": "one", "max_tokens": 20, "id": "mine", **PLAIN}
    expected = all_tiny.ask("one", max_tokens=20).texts[0]
    status, text = post(all_tiny.server, f"models/{model}/generate", body)
    assert (status, json.loads(text)["text_output"]) == (200, expected)
    _, events = post(all_tiny.server, f"models/{model}/generate_stream", body | {"stream": True})
    chunks = map(json.loads, re.findall("^data: (.*)$", events, re.MULTILINE))
    assert "".join(chunk.get("text_output", "") for chunk in chunks) == expected


@pytest.mark.parametrize("model", ENTRY_POINTS[1:])
def test_an_errors_code_is_in_its_message_on_request(all_tiny, model):
    for asked in (True, False):
        body = {"text_input": "one", "max_tokens": 0, "error_codes": asked}
        _, text = post(all_tiny.server, f"models/{model}/generate", body)
        assert "max_tokens is 0" in text
        assert text.count("[INVALID_ARG] ") == asked


def test_a_key_that_is_not_utf8_is_refused(all_tiny):
    body = b'{"text_input": "one", "max_tokens": 1, "\xff": 1}'
    assert post(all_tiny.server, "models/tensorrt_llm_bls/generate", body)[0] == 400


def test_tritonclient_http_works_on_the_unary_model(all_tiny):
    values = {"text_input": ("BYTES", np.array([["one"]], object))}
    values["max_tokens"] = ("INT32", np.array([[3]], np.int32))
    inputs = [
        tritonclient.http.InferInput(name, [1, 1], kind).set_data_from_numpy(array)
        for name, (kind, array) in values.items()
    ]
    with tritonclient.http.InferenceServerClient(all_tiny.server.http_url) as client:
        result = client.infer("tensorrt_llm_bls_unary", inputs)
    expected = all_tiny.ask("one", max_tokens=3, exclude_input_in_output=False, end_id=0)
    assert result.as_numpy("output_ids").tolist() == [expected.ids]


def test_the_tokenizer_steps_work_by_hand_around_the_core(all_tiny):
    core = all_tiny.core
    before, after = (
        EntryPoint(core.server, model, core.source) for model in ("preprocessing", "postprocessing")
    )
    words = {"bad_words": ["y"], "embedding_bias_words": ["x", "y"]}
    weights = [100, 200]
    (made,) = before.start(
        QUERY=[["one, two"]],
        REQUEST_OUTPUT_LEN=5,
        STOP_WORDS_DICT=["xx"],
        BAD_WORDS_DICT=words["bad_words"],
        EMBEDDING_BIAS_WORDS=words["embedding_bias_words"],
        EMBEDDING_BIAS_WEIGHTS=weights,
    )
    answer = core.ask(
        input_ids=made["INPUT_ID"],
        input_lengths=made["REQUEST_INPUT_LEN"],
        request_output_len=made["REQUEST_OUTPUT_LEN"],
        stop_words_list=made["STOP_WORDS_IDS"],
        bad_words_list=made["BAD_WORDS_IDS"],
        embedding_bias=made["EMBEDDING_BIAS"][:, :VOCAB_SIZE],
        end_id=made["OUT_END_ID"],
    )
    (texts,) = after.start(
        TOKENS_BATCH=answer["output_ids"], SEQUENCE_LENGTH=answer["sequence_length"]
    )
    assert texts["OUTPUT"].tolist() == [b"one, twoxx"]
    with pytest.raises(TritonError, match=r"INVALID_ARGUMENT.*SEQUENCE_LENGTH"):
        after.ask(TOKENS_BATCH=[[5]], SEQUENCE_LENGTH=[2])
