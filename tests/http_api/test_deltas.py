"""From the core's responses to choices, for the cases that a real model rarely gives."""

import math

import numpy as np
import pytest

from beamwright.http_api.errors import ApiError
from beamwright.http_api.generation.deltas import PromptReader
from beamwright.http_api.generation.scores import ScoredToken
from beamwright.http_api.openai.log_probs import CompletionLogProbs
from beamwright.http_api.openai.plans import completion_plan
from beamwright.http_api.openai.schemas import CompletionBody
from beamwright.text.tokenizer import Tokenizer
from beamwright_client import Result, Sequence
from tests.support.tokenizers import save_metaspace_tokenizer


def sequence(text, reasoning="", finish_reason=None, log_prob=-1.0):
    tokens = list((reasoning + text).encode())
    return Sequence(
        index=0,
        text=text,
        reasoning=reasoning,
        token_ids=tokens,
        log_probs=[log_prob] * len(tokens),
        finish_reason=finish_reason,
    )


def response(*sequences, settled=(0, 0, 0)):
    tensors = {"settled_lengths": np.array([settled])}
    return Result(sequences=list(sequences), num_input_tokens=1, tensors=tensors)


def deltas_of(served, *responses, **body):
    job = completion_plan(CompletionBody.model_validate({"prompt": "a", **body}), served)
    reader = PromptReader(job, 0)
    return [delta for result in responses for delta in reader.read(result)]


def test_a_beam_stream_sends_only_what_is_settled(tag_model):
    responses = [
        response(sequence("ab"), sequence("ab"), settled=(1, 0, 1)),
        response(sequence("acd"), sequence("ace"), settled=(2, 0, 2)),
        response(sequence("acef", "", "end_id"), sequence("acdg", "", "length")),
    ]
    deltas = deltas_of(tag_model, *responses, beam_width=4, n=2, stream=True, logprobs=0)
    assert [(d.choice, d.text, len(d.tokens), d.finish_reason) for d in deltas] == [
        (0, "a", 1, None),
        (0, "c", 1, None),
        (0, "ef", 2, "stop"),
        (1, "acdg", 4, "length"),
    ]


def test_an_answer_that_beams_share_waits_for_their_reasoning(tag_model):
    responses = [
        response(sequence("ye", "so a"), settled=(3, 3, 2)),
        response(sequence("yes", "so b", "end_id")),
    ]
    deltas = deltas_of(tag_model, *responses, beam_width=2, stream=True)
    assert [(d.reasoning, d.text) for d in deltas] == [("so ", ""), ("b", "yes")]


def test_a_request_that_the_server_cancelled_is_an_error_not_a_result(tag_model):
    with pytest.raises(ApiError) as raised:
        deltas_of(tag_model, response(sequence("a", "", "cancelled")))
    assert raised.value.status == 503


@pytest.mark.parametrize("log_prob", [-math.inf, math.nan])
def test_log_probabilities_are_finite(tag_model, log_prob):
    [delta] = deltas_of(tag_model, response(sequence("a", "", "length", log_prob)), logprobs=0)
    assert delta.tokens[0].log_prob == -9999


def test_offsets_skip_what_the_tokenizer_adds_and_count_characters(tmp_path):
    tokenizer = Tokenizer.load(save_metaspace_tokenizer(tmp_path))
    pieces = tokenizer.encode("a b"), tokenizer.encode_word("😊!")
    written = CompletionLogProbs(tokenizer).write(
        "a b", *([ScoredToken(token, -1.0, []) for token in ids] for ids in pieces)
    )
    tokens, offsets = written["tokens"], written["text_offset"]
    assert (tokens[0], offsets[:2]) == ("<s>", [0, 0])
    assert tokens[-5:] == [*(f"bytes:\\x{byte:02x}" for byte in "😊".encode()), "!"]
    assert offsets[-5:] == [3, 3, 3, 3, 4]
