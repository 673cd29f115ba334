"""From an audio file, or from samples, to what Whisper hears: one channel at 16 kHz."""

import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from beamwright.errors import InvalidRequestError
from beamwright.field_checks import integer
from beamwright.media.limits import MAX_AUDIO_SECONDS

SAMPLING_RATE = 16_000
AudioFile = str | os.PathLike[str] | IO[bytes]

_FORMATS = "wav,w64,flac,mp3,ogg,mov,aac,matroska,aiff,mpeg"
"""FFmpeg also reads playlists, which would make it open other files and URLs."""
_RATE = integer(1000, 768_000)


def read_audio(file: AudioFile) -> np.ndarray:
    """int16 samples. The contents say what format it is, never the name."""
    import av

    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return read_audio(opened)
    try:
        options = {"format_whitelist": _FORMATS}
        with av.open(_Nameless(file), "r", options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InvalidRequestError("The file has no audio track.")
            return _resampled(container.decode(audio=0))
    except InvalidRequestError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        raise InvalidRequestError(
            "The audio file is empty, damaged, or not WAV, FLAC, MP3, OGG, M4A or WebM: "
            f"{getattr(error, 'strerror', None) or error}."
        ) from None


def check_samples(name: str, given: Any, sampling_rate: int = SAMPLING_RATE) -> np.ndarray:
    """Floats from -1 to 1, or int16, at `SAMPLING_RATE`."""
    samples, rate = np.asarray(given), _RATE("sampling_rate", sampling_rate)
    if samples.ndim != 1 or not (samples.dtype.kind == "f" or samples.dtype == np.int16):
        raise InvalidRequestError(
            f"{name} is {samples.dtype} of shape {list(samples.shape)}, but must be one channel "
            "of floats or int16."
        )
    _check_length(len(samples) / rate)
    if not np.isfinite(samples).all():
        raise InvalidRequestError(f"{name} holds a sample that is not finite.")
    if rate == SAMPLING_RATE:
        return samples
    import av

    frame = av.AudioFrame.from_ndarray(as_floats(samples)[None], format="flt", layout="mono")
    frame.sample_rate = rate
    return _resampled([frame])


def as_floats(samples: np.ndarray) -> np.ndarray:
    return samples.astype(np.float32) / (2**15 if samples.dtype == np.int16 else 1)


class _Nameless:
    """FFmpeg would take a hint from the file's name."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def _resampled(frames: Iterable[Any]) -> np.ndarray:
    import av

    resampler = av.AudioResampler("s16", "mono", SAMPLING_RATE)
    parts = [part.to_ndarray()[0] for each in _counted(frames) for part in resampler.resample(each)]
    _check_length(sum(map(len, parts)) / SAMPLING_RATE)
    return np.concatenate(parts)


def _counted(frames: Iterable[Any]) -> Iterator[Any]:
    """Before resampling, which can multiply a frame's size. The last is None, which flushes."""
    seconds = 0.0
    for frame in frames:
        _check_length(seconds := seconds + frame.samples / frame.sample_rate)
        yield frame
    yield None


def _check_length(seconds: float) -> None:
    if not seconds:
        raise InvalidRequestError("The audio is empty: it has no samples.")
    if seconds > MAX_AUDIO_SECONDS:
        raise InvalidRequestError(f"The audio is longer than the limit of {MAX_AUDIO_SECONDS} s.")
