"""/v1/completions through OpenAI's SDK, on gpt2 in float32."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from beamwright_client import Client
from tests.support.marks import extended
from tests.support.openai_api import GPT2

# The SDK marks this whole route as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

FRANCE = "The capital of France is"
COUNTING = "one, two, three, four,"
CAPITALS = f"{FRANCE} Paris. The capital of Germany is Berlin. The capital of Japan is"
GOODBYE = "Hello world. Goodbye."
ENDS = {"logit_bias": {"50256": 100}}
BEAMS = {"use_beam_search": True, "best_of": 4, "end_id": 198, "max_tokens": 30}


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(GPT2)


@pytest.fixture(scope="module")
def oracle():
    return AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32).eval()


@pytest.fixture
def complete(gpt2_sdk):
    """Greedy unless the test says otherwise."""

    def complete(prompt, stream=False, **body):
        body = {"temperature": 0, **body}
        return gpt2_sdk.completions.create(
            model=GPT2, prompt=prompt, stream=stream, extra_body=body
        )

    return complete


def texts(completion):
    return [choice.text for choice in completion.choices]


def streamed_texts(chunks):
    by_index = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        by_index[choice.index] = by_index.get(choice.index, "") + choice.text
    return [by_index[index] for index in range(len(by_index))]


def test_models_are_listed(gpt2_sdk):
    assert [model.id for model in gpt2_sdk.models.list()] == [GPT2]
    assert gpt2_sdk.models.retrieve(GPT2).id == GPT2
    with pytest.raises(openai.NotFoundError) as raised:
        gpt2_sdk.completions.create(model="gpt-4", prompt="a")
    assert raised.value.code == "model_not_found"


def test_text_reason_and_usage(complete):
    completion = complete(COUNTING, max_tokens=4)
    assert (texts(completion), completion.choices[0].finish_reason) == ([" five, six,"], "length")
    usage = completion.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 4, 12)
    assert complete(COUNTING, end_id=11).choices[0].finish_reason == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_prompts_of_every_kind(complete, tokenizer, stream):
    ids = tokenizer.encode(COUNTING)
    read = streamed_texts if stream else texts
    assert read(complete(ids, stream, max_tokens=1)) == [" five"]
    assert read(complete([COUNTING, FRANCE], stream, max_tokens=1)) == [" five", " the"]
    assert read(complete([ids[:4], ids], stream, max_tokens=1)) == [" three", " five"]


def test_more_prompts_than_run_at_once_keep_their_order(complete):
    completion = complete([[token] for token in range(100)], max_tokens=0, echo=True)
    assert [choice.index for choice in completion.choices] == list(range(100))
    assert "".join(texts(completion)[32:35]) == "ABC"


def test_defaults_sample_as_the_core_does_with_top_p_one(gpt2_sdk, gpt2_server, tokenizer):
    def sample(seed):
        return gpt2_sdk.completions.create(model=GPT2, prompt=FRANCE, seed=seed, max_tokens=6)

    with ThreadPoolExecutor(8) as pool:
        samples = [texts(completion)[0] for completion in pool.map(sample, range(1, 9))]
    with Client(gpt2_server.grpc_url) as core:
        fields = {"top_p": 1, "seed": 1, "max_tokens": 6, "exclude_input_in_output": True}
        result = core.generate(tokenizer.encode(FRANCE), num_return_sequences=8, **fields)
    assert samples == [sequence.text for sequence in result.sequences]
    assert len(set(samples)) == 8
    assert texts(sample(-1)) == texts(sample(2**64 - 1))


def test_several_choices_of_several_prompts_stream_as_they_return(complete):
    body = {"n": 2, "temperature": 1, "seed": 3, "max_tokens": 4}
    whole = complete([FRANCE, COUNTING], **body)
    options = {"include_usage": True}
    chunks = list(complete([FRANCE, COUNTING], True, stream_options=options, **body))
    assert streamed_texts(chunks) == texts(whole)
    assert texts(whole)[2:] == texts(complete(COUNTING, **body))
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    assert sum(bool(chunk.choices[0].finish_reason) for chunk in chunks[:-1]) == 4


def test_best_of_returns_the_likeliest_samples(complete):
    body = {"temperature": 1, "seed": 5, "max_tokens": 4}
    drawn = complete(FRANCE, n=4, logprobs=0, **body)
    ranked = sorted(drawn.choices, key=lambda choice: -sum(choice.logprobs.token_logprobs))
    best = complete(FRANCE, n=2, best_of=4, **body)
    assert texts(best) == [choice.text for choice in ranked[:2]]
    assert (best.usage, best.choices[0].logprobs) == (drawn.usage, None)


def test_penalties_count_only_the_output_unless_told_otherwise(complete):
    body = {"prompt": "apple apple apple apple apple apple", "frequency_penalty": 1.5}
    assert texts(complete(**body, max_tokens=3)) == [" apple apple apples"]
    assert texts(complete(**body, max_tokens=3, prompt_ignore_length=0)) == [" apples" * 3]


def test_logit_bias(complete):
    assert texts(complete(FRANCE, max_tokens=2, logit_bias={"6342": 100})) == [" Paris Paris"]
    assert texts(complete(COUNTING, max_tokens=1, logit_bias={"1936": -100})) != [" five"]


@pytest.mark.parametrize(
    ("prompt", "body", "text"),
    [
        (COUNTING, {"stop": "ix, sev"}, " five, s"),
        (COUNTING, {"stop": ["ix, sev"], "include_stop_words": True}, " five, six, sev"),
        (COUNTING, {"stop": " six, seven"}, " five,"),
        (COUNTING, {"stop": " six, zebra", "max_tokens": 4}, " five, six,"),
        ('["red","green","blue', {"stop": '",', "include_stop_words": True}, '",'),
    ],
)
def test_stop_strings(complete, prompt, body, text):
    whole, chunks = complete(prompt, **body), list(complete(prompt, True, **body))
    assert texts(whole) == streamed_texts(chunks) == [text]
    reason = "length" if "max_tokens" in body else "stop"
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == reason


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_echo_scores_the_prompt_as_transformers_does(complete, tokenizer, oracle, max_tokens):
    completion = complete(COUNTING, echo=True, logprobs=2, max_tokens=max_tokens)
    [choice] = completion.choices
    ids = tokenizer.encode(f"{COUNTING} five, six")[: 8 + max_tokens]
    with torch.inference_mode():
        expected = oracle(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    scores = choice.logprobs
    assert choice.text == "".join(scores.tokens) == tokenizer.decode(ids)
    assert scores.text_offset == [len("".join(scores.tokens[:i])) for i in range(len(ids))]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    chosen = expected[range(len(ids) - 1), ids[1:]].tolist()
    assert scores.token_logprobs[1:] == pytest.approx(chosen, abs=1e-3)
    best = [max(top, key=top.get) for top in scores.top_logprobs[1:]]
    assert best == [tokenizer.decode(token) for token in expected.argmax(-1)]
    assert completion.usage.completion_tokens == max_tokens


def test_a_harness_gets_one_entry_past_the_prompt_even_when_the_model_ends(complete):
    completion = complete([[464], [464, 3139]], echo=True, logprobs=1, max_tokens=1, **ENDS)
    tokens = [choice.logprobs.tokens for choice in completion.choices]
    assert tokens == [["The", "<|endoftext|>"], ["The", " capital", "<|endoftext|>"]]


def test_streamed_echo_and_log_probabilities_add_up_to_the_whole(complete):
    body = {"echo": True, "logprobs": 1, "max_tokens": 4, "n": 2, "temperature": 1, "seed": 1}
    pieces = [chunk.choices[0] for chunk in complete(COUNTING, True, **body)]
    for whole in complete(COUNTING, **body).choices:
        own = [piece for piece in pieces if piece.index == whole.index]
        assert "".join(piece.text for piece in own) == whole.text
        for name in ("tokens", "text_offset"):
            joined = [entry for piece in own for entry in getattr(piece.logprobs, name)]
            assert joined == getattr(whole.logprobs, name)


def test_characters_split_over_tokens_stream_whole(complete):
    guide = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": '["聪😊"]'}
    pieces = [chunk.choices[0].text for chunk in complete(FRANCE, True, **guide)]
    assert [piece for piece in pieces if piece] in (["聪", "😊"], ["聪😊"])


@pytest.mark.parametrize(
    ("prompt", "body", "text"),
    [
        (CAPITALS, {"length_penalty": 0.1}, " Tokyo."),
        extended(
            CAPITALS,
            {"length_penalty": 5},
            " Tokyo. The capital of the United States is Washington. The capital of the United "
            "Kingdom is London. The capital of the United States is New York.",
        ),
        (GOODBYE, {"length_penalty": 2}, " Goodbye. Goodbye."),
        (GOODBYE, {"length_penalty": 2, "early_stopping": 0}, " Goodbye." * 15),
    ],
)
def test_a_beam_stream_never_takes_text_back(complete, prompt, body, text):
    assert streamed_texts(complete(prompt, True, **BEAMS, **body)) == [text]


def test_beams_equal_transformers_with_its_length_penalty_of_one(gpt2_sdk, tokenizer, oracle):
    request = {"model": GPT2, "prompt": COUNTING, "n": 3, "best_of": 4, "max_tokens": 10}
    request |= {"extra_body": {"use_beam_search": True}}
    generated = oracle.generate(
        **tokenizer(COUNTING, return_tensors="pt"),
        num_beams=4,
        num_return_sequences=3,
        max_new_tokens=10,
        early_stopping=True,
    )
    expected = tokenizer.batch_decode(generated[:, 8:], skip_special_tokens=True)
    chunks = list(gpt2_sdk.completions.create(**request, stream=True))
    assert texts(gpt2_sdk.completions.create(**request)) == streamed_texts(chunks) == expected


def test_beams_give_no_filler_choices(complete):
    guide = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": '["y", "n"]'}
    assert sorted(streamed_texts(complete(FRANCE, True, n=4, beam_width=4, **guide))) == ["n", "y"]


def test_reasoning_comes_apart_from_the_guided_answer(complete):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(true|false)"}
    body = {"guidance_start_text": " seven", "max_tokens": 30, "stop": "six", **guide}
    [choice] = complete(COUNTING, **body).choices
    assert choice.reasoning_content == " five, six,"
    assert choice.text in ("true", "false")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": [262] * 1100}, "1100"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [50257]}, "50257"),
        ({"top_k": -5}, "top_k"),
        ({"top_p": 2}, "top_p"),
        ({"logit_bias": {"50257": 1}}, "logit_bias"),
        ({"early_stopping": 3}, "early_stopping"),
        ({"temprature": 1}, "temperature"),
        ({"suffix": "end"}, "suffix"),
        ({"guided_decoding_guide_type": "regex", "guided_decoding_guide": "("}, "regex"),
    ],
)
def test_refusals_are_400_even_for_a_stream(complete, body, named, stream):
    with pytest.raises(openai.BadRequestError, match=named):
        complete(**{"prompt": FRANCE, **body}, stream=stream)
