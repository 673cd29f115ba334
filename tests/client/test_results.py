"""Each protocol and entry point gives the same typed results, from the real server."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from beamwright_client import AsyncClient, Client, InvalidRequestError, UnavailableError
from tests.support.server import HOST, free_ports

COUNTING = "one, two, three, four,"
COUNTING_IDS = [505, 11, 734, 11, 1115, 11, 1440, 11]
NEXT_IDS = [1936, 11, 2237, 11]
NEW_ONLY = {"exclude_input_in_output": True}
DETAILS = {
    "return_log_probs": True,
    "return_prompt_log_probs": True,
    "num_top_log_probs": 2,
    "return_generation_logits": True,
}


@pytest.fixture(scope="module", params=["grpc", "http"])
def address(request, gpt2_server):
    return {"url": getattr(gpt2_server, f"{request.param}_url"), "protocol": request.param}


@pytest.fixture(scope="module")
def client(address):
    with Client(**address) as client:
        yield client


def assert_details_agree(sequence, generated_ids):
    """The log-probabilities are those of the logits that came with them, at the same tokens."""
    logits = sequence.generation_logits.astype(np.float64)
    assert logits.shape == (len(generated_ids), 50257)
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    chosen = log_probs[range(len(generated_ids)), generated_ids]
    assert sequence.log_probs == pytest.approx(chosen.tolist(), abs=1e-3)
    assert sequence.top_log_prob_ids == np.argsort(-logits)[:, :2].tolist()
    assert np.allclose(sequence.top_log_probs, -np.sort(-log_probs)[:, :2], atol=1e-3)


@pytest.mark.parametrize("model", [None, "tensorrt_llm_bls", "tensorrt_llm_bls_unary"])
def test_generate_from_text(client, model):
    result = client.generate(COUNTING, model=model, max_tokens=4, **DETAILS)
    assert result.text == COUNTING + " five, six,"
    assert result.token_ids == COUNTING_IDS + NEXT_IDS
    assert (result.finish_reason, result.num_input_tokens) == ("length", 8)
    assert np.shape(result.prompt_log_probs) == (7,)
    assert (
        np.shape(result.prompt_top_log_prob_ids) == np.shape(result.prompt_top_log_probs) == (7, 2)
    )
    assert_details_agree(result.sequences[0], NEXT_IDS)


@pytest.mark.parametrize("prompt", [COUNTING_IDS, tuple(COUNTING_IDS), np.array(COUNTING_IDS)])
def test_generate_from_token_ids(client, prompt):
    result = client.generate(prompt, max_tokens=4, **NEW_ONLY)
    assert (result.text, result.token_ids) == (" five, six,", NEXT_IDS)
    assert result.sequences[0].log_probs is None


def test_other_outputs_keep_their_wire_shapes(client):
    flags = {"return_context_logits": True, "return_perf_metrics": True}
    tensors = client.generate([505, 11], max_tokens=1, **flags).tensors
    assert tensors["context_logits"].shape == (1, 2, 50257)
    assert tensors["arrival_time_ns"].shape == (1, 1)


def test_the_pieces_of_a_stream_add_up(client):
    pieces = [result.sequences[0] for result in client.stream(COUNTING, max_tokens=4, **DETAILS)]
    assert "".join(piece.text for piece in pieces) == " five, six,"
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert [token for piece in pieces for token in piece.token_ids] == NEXT_IDS
    for piece in pieces:
        assert_details_agree(piece, piece.token_ids)


@pytest.mark.parametrize("call", ["generate", "stream"])
def test_a_sequence_with_no_tokens(client, call):
    answer = getattr(client, call)(COUNTING, max_tokens=4, end_id=1936, **DETAILS, **NEW_ONLY)
    (result,) = answer if call == "stream" else [answer]
    (sequence,) = result.sequences
    assert (sequence.text, sequence.token_ids, sequence.finish_reason) == ("", [], "end_id")
    assert sequence.log_probs == sequence.top_log_probs == []


@pytest.mark.parametrize("exclude", [True, False])
def test_beams_of_different_lengths_lose_their_padding(client, exclude):
    fields = {"beam_width": 3, "stop_words": "six", "exclude_input_in_output": exclude}
    beams = client.generate(COUNTING, max_tokens=4, **fields, **DETAILS).sequences
    assert [beam.index for beam in beams] == [0, 1, 2]
    assert len({len(beam.token_ids) for beam in beams}) > 1
    assert [beam.beam_score for beam in beams] == sorted(
        (b.beam_score for b in beams), reverse=True
    )
    for beam in beams:
        assert_details_agree(beam, beam.token_ids[0 if exclude else 8 :])


@pytest.mark.parametrize("model", [None, "tensorrt_llm_bls_unary"])
def test_several_sequences_come_in_order(client, model):
    fields = {"model": model, "max_tokens": 3, "top_p": 1.0, "temperature": 2.0}
    result = client.generate(COUNTING, num_return_sequences=3, seed=2**63, **fields)
    alone = [client.generate(COUNTING, seed=2**63 + i, **fields).token_ids for i in range(3)]
    assert [(s.index, s.token_ids) for s in result.sequences] == list(enumerate(alone))
    assert result.tensors["num_output_tokens"].item() == 9


def test_list_fields(client):
    def continuation(**fields):
        return client.generate(COUNTING_IDS, max_tokens=4, **NEW_ONLY, **fields).token_ids

    assert continuation(stop_words_list=[[7, 7, 7], [11, 2237]]) == NEXT_IDS[:3]
    assert continuation(stop_words=[], bad_words_list=[], top_k=None) == NEXT_IDS
    assert continuation(logit_bias_ids=[1936], logit_bias_values=[-np.inf])[0] != 1936


def test_text_survives_the_wire(client):
    prompt = 'Größe 聪😊 "\\ \n\ndata: \0 end'
    assert client.generate(prompt, max_tokens=1).text.startswith(prompt)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temprature": 1}, "The nearest is temperature"),
        ({"top_k": -5}, "^top_k is -5"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"max_tokens": None}, "max_tokens"),
        ({"end_id": 50257}, "end_id"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}, "(?i)regex"),
        ({"model": "no_such_model"}, "no_such_model"),
        ({"model": "tensorrt_llm"}, "does not take text"),
    ],
)
def test_refusals_name_the_cause(client, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        client.generate(COUNTING, **{"max_tokens": 2, **fields})
    with pytest.raises(InvalidRequestError, match=cause):
        list(client.stream(COUNTING, **{"max_tokens": 2, **fields}))


def test_http_refuses_a_matrix_that_it_would_flatten(gpt2_server):
    drafts = {"draft_input_ids": [1, 2], "draft_logits": np.zeros((2, 50257))}
    with (
        Client(gpt2_server.http_url, protocol="http") as client,
        pytest.raises(InvalidRequestError, match="cannot carry draft_logits"),
    ):
        client.generate(COUNTING_IDS, max_tokens=3, **drafts)


def test_readiness_and_parameters(client):
    assert client.is_ready()
    assert client.model_parameters("tensorrt_llm")["tokenizer_dir"] == "openai-community/gpt2"


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_server_that_is_not_there(protocol):
    url = f"{HOST}:{free_ports(1)[0]}"
    with Client(url, protocol=protocol) as client:
        assert not client.is_ready()
        with pytest.raises(UnavailableError, match=url):
            client.generate(COUNTING, max_tokens=1)
    with pytest.raises(UnavailableError, match="closed"):
        client.generate(COUNTING, max_tokens=1)


def test_threads_share_a_client(client):
    def token_ids(count):
        return client.generate(COUNTING, max_tokens=count, **NEW_ONLY).token_ids

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(token_ids, range(1, 5))) == [NEXT_IDS[:n] for n in range(1, 5)]


def test_many_tasks_share_an_async_client(address):
    counts = [1 + index % 3 for index in range(120)]

    async def streamed(client, count):
        pieces = client.stream(COUNTING_IDS[:6], max_tokens=count)
        return [token async for piece in pieces for token in piece.token_ids]

    async def main():
        async with AsyncClient(**address) as client:
            return await asyncio.gather(*(streamed(client, count) for count in counts))

    assert asyncio.run(main()) == [[1440, 11, 1936][:count] for count in counts]


def test_it_needs_neither_torch_nor_the_server_package_nor_closing(address):
    code = f"""
import sys, beamwright_client
client = beamwright_client.Client(**{address})
print(client.generate({COUNTING!r}, max_tokens=1, exclude_input_in_output=True).text)
print(*{{"torch", "transformers", "beamwright"}} & set(sys.modules))"""
    finished = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=60
    )
    assert (finished.stdout, finished.stderr) == (" five\n\n", "")
