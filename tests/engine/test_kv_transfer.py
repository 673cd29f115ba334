import pytest

from beamwright.errors import InvalidRequestError
from tests.support.engines import Submission, assert_nothing_held, tokens_of
from tests.support.tiny_models import save_tiny_model

PROMPT = list(range(1, 41))


def context_of(llm, prompt, **fields):
    output = Submission(llm.engine, prompt, {"context_only": True}, max_tokens=9, **fields).result()
    assert tokens_of(output) == [[]]
    return output.context_phase_params


def continue_from(llm, payload, prompt, **fields):
    options = {"context_phase_params": payload}
    return Submission(llm.engine, prompt, options, max_tokens=9, **fields).result()


@pytest.mark.parametrize(
    ("length", "fields"),
    [
        (1, {}),
        (16, {"beam_width": 3, "length_penalty": 1}),
        (17, {"top_p": 1, "seed": 2, "num_return_sequences": 2, "repetition_penalty": 2}),
        (40, {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[0-9]+"}),
    ],
)
def test_the_second_engine_goes_on_without_the_prompt(start_tiny, tiny, length, fields):
    receiver, prompt, positions = start_tiny(), PROMPT[:length], []

    def watch(batch):
        forward = batch.runner.forward
        batch.runner.forward = lambda step: positions.extend(step.positions) or forward(step)

    receiver.engine.control(watch).result()
    output = continue_from(receiver, context_of(tiny, prompt, **fields), prompt, **fields)
    assert tokens_of(output) == tokens_of(tiny.generate(prompt, max_tokens=9, **fields))
    assert min(positions) == length - 1
    assert receiver.generate(prompt, max_tokens=1).metrics.kv_cache_reused_blocks == 0
    assert_nothing_held(receiver.engine)


def test_an_int8_cache_travels_with_its_scales(start_tiny, tiny):
    sender, receiver = (start_tiny(kv_cache_dtype="int8") for _ in range(2))
    payload = context_of(sender, PROMPT)
    expected = tokens_of(sender.generate(PROMPT, max_tokens=9))
    assert tokens_of(continue_from(receiver, payload, PROMPT)) == expected
    with pytest.raises(InvalidRequestError, match=r"holds torch\.int8"):
        continue_from(tiny, payload, PROMPT)


def test_a_payload_that_does_not_belong_is_refused(start_tiny, tiny, tmp_path):
    payload = context_of(tiny, PROMPT)
    flipped = bytearray(payload)
    flipped[len(payload) // 2] ^= 1
    for given, message in [
        (b"", "damaged"),
        (payload[:-5], "damaged"),
        (bytes(flipped), "checksum"),
        (context_of(tiny, PROMPT[::-1]), "another prompt"),
        (context_of(start_tiny(save_tiny_model(tmp_path, seed=1)), PROMPT), "another model"),
        (context_of(start_tiny(dtype="bfloat16"), PROMPT), "bfloat16, .* dtype is torch.float32"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            continue_from(tiny, given, PROMPT)
