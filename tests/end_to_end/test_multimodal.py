"""A tiny random LLaVA on the real server, against transformers."""

import json
import urllib.request

import numpy as np
import openai
import pytest
from PIL import ExifTags, Image

from beamwright.media.limits import MAX_IMAGES, MAX_URL_BYTES
from tests.support.field_walk import prepare_walk, walk_fields
from tests.support.flat_wire import FlatModel
from tests.support.marks import extended
from tests.support.openai_api import sdk_for, user
from tests.support.request_log import logged, summary
from tests.support.server import running_server
from tests.support.vision import VisionOracle, file_of, noise, save_tiny_vision_model, url_of
from tests.support.wire import ENTRY_POINTS, EntryPoint, TritonError

PROMPT = "one <image> two, two, two <image> three"
IMAGES = [noise(1), noise(2)]
URLS = [url_of(image) for image in IMAGES]
MAX_TOKENS = 10
DEFAULTS = {"max_tokens": MAX_TOKENS, "end_id": -1, "exclude_input_in_output": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_vision_model(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture(scope="module")
def server(folder):
    with running_server(*prepare_walk(folder), "--pipeline=multimodal", openai=True) as server:
        yield server


@pytest.fixture(scope="module")
def expected(folder):
    oracle = VisionOracle(folder)

    def generate(prompt=PROMPT, images=IMAGES, **settings):
        return oracle.generate(oracle.inputs(prompt, images), MAX_TOKENS, **settings)[0]

    return generate


@pytest.fixture(params=["ensemble", "tensorrt_llm_bls", "tensorrt_llm_bls_unary"])
def entry(request, server, folder):
    return EntryPoint(server, request.param, folder, **DEFAULTS)


@pytest.fixture
def bls(server, folder):
    return EntryPoint(server, "tensorrt_llm_bls", folder, **DEFAULTS)


@pytest.mark.parametrize("model", [ENTRY_POINTS[1], *map(extended, ENTRY_POINTS[2:])])
def test_every_field_works(server, folder, model):
    walk_fields(EntryPoint(server, model, folder))


def test_greedy_and_beams_equal_transformers(entry, expected):
    pixels = np.stack(IMAGES)
    assert entry.ask(PROMPT, image_url_input=URLS).ids == expected()
    assert entry.ask(PROMPT, image_bytes_input=pixels).ids == expected()
    assert entry.ask(PROMPT, image_url_input=URLS, beam_width=3).ids == expected(num_beams=3)
    # The same token ids as before, so the prefix cache must tell the images apart.
    swapped = entry.ask(PROMPT, image_url_input=URLS[::-1]).ids
    assert swapped == expected(images=IMAGES[::-1]) != expected()


def test_a_request_with_images_leaves_one_line(server, entry):
    entry.ask(PROMPT, image_url_input=URLS, request_id=f"seen-{entry.model}")
    with pytest.raises(TritonError):
        entry.ask(PROMPT, image_url_input=["junk"] * 2, request_id=f"junk-{entry.model}")
    assert summary(logged(server, f"seen-{entry.model}"))[:2] == (entry.model, "OK")
    assert summary(logged(server, f"junk-{entry.model}"))[:2] == (entry.model, "INVALID_ARG")


def test_vllms_model_takes_images_as_base64(server, folder, bls):
    images = [url.partition(",")[2] for url in URLS]
    answer = FlatModel(server, "vllm_model", folder).only(PROMPT, image=images, top_k=1, **DEFAULTS)
    assert answer["text_output"] == bls.ask(PROMPT, image_url_input=URLS).texts


def test_the_embeddings_reach_the_core_in_float32(entry, folder):
    oracle = VisionOracle(folder)
    logits = oracle.model(**oracle.inputs(PROMPT, IMAGES)).logits[0].detach()
    answer = entry.ask(PROMPT, image_url_input=URLS, return_context_logits=True)
    np.testing.assert_allclose(answer["context_logits"], logits, 0, 3e-4)

    oracle.model.model.multi_modal_projector.register_forward_hook(lambda *a: a[2].half().float())
    through_float16 = oracle.model(**oracle.inputs(PROMPT, IMAGES)).logits[0].detach()
    assert not np.allclose(through_float16, logits, 0, 3e-4)


def test_decoding_controls_work_beside_images(entry, expected):
    def ask(**fields):
        return entry.ask(PROMPT, image_url_input=URLS, **fields)

    settings = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    assert ask(**settings).ids == expected(**settings)

    first = ask(return_generation_logits=True, return_num_input_tokens=True)
    best = np.argsort(-first["generation_logits"][0, 0])[:2].tolist()
    one_ends = {"beam_width": 2, "end_id": best[0]}
    assert ask(**one_ends).ids[0] == [] != ask(**one_ends, len_penalty=5).ids[0]
    both_end = {"beam_width": 2, "stop_token_ids": best, "len_penalty": 5}
    assert ask(**both_end).ids == [[], []] != ask(**both_end, early_stopping=2).ids
    assert ask(frequency_penalty=-50).ids[0][0] != best[0]
    whole = first["num_input_tokens"]
    assert ask(frequency_penalty=-50, prompt_ignore_length=whole).ids[0][0] == best[0]


def test_a_prompt_without_marks_gets_its_images_first(entry, expected):
    assert entry.ask("one", image_url_input=URLS).ids == expected("<image><image>one")


def test_each_row_of_a_batch_has_its_own_images(server, folder, expected):
    prompts = ["one, two", PROMPT, "<image>four"]
    rows = [["", ""], URLS, [URLS[1], ""]]
    alone = [expected(prompts[0], []), expected(), expected(prompts[2], IMAGES[1:])]
    for model in ("ensemble", "tensorrt_llm_bls"):
        answer = EntryPoint(server, model, folder, **DEFAULTS).ask(prompts, image_url_input=rows)
        assert answer.ids == [ids for (ids,) in alone]


def test_files_as_devices_write_them_give_what_a_viewer_shows(bls, expected):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey, clear = IMAGES[0].convert("L"), IMAGES[0].convert("RGBA")
    clear.putalpha(0)
    for url, shown in [
        (url_of(IMAGES[0].rotate(90, expand=True), exif=exif), IMAGES[0]),
        (url_of(grey), grey.convert("RGB")),
        (url_of(clear), Image.new("RGB", clear.size, "white")),
    ]:
        assert bls.ask("<image>one", image_url_input=url).ids == expected("<image>one", [shown])


def test_generate_takes_an_image_over_http(server, bls):
    body = {"text_input": "one", "image_url_input": URLS[0], **DEFAULTS}
    url = f"http://{server.http_url}/v2/models/ensemble/generate"
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        assert [json.load(response)["text_output"]] == bls.ask("one", image_url_input=URLS[0]).texts


def test_bad_images_are_refused_by_name(server, entry, expected):
    too_many = MAX_IMAGES + 1
    for prompt, fields, cause in [
        ("a", {"image_url_input": f"http://{server.http_url}/v2"}, "the server fetches nothing"),
        ("a", {"image_url_input": [URLS[0], "data:,x"]}, r"image_url_input\[1\] is not an image"),
        ("a", {"image_url_input": url_of(file_of(IMAGES[0])[:-99])}, r"input\[0\] is damaged"),
        ("a", {"image_url_input": URLS[:1] * too_many}, f"{too_many} images, but the limit is"),
        ("a", {"image_bytes_input": np.ones((too_many, 1, 1, 3))}, f"{too_many} images"),
        ("a", {"image_bytes_input": np.ones((1, 3, 8, 8))}, r"must be \[height, width, channels\]"),
        ("a", {"image_bytes_input": np.stack(IMAGES), "image_url_input": URLS}, "not both"),
        ("a", {"image_url_input": URLS, "prompt_embedding_table": np.ones((1, 64))}, "not both"),
        ("a", {"image_url_input": URLS[:1] * MAX_IMAGES}, "but max_seq_len is 512"),
        (PROMPT, {"image_url_input": URLS[0]}, "has 2 of <image>, but .* has 1 images"),
        (PROMPT, {}, "has 2 of <image>, but .* has 0 images"),
    ]:
        with pytest.raises(TritonError, match=f"INVALID_ARGUMENT.*{cause}"):
            entry.ask(prompt, **fields)
    assert entry.ask(PROMPT, image_url_input=URLS).ids == expected()


def test_the_limits_hold_for_a_request_as_a_whole(bls):
    large = url_of(Image.new("1", (8900, 8900)))
    with pytest.raises(TritonError, match="holds 475260000 pixels, but the limit is 400000000"):
        bls.ask(["a", "b"], image_url_input=[large] * 3)
    with pytest.raises(TritonError, match=f"bytes, but the limit is {MAX_URL_BYTES}"):
        bls.ask(["a", "b"], image_url_input="x" * (MAX_URL_BYTES // 2 + 1))


@pytest.mark.parametrize("model", ["ensemble", "tensorrt_llm_bls"])
def test_a_busy_tower_holds_up_neither_text_nor_a_stop(server, folder, model):
    entry = EntryPoint(server, model, folder, **DEFAULTS)
    # Each takes a good part of a second to decode and scale down.
    slow = [url_of(Image.new("1", (4000, 4000 + extra))) for extra in range(20)]
    call = entry.start("a", request_id="slow", image_url_input=slow, num_return_sequences=2)
    with pytest.raises(TritonError, match="timeout expired"):
        entry.ask("a", image_url_input=slow[::-1], parameters={"timeout": 300_000})
    assert entry.ask("a").reasons == ["length"]
    entry.ask(request_id="slow", stop=True)
    answer = call.answer()
    assert (answer.ids, answer.reasons) == ([[], []], ["cancelled"] * 2)


def test_a_chat_takes_image_parts(server, bls, expected):
    def chat(urls, **options):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        # Spelt out by a user, the mark stays text and takes no image.
        messages = user([*parts, {"type": "text", "text": options.pop("text", "one")}])
        return sdk_for(server).chat.completions.create(
            model=str(bls.source),
            messages=messages,
            max_completion_tokens=MAX_TOKENS,
            temperature=0,
            extra_body={"end_id": -1},
            **options,
        )

    prompt = "<|im_start|>user\n<image><image>one<|im_end|>\n<|im_start|>assistant\n"
    text = bls.tokenizer.decode(expected(prompt)[0], skip_special_tokens=True)
    reply = chat(URLS)
    assert reply.choices[0].message.content == text
    assert reply.usage.prompt_tokens == len(bls.tokenizer.encode(prompt)) + 2 * 15
    chunks = chat(URLS, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert chat(URLS, text="<image>").choices[0].finish_reason == "length"
    assert chat([]).choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="the server fetches nothing"):
        chat([f"http://{server.http_url}/v2"])
