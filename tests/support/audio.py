"""Two recordings that espeak-ng spoke, and audio files in any format."""

import io
from pathlib import Path

import av
import numpy as np

from beamwright.media.audio import SAMPLING_RATE, read_audio

WHISPER = "openai/whisper-tiny"
TALK, GERMAN = (Path(__file__).parents[1] / "media/speech" / f"{n}.ogg" for n in ("talk", "german"))
OPENING = "good morning and welcome to the show today we will talk about the history of the city"


def opening():
    """The talk lasts 44 s. These are its first two sentences."""
    return read_audio(TALK)[: int(7.2 * SAMPLING_RATE)]


def words_in(text):
    return "".join(each for each in text.lower() if each.isalnum() or each == " ").strip()


def encoded(samples, container="wav", codec="pcm_s16le", rate=SAMPLING_RATE, layout="mono"):
    file, frame = io.BytesIO(), av.AudioFrame.from_ndarray(np.int16(samples)[None], layout="mono")
    frame.sample_rate = SAMPLING_RATE
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
