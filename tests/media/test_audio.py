import io
import socket
import sys
import wave

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from beamwright.errors import ConfigError, InvalidRequestError
from beamwright.media import audio
from beamwright.media.audio import as_floats, check_samples, read_audio
from beamwright.media.spectrogram import Spectrogram
from tests.support.audio import TALK, encoded, opening


def test_a_plain_wav_is_read_exactly_whatever_its_name(tmp_path):
    (path := tmp_path / "concat:é|%d.mp3").write_bytes(encoded(samples := opening()))
    assert np.array_equal(read_audio(path), samples)
    assert np.array_equal(read_audio(str(path)), samples)


def test_without_the_extra_only_samples_at_16_khz_are_taken(monkeypatch):
    file, samples = io.BytesIO(encoded(opening())), opening()
    monkeypatch.setitem(sys.modules, "av", None)
    assert np.array_equal(check_samples("audio", samples), samples)
    with pytest.raises(ConfigError, match="pip install av"):
        read_audio(file)
    with pytest.raises(ConfigError, match="pip install av"):
        check_samples("audio", samples, 8000)


def test_two_equal_channels_are_as_loud_as_one():
    mono, file = opening(), io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, 16000, 0, "NONE", ""))
        writer.writeframes(mono.repeat(2).tobytes())
    assert np.abs(read_audio(io.BytesIO(file.getvalue())) - mono).max() <= 1


def test_samples_at_another_rate_are_resampled():
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    resampled = as_floats(check_samples("audio", tone(44100), 44100))
    np.testing.assert_allclose(resampled[100:-100], tone(16000)[100:-100], atol=2e-3)


@pytest.mark.parametrize(
    ("samples", "complaint"),
    [([], "no samples"), ([[0.0]], "one channel"), ([1, 2], "int64"), ([np.nan], "not finite")],
)
def test_bad_samples_are_refused(samples, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        check_samples("audio", samples)


def test_bad_files_are_refused(tmp_path):
    m4a = encoded(opening(), "mp4", "aac")
    (path := tmp_path / "empty.wav").touch()
    files = [b"", b"just some text\n" * 99, m4a[: len(m4a) // 2], encoded(opening())[:44]]
    for file in (path, *map(io.BytesIO, files)):
        with pytest.raises(InvalidRequestError, match="empty"):
            read_audio(file)


def test_padded_and_joined_files_are_read_whole():
    first, second = (encoded(opening(), "mp3", "mp3", rate) for rate in (16000, 44100))
    for data, seconds in ((first + bytes(4096), 7), (first * 2, 14), (first + second, 14)):
        assert len(read_audio(io.BytesIO(data))) // 16000 == seconds


@pytest.mark.parametrize("kind", [("flac", "flac"), ("webm", "libopus"), ("ogg", "libopus")])
def test_a_file_that_lost_its_middle_is_refused(kind):
    data = encoded(opening(), *kind)
    with pytest.raises(InvalidRequestError, match=r"says that it lasts 7\.2 s"):
        read_audio(io.BytesIO(data[: len(data) // 3] + data[len(data) // 2 :]))


def test_any_damage_gives_samples_or_a_refusal():
    generator, short = np.random.default_rng(0), opening()[:8000]
    kinds = ("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "mp3"), ("webm", "libopus")
    outcomes = set()
    for data in [encoded(short, *kind) for kind in (*kinds, ("mp4", "aac"))] * 20:
        damaged = np.frombuffer(data, np.uint8).copy()
        damaged[generator.integers(min(len(data), 600), size=4)] = generator.integers(256, size=4)
        try:
            outcomes.add(read_audio(io.BytesIO(damaged)).dtype)
        except InvalidRequestError:
            outcomes.add("refused")
    assert outcomes == {np.dtype(np.int16), "refused"}


def test_a_playlist_opens_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(encoded(opening()))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"
        for playlist in (
            "ffconcat version 1.0\nfile own.wav\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{url}\n#EXT-X-ENDLIST\n",
        ):
            with pytest.raises(InvalidRequestError, match="not WAV"):
                read_audio(io.BytesIO(playlist.encode()))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_limit_counts_what_is_decoded(monkeypatch):
    silence = encoded(np.zeros(16000 * 11), "flac", "flac")
    monkeypatch.setattr(audio, "MAX_AUDIO_SECONDS", 10)
    assert len(silence) < 20_000
    with pytest.raises(InvalidRequestError, match="longer than the limit of 10 s"):
        read_audio(io.BytesIO(silence))


@pytest.mark.parametrize(("seconds", "mels"), [(0.001, 80), (7.2, 128), (44, 80)])
def test_the_spectrogram_equals_transformers(seconds, mels):
    samples = read_audio(TALK)[: int(seconds * 16000)]
    whole = {"truncation": False, "padding": "longest"} if seconds > 30 else {}
    extractor = WhisperFeatureExtractor(mels)
    expected = extractor(as_floats(samples), sampling_rate=16000, **whole).input_features[0].T
    for start in (0, 2950) if whole else (0,):
        part, window = expected[start : start + 3000], Spectrogram(samples, mels).window(start)
        np.testing.assert_allclose(window[: len(part)], part, atol=2e-4)
        assert window.shape == (3000, mels) and not window[len(part) :].any()
