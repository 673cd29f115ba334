"""A random BART on every entry point."""

import openai
import pytest

from tests.support.field_proofs import PROMPT
from tests.support.field_walk import prepare_walk, walk_fields
from tests.support.marks import extended
from tests.support.oracle import Oracle
from tests.support.seq2seq import START, save_seq2seq
from tests.support.server import running_server
from tests.support.wire import ENTRY_POINTS, EntryPoint, Everywhere

ACT_ON_THE_ENCODER = (
    *("truncate_prompt_tokens", "cache_salt", "prompt_embedding_table"),
    *("lora_name", "lora_task_id", "lora_weights", "lora_config"),
)
"""tests/engine/test_encoder_decoders.py has these."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seq2seq(tmp_path_factory.mktemp("bart"), "bart")


@pytest.fixture(scope="module")
def server(folder):
    with running_server(*prepare_walk(folder), openai=True) as running:
        yield running


@pytest.mark.parametrize(
    "model", [each if each == "ensemble" else extended(each) for each in ENTRY_POINTS]
)
def test_every_field_acts(server, folder, model):
    point = EntryPoint(server, model, folder, decoder_text_input=PROMPT)
    walk_fields(point, left_out=ACT_ON_THE_ENCODER)


def test_beams_equal_transformers_and_never_repeat_the_input(server, folder):
    points, fields = Everywhere(server, folder), {"max_tokens": 6, "beam_width": 3}
    encode = points.core.tokenizer.encode
    start = [START, *encode("one,")]
    expected = Oracle(folder).generate(encode(PROMPT), decoder_input_ids=start, **fields)
    answer = points.ask(PROMPT, decoder_text_input="one,", **fields)
    assert answer.ids == [start + tokens for tokens, _ in expected]
    for given in (start, start[1:]):
        padded = {"decoder_input_ids": [*given, 9], "decoder_input_lengths": len(given)}
        assert points.core.ask(PROMPT, **padded, **fields).ids == answer.ids


def test_completions(server, folder):
    create = openai.OpenAI(base_url=server.openai_url, api_key="none").completions.create
    core, own = EntryPoint(server, "tensorrt_llm", folder), {"decoder_text_input": "one,"}
    own |= {"beam_width": 3, "length_penalty": 1, "early_stopping": 0}
    asked = {"model": folder, "prompt": PROMPT, "max_tokens": 6, "extra_body": own}
    best = core.ask(PROMPT, max_tokens=6, exclude_input_in_output=True, **own).texts[0]
    completion = create(**asked, logprobs=1)
    assert completion.choices[0].text == best
    assert completion.usage.prompt_tokens == len(core.tokenizer.encode(PROMPT))
    assert "".join(chunk.choices[0].text for chunk in create(**asked, stream=True)) == best
    with pytest.raises(openai.BadRequestError, match=r"echo.*encoder-decoder"):
        create(**asked, echo=True)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(**asked | {"prompt": [5] * 300})
