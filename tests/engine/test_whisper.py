"""whisper-tiny through the library, beside transformers."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import (
    AutoProcessor,
    WhisperForConditionalGeneration,
    WhisperTimeStampLogitsProcessor,
)

from beamwright import LLM, InvalidRequestError
from beamwright.decoding.batch import Contexts, Places
from beamwright.decoding.processors.timestamps import Timestamps
from beamwright.media.audio import as_floats, read_audio
from beamwright.scheduling.plan import TimestampRules
from tests.support.audio import GERMAN, OPENING, TALK, WHISPER, encoded, opening, words_in


@pytest.fixture(scope="module")
def whisper():
    with LLM(WHISPER, dtype="float32", kv_cache_tokens=16384) as llm:
        yield llm


@pytest.fixture(scope="module")
def oracle():
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = AutoProcessor.from_pretrained(WHISPER)

    def transcribe(samples, prompt=None, **settings):
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 480_000 else {}
        options = {"sampling_rate": 16000, "return_tensors": "pt", "return_attention_mask": True}
        if prompt:
            settings["prompt_ids"] = processor.get_prompt_ids(prompt, "pt")
        output = model.generate(**processor(as_floats(samples), **options, **whole), **settings)
        if not settings.get("return_segments"):
            return processor.decode(output[0], skip_special_tokens=True).strip()
        return [
            (processor.decode(each["tokens"], True), float(each["start"]), float(each["end"]))
            for each in output["segments"][0]
        ]

    return transcribe


def test_a_mixed_batch_equals_transformers(whisper, oracle):
    german, beams = read_audio(GERMAN), {"beam_width": 3, "length_penalty": 1, "language": "de"}
    cases = [
        (opening(), {"prompt": "A radio show."}, {"prompt": "A radio show.", "language": "en"}),
        (german, {}, {}),
        (
            german,
            {"task": "translate", "max_tokens": 9},
            {"task": "translate", "max_new_tokens": 9},
        ),
        *(
            (
                german[:40_000],
                {**beams, "early_stopping": mode, "max_tokens": 12},
                {"num_beams": 3, "language": "de", "early_stopping": theirs, "max_new_tokens": 12},
            )
            for mode, theirs in enumerate([False, True, "never"])
        ),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        results = list(pool.map(lambda case: whisper.transcribe(case[0], **case[1]), cases))
    assert [each.language for each in results[:2]] == ["en", "de"]
    assert [each.finish_reason for each in results[1:3]] == ["end_id", "length"]
    assert [each.text for each in results] == [oracle(case[0], **case[2]) for case in cases]


@pytest.mark.extended
def test_a_long_recording_has_transformers_segments(whisper, oracle):
    result = whisper.transcribe(TALK, timestamps=True)
    expected = oracle(read_audio(TALK), language="en", return_timestamps=True, return_segments=True)
    assert [(each.text, each.start, each.end) for each in result.segments] == [
        (text, pytest.approx(start), pytest.approx(end)) for text, start, end in expected
    ]
    assert result.text == "".join(text for text, *_ in expected).strip()
    assert words_in(result.text).startswith(OPENING) and result.text.endswith("good night.")
    assert all(each.no_speech_prob < 0.5 and -1 < each.avg_log_prob < 0 for each in result.segments)
    stopped = whisper.transcribe(TALK, stop_words=["hurch"], include_stop_words=False)
    assert (stopped.text, stopped.finish_reason) == (
        result.text.partition("hurch")[0],
        "stop_words",
    )


@pytest.mark.extended
def test_every_format_gives_the_same_words(whisper):
    files = [
        ("wav", "pcm_s24le", 44100, "stereo"),
        ("flac", "flac", 96000, "mono"),
        ("mp3", "mp3", 22050, "stereo"),
        ("ogg", "libopus", 48000, "mono"),
        ("ipod", "aac", 32000, "stereo"),
        ("webm", "libopus", 48000, "stereo"),
    ]
    for kind in files:
        heard = whisper.transcribe(encoded(opening(), *kind), language="English")
        assert (words_in(heard.text), round(heard.duration)) == (OPENING, 7), kind


def test_fields_steer_a_transcript(whisper):
    def hear(**fields):
        return whisper.transcribe(opening(), language="en", **fields)

    assert "history" not in hear(bad_words=["history"]).text
    assert "Morning" in hear(embedding_bias_words=[" Morning"], embedding_bias_weights=[5]).text
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "Good (night|morning)"}
    guided = hear(timestamps=True, beam_width=2, **guide)
    assert (guided.text, [(s.start, s.end) for s in guided.segments]) == (
        "Good morning",
        [(0, 7.2)],
    )


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"language": "klingon"}, "language is 'klingon'.*af, am"),
        ({"task": "summarize"}, "task is"),
        ({"prompt": "<|de|>"}, "prompt is"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"stream": True}, "stream"),
        ({"beam_widht": 2}, "nearest is beam_width"),
        ({"guided_decoding_guide_type": "json"}, "one window of 30 s"),
    ],
)
def test_refusals(whisper, fields, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        whisper.transcribe(np.zeros(31 * 16000), **fields)


def test_text_and_audio_each_need_their_kind_of_model(whisper, tiny):
    with pytest.raises(InvalidRequestError, match="reads audio"):
        whisper.generate("Hello", max_tokens=1)
    with pytest.raises(InvalidRequestError, match="sampling_rate is 8000"):
        whisper.transcribe(GERMAN, sampling_rate=8000)
    with pytest.raises(InvalidRequestError, match="not a Whisper model"):
        tiny.transcribe(GERMAN)


@pytest.mark.parametrize("users", [range(60), range(1, 60, 2)])
def test_the_timestamp_rules_equal_transformers_on_any_context(users):
    generator, rules = torch.manual_seed(0), TimestampRules(20, 24, 27)
    tokens, scores = torch.randint(12, 36, (60, 9), generator=generator), 2 * torch.randn(60, 36)
    lengths, rows = torch.randint(2, 9, (60,), generator=generator), torch.arange(60)
    tokens = tokens.cummax(1).values.where(tokens >= 24, tokens)  # Timestamps never go back.
    named = {"no_timestamps_token_id": 23, "eos_token_id": 20, "max_initial_timestamp_index": 3}
    stock, expected = WhisperTimeStampLogitsProcessor(SimpleNamespace(**named), 2), scores.clone()
    for row in users:
        expected[row] = stock(tokens[row, None, : lengths[row]], scores[row, None])
    places = Places(None, scores.device, [SimpleNamespace(vocab_size=36)], rows.numpy())
    processor = Timestamps(places, list(users), [(2, rules)] * len(users))
    processor.apply(scores, Contexts(tokens, rows, lengths, lengths.numpy(), {}))
    assert torch.equal(scores, expected)
