"""From an audio file, or from samples, to what Whisper hears: one channel at 16 kHz."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter
from typing import IO, Any

import numpy as np

from beamwright.errors import InvalidRequestError
from beamwright.extras import import_extra
from beamwright.field_checks import integer
from beamwright.media.limits import MAX_AUDIO_SECONDS

SAMPLING_RATE = 16_000
AudioFile = str | os.PathLike[str] | IO[bytes]

_FORMATS = "wav,w64,flac,mp3,ogg,mov,aac,matroska,aiff,mpeg"
"""FFmpeg also reads playlists, which would make it open other files and URLs."""
_LENGTH_IS_GUESSED = ("wav", "w64", "mp3", "aac", "mpeg")
"""FFmpeg may work theirs out from the file's size."""
_MOST_REJECTED_PACKETS = 20
_MOST_LOST_SECONDS = 0.5
_RATE = integer(1000, 768_000)


def read_audio(file: AudioFile) -> np.ndarray:
    """int16 samples. The contents say what format it is, never the name."""
    av = _ffmpeg()
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return read_audio(opened)
    try:
        options = {"format_whitelist": _FORMATS}
        with av.open(_Nameless(file), "r", options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise InvalidRequestError("The file has no audio track.")
            return _resampled(_decoded(container))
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
    av = _ffmpeg()
    frame = av.AudioFrame.from_ndarray(as_floats(samples)[None], format="flt", layout="mono")
    frame.sample_rate = rate
    return _resampled([frame])


def as_floats(samples: np.ndarray) -> np.ndarray:
    return samples.astype(np.float32) / (2**15 if samples.dtype == np.int16 else 1)


def _ffmpeg() -> Any:
    return import_extra("av", "Reading an audio file, or samples that are not at 16 kHz,")


class _Nameless:
    """FFmpeg would take a hint from the file's name."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def _decoded(container: Any) -> Iterator[Any]:
    """Decoders also reject harmless packets, such as padding or a joined file's tags."""
    av = _ffmpeg()
    stream, seconds, num_rejected = container.streams.audio[0], 0.0, 0
    for packet in container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames, num_rejected = [], num_rejected + 1
            if num_rejected > _MOST_REJECTED_PACKETS:
                raise
        for frame in frames:
            # Before resampling, which can multiply a frame's size.
            _check_length(seconds := seconds + frame.samples / frame.sample_rate)
            yield frame
    if seconds + _MOST_LOST_SECONDS < (declared := _declared_seconds(container, stream)):
        raise InvalidRequestError(
            f"The audio file is damaged or cut short: it says that it lasts {declared:.1f} s, "
            f"but holds {seconds:.1f} s."
        )


def _declared_seconds(container: Any, stream: Any) -> float:
    """0 if it is not known."""
    if container.format.name in _LENGTH_IS_GUESSED:
        return 0
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0


def _resampled(frames: Iterable[Any]) -> np.ndarray:
    av = _ffmpeg()
    parts = []
    for _, alike in groupby(frames, attrgetter("sample_rate", "layout.name", "format.name")):
        resampler = av.AudioResampler("s16", "mono", SAMPLING_RATE)
        for frame in chain(alike, [None]):
            parts += [part.to_ndarray()[0] for part in resampler.resample(frame)]
    _check_length(sum(map(len, parts)) / SAMPLING_RATE)
    return np.concatenate(parts)


def _check_length(seconds: float) -> None:
    if not seconds:
        raise InvalidRequestError("The audio is empty: it has no samples.")
    if seconds > MAX_AUDIO_SECONDS:
        raise InvalidRequestError(f"The audio is longer than the limit of {MAX_AUDIO_SECONDS} s.")
