"""Print the transcript of an audio file, through a running server's OpenAI routes."""

import argparse
import sys
from pathlib import Path

from beamwright.commands import field_flags, routes
from beamwright.media.transcription import SPEECH_FIELDS

_FIELDS = field_flags.offered(SPEECH_FIELDS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="WAV, FLAC, MP3, OGG, M4A or WebM; - reads standard input")
    routes.add_arguments(parser)
    parser.add_argument("--language", metavar="CODE", help="such as de (default: detected)")
    parser.add_argument("--translate", action="store_true", help="into English")
    parser.add_argument("--prompt", metavar="TEXT", help="earlier text, to set names and style")
    parser.add_argument(
        "--format",
        choices=("text", "json", "verbose_json", "srt", "vtt"),
        default="text",
        help="(default: %(default)s)",
    )
    field_flags.add_arguments(parser, _FIELDS)


def run(arguments: argparse.Namespace) -> None:
    from urllib3 import encode_multipart_formdata

    audio = sys.stdin.buffer.read() if arguments.file == "-" else Path(arguments.file).read_bytes()
    values = {name: getattr(arguments, name) for name in ("model", "language", "prompt")}
    values |= {"response_format": arguments.format, **field_flags.values_of(arguments, _FIELDS)}
    parts = [
        (name, str(entry).encode(errors="surrogateescape"))
        for name, value in values.items()
        for entry in (value if isinstance(value, list) else [value])
        if entry is not None
    ]
    body, content_type = encode_multipart_formdata([*parts, ("file", ("audio", audio))])
    route = "audio/translations" if arguments.translate else "audio/transcriptions"
    with routes.call(arguments, route, body, content_type) as response:
        print(response.read().decode().removesuffix("\n"))
