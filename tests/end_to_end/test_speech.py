"""whisper-tiny on Triton: `whisper_bls`, the core, OpenAI's SDK and the command."""

import re
import shutil
import subprocess

import numpy as np
import openai
import pytest
import urllib3

from beamwright.media.audio import as_floats, read_audio
from beamwright.media.spectrogram import Spectrogram
from tests.support.audio import GERMAN, OPENING, TALK, WHISPER, encoded, opening, words_in
from tests.support.docs import blocks
from tests.support.request_log import logged, summary
from tests.support.server import BEAMWRIGHT, running_server, wait_until
from tests.support.wire import EntryPoint, TritonError

PREFIX = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


@pytest.fixture(scope="module")
def server():
    flags = f"--model={WHISPER}", "--dtype=float32", "--kv-cache-tokens=16384"
    with running_server(
        *flags, "--stream-interval-ms=0", "--request-log=json", openai=True
    ) as running:
        yield running


@pytest.fixture(scope="module")
def sdk(server):
    return openai.OpenAI(base_url=server.openai_url, api_key="none", max_retries=0).audio


@pytest.fixture(scope="module")
def clip():
    return {"model": WHISPER, "file": ("clip.wav", encoded(opening()))}


@pytest.fixture(scope="module")
def heard(sdk, clip):
    return sdk.transcriptions.create(**clip).text


def transcripts(server, samples, model="whisper_bls", **inputs):
    call = EntryPoint(server, model, WHISPER).start(WAV=as_floats(samples), **inputs)
    return [response["TRANSCRIPTS"][0].decode() for response in call]


def test_whisper_bls_takes_upstreams_tensors(server, heard):
    samples = opening()
    padded = np.concatenate([samples, read_audio(GERMAN)])
    assert words_in(heard) == OPENING
    assert transcripts(server, samples) == [heard]
    for model, prefix in (("whisper_bls", ""), ("whisper_bls_unary", PREFIX)):
        inputs = {"WAV_LENS": len(samples), "TEXT_PREFIX": prefix}
        assert transcripts(server, padded, model, **inputs) == [heard]
    (german,) = transcripts(server, read_audio(GERMAN), TEXT_PREFIX=PREFIX.replace("|en|", "|de|"))
    assert german.startswith("Guten Morgen")


def test_a_transcription_leaves_one_line(server, sdk, clip):
    sdk.transcriptions.create(**clip, language="en", extra_headers={"X-Request-Id": "by-route"})
    transcripts(server, opening(), request_id="by-triton")
    route, triton = logged(server, "by-route"), logged(server, "by-triton")
    assert summary(route)[:3] == ("POST /v1/audio/transcriptions", 200, "end_id")
    assert summary(triton) == ("whisper_bls", "OK", *summary(route)[2:])
    assert route["audio_seconds"] == triton["audio_seconds"] == round(len(opening()) / 16000, 2)
    assert route["output_tokens"] > 0 and '"id": "by-route"' in server.log()


@pytest.mark.parametrize("width", [1, 3])
def test_each_streamed_response_holds_the_whole_text_so_far(server, width):
    texts = transcripts(server, opening(), stream=True, beam_width=width)
    assert [texts[-1]] == transcripts(server, opening(), beam_width=width)
    assert len(set(texts)) > 1 and all(texts[-1].startswith(text) for text in texts)


def test_a_long_recording_is_the_same_on_every_entry_point(server, sdk):
    with TALK.open("rb") as file:
        *deltas, done = sdk.transcriptions.create(model=WHISPER, file=file, stream=True)
    assert len(deltas) == 2 and "".join(each.delta for each in deltas) == done.text
    assert done.text.endswith("good night.")
    assert transcripts(server, read_audio(TALK), TEXT_PREFIX=PREFIX) == [done.text]


def test_the_core_takes_features_as_upstreams_bls_sends_them(server, heard):
    core = EntryPoint(server, "tensorrt_llm", WHISPER)
    inputs = {
        "encoder_input_features": Spectrogram(opening(), 80).window(0),
        "decoder_input_ids": core.tokenizer.encode(PREFIX, add_special_tokens=False),
        "input_lengths": 3000,
        "encoder_output_lengths": 1500,
        "request_output_len": 50,
    }
    assert core.ask(**inputs).texts == [heard]
    shorter = core.ask(**inputs | {"encoder_output_lengths": 400}, return_num_input_tokens=True)
    assert shorter["num_input_tokens"] == 400
    for name, value in (
        ("encoder_output_lengths", 1501),
        ("encoder_input_features", np.zeros((3000, 128))),
    ):
        with pytest.raises(TritonError, match=f"INVALID_ARGUMENT.*{name}"):
            core.ask(**inputs | {name: value})


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({"WAV_LENS": 500_001}, "WAV_LENS is 500001"),
        ({"WAV_LENS": 0}, "no samples"),
        ({"top_k": -5}, "top_k"),
        ({"TEXT_PREFIX": "Hello"}, "TEXT_PREFIX"),
        ({"TEXT_PREFIX": PREFIX.replace("|en|", "|xx|")}, "TEXT_PREFIX"),
        ({"TEXT_PREFIX": f"{PREFIX} Good"}, "TEXT_PREFIX.*past 30 s"),
        ({"model": "whisper_bls_unary", "stream": True}, "stream"),
    ],
)
def test_whisper_bls_refuses_by_name(server, inputs, complaint):
    with pytest.raises(TritonError, match=f"INVALID_ARGUMENT.*{complaint}"):
        transcripts(server, np.zeros(500_000), **inputs)


