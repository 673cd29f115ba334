"""A transcript in each `response_format`."""

import html
import math
import zlib
from collections.abc import Iterator
from typing import Any

from starlette.responses import JSONResponse, PlainTextResponse, Response

from beamwright.outputs import Segment, Transcription

TIMED_FORMATS = ("verbose_json", "srt", "vtt")
FORMATS = ("json", "text", *TIMED_FORMATS)


def render(result: Transcription, response_format: str, details: dict[str, Any]) -> Response:
    """`details` has what only the request knows: the task, the language's name, the temperature."""
    segments = result.segments or []
    usage = {"type": "duration", "seconds": math.ceil(result.duration)}
    document: dict[str, Any] = {
        "text": result.text,
        "finish_reason": finish_reason(result),
        "usage": usage,
    }
    match response_format:
        case "text":
            return PlainTextResponse(f"{result.text}\n")
        case "srt":
            cues = enumerate(_cues(segments, ","), 1)
            return PlainTextResponse(
                "".join(f"{n}\n{span}\n{text}\n\n" for n, (span, text) in cues)
            )
        case "vtt":
            lines = (
                f"{span}\n{html.escape(text, False)}\n\n" for span, text in _cues(segments, ".")
            )
            return Response("WEBVTT\n\n" + "".join(lines), media_type="text/vtt")
        case "verbose_json":
            own = {name: details[name] for name in ("task", "language")}
            described = [_describe(*each, details["temperature"]) for each in enumerate(segments)]
            document |= own | {"duration": result.duration, "segments": described}
    return JSONResponse(document)


def finish_reason(result: Transcription) -> str:
    return "length" if result.finish_reason == "length" else "stop"


def _describe(index: int, segment: Segment, temperature: float) -> dict[str, Any]:
    spelt = segment.text.encode()
    return {
        "id": index,
        "seek": segment.seek,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": segment.token_ids,
        "temperature": temperature,
        "avg_logprob": segment.avg_log_prob,
        "compression_ratio": len(spelt) / len(zlib.compress(spelt)),
        "no_speech_prob": segment.no_speech_prob,
    }


def _cues(segments: list[Segment], decimal_mark: str) -> Iterator[tuple[str, str]]:
    """A blank line in a text would end its cue, and an arrow would start another."""
    for segment in segments:
        span = " --> ".join(_clock(each, decimal_mark) for each in (segment.start, segment.end))
        yield span, " ".join(segment.text.split()).replace("-->", "- ->")


def _clock(seconds: float, decimal_mark: str) -> str:
    minutes, millis = divmod(round(1000 * seconds), 60_000)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{millis // 1000:02}{decimal_mark}{millis % 1000:03}"
