"""TensorRT-LLM's older, unary ensemble."""

import pytest

from beamwright.cli import main
from beamwright_client import Client
from tests.support.field_walk import walk_fields
from tests.support.server import running_server
from tests.support.wire import EntryPoint, TritonError


@pytest.fixture(scope="module")
def gpt(tiny_model):
    folder, flags = tiny_model
    with running_server(*flags, "--pipeline=gpt") as server:
        yield EntryPoint(server, "ensemble", folder)


def test_every_field_acts_under_every_spelling(gpt):
    """Among them the word lists, `len_penalty`, `early_stopping` and `prompt_ignore_length`."""
    walk_fields(gpt)


def test_a_batch_gets_one_response_with_each_rows_own_words(gpt):
    x_then_y = {"embedding_bias_words": ["x", "y"], "embedding_bias_weights": [200, 100]}
    (response,) = gpt.start(
        ["one", "two, three", "four"],
        max_tokens=[[3], [4], [2]],
        stop_words=[[""], ["xx"], [""]],
        bad_words=[[""], [""], ["x"]],
        exclude_input_in_output=True,
        **x_then_y,
    )
    assert response["text_output"].tolist() == [[b"xxx"], [b"xx"], [b"yy"]]
    assert response["sequence_length"].tolist() == [[3], [2], [2]]


def test_output_log_probs_is_its_name_for_the_switch(gpt):
    answer = gpt.ask("one", max_tokens=3, end_id=-1, output_log_probs=True)
    assert answer["output_log_probs"].shape == (1, 3)
    with pytest.raises(TritonError, match="must agree"):
        gpt.ask("one", max_tokens=3, output_log_probs=True, return_log_probs=False)


def test_its_open_dims_take_one_value(gpt):
    for fields in ({"text_input": [["one", "two"]]}, {"max_tokens": [[1, 2]]}):
        with pytest.raises(TritonError, match="unexpected shape"):
            gpt.ask("one", **{"max_tokens": 1} | fields)


def test_the_client_and_the_generate_command_work_on_it(gpt, capsys):
    fields = {"max_tokens": 3, "end_id": -1, "exclude_input_in_output": True}
    with Client(gpt.server.grpc_url) as client:
        result = client.generate("one", return_log_probs=True, **fields)
    assert len(result.sequences[0].log_probs) == 3
    flags = [f"--triton={gpt.server.grpc_url}", "--max-tokens=3", "--end-id=-1"]
    assert main(["generate", "one", *flags]) == 0
    assert capsys.readouterr().out == f"{result.text}\n"