def test_stop_ends_a_transcript(server):
    point = EntryPoint(server, "whisper_bls", WHISPER)
    call = point.start(WAV=np.tile(as_floats(read_audio(TALK)), 9), stream=True, request_id="talk")
    next(call)
    list(point.start(stop=True, request_id="talk"))
    assert list(call)[-1]["finish_reason"][0] == b"cancelled"


def test_every_response_format(sdk, clip, heard):
    def ask(response_format, **options):
        return sdk.transcriptions.create(**clip, response_format=response_format, **options)

    assert ask("text") == f"{heard}\n"
    verbose = ask("verbose_json", timestamp_granularities=["segment"])
    assert (verbose.language, verbose.duration, words_in(verbose.text)) == ("english", 7.2, OPENING)
    assert [each.id for each in verbose.segments] == [0, 1]
    first, second = verbose.segments
    assert first.start == 0 < first.end <= second.start < second.end <= 7.2
    end, text = f"00:00:{first.end:06.3f}", first.text.strip()
    assert ask("srt").startswith(f"1\n00:00:00,000 --> {end.replace('.', ',')}\n{text}\n\n2\n")
    assert ask("vtt").startswith(f"WEBVTT\n\n00:00:00.000 --> {end}\n{text}\n\n00:")


def test_a_stream_comes_word_by_word(sdk, clip, heard):
    *deltas, done = sdk.transcriptions.create(**clip, language="en", stream=True)
    assert (done.type, done.text) == ("transcript.text.done", heard)
    assert len(deltas) > 3 and "".join(each.delta for each in deltas) == heard


def test_languages_and_translations(sdk):
    german = {"model": WHISPER, "file": GERMAN, "extra_body": {"max_tokens": 12}}
    detected = sdk.transcriptions.create(**german, response_format="verbose_json")
    assert (detected.language, detected.text[:12]) == ("german", "Guten Morgen")
    translated = sdk.translations.create(**german, response_format="verbose_json")
    assert (translated.language, translated.task) == ("english", "translate")
    assert "Guten" not in translated.text


def test_our_fields_come_in_the_form(sdk, clip, heard):
    def ask(**fields):
        return sdk.transcriptions.create(**clip, extra_body=fields).text

    assert not re.search("history|city", ask(bad_words=["history", "city"], beam_width=2))
    assert "history" not in ask(bad_words='["history"]')
    assert "Morning" in ask(embedding_bias_words=[" Morning"], embedding_bias_weights=[5])
    assert ask(stop_words=["welcome"], include_stop_words=True).endswith("welcome")
    guide = '["Good night", "Good morning"]'
    assert ask(guided_decoding_guide_type="choice", guided_decoding_guide=guide) == "Good morning"
    hot = {"temperature": 2, "seed": 1, "max_tokens": 9}
    assert ask(**hot) == ask(**hot) != ask(max_tokens=9)
    assert ask(prompt="hello there, no capitals here") != heard


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"file": b""}, "empty"),
        ({"file": b"no audio at all" * 50}, "damaged"),
        ({"language": "xx"}, "language is 'xx'"),
        ({"response_format": "diarized_json"}, "response_format is"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities is 'word'"),
        ({"response_format": "srt", "stream": True}, "json or text with stream"),
        ({"include": ["logprobs"]}, "include is not supported"),
        ({"extra_body": {"beam_widht": 2}}, "Did you mean beam_width"),
        ({"extra_body": {"beam_width": "two"}}, "beam_width is 'two'"),
        ({"extra_body": {"beam_width": 999}, "stream": True}, "beam_width is 999"),
        ({"extra_body": {"return_log_probs": True}}, "return_log_probs"),
    ],
)
def test_the_routes_refuse_by_name(sdk, clip, changes, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint):
        sdk.transcriptions.create(**clip | changes)


def test_other_bodies_and_routes_are_refused(server):
    def post(route, **body):
        response = urllib3.request("POST", f"{server.openai_url}/{route}", **body)
        return response.status, response.json()["error"]["message"]

    multipart = {"content-type": "multipart/form-data; boundary=x"}
    for body in ({"json": {}}, {"body": b"junk", "headers": multipart}, {"fields": {"f": "1"}}):
        assert post("audio/transcriptions", **body)[0] == 400
    assert "reads audio" in post("completions", json={"prompt": "a"})[1]


def test_a_caller_who_leaves_ends_the_work(server, sdk):
    long = encoded(np.tile(read_audio(TALK), 30))
    before = server.metric('token_type="prompt"')
    with sdk.transcriptions.create(model=WHISPER, file=long, language="en", stream=True) as events:
        next(events)
    wait_until(lambda: server.metric('request_type="active"') == 0)
    assert server.metric('token_type="prompt"') - before < 10 * 1500


def test_the_manuals_examples(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "talk.mp3").write_bytes(encoded(opening(), "mp3", "mp3"))
    for code in blocks("docs/speech.md", "python"):
        aimed = code.replace("http://localhost:9000/v1", server.openai_url)
        exec(aimed.replace("localhost:8001", server.grpc_url), {})
        assert "Good morning, and welcome" in capsys.readouterr().out
    shutil.copy(GERMAN, "ä b.ogg")
    for arguments, expected in (
        (["talk.mp3", "--format=srt", "--beam-width=5"], "1\n00:00:00,000 --> "),
        (["ä b.ogg", "--stop-words=Morgen", "--include-stop-words"], "Guten Morgen\n"),
    ):
        command = [*BEAMWRIGHT, "transcribe", f"--url={server.openai_url}", *arguments]
        assert subprocess.check_output(command, text=True).startswith(expected)
