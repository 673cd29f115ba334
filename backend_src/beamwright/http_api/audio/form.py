"""The multipart form of a request for a transcript. Every value in it comes as text."""

from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import IO, Any

from pydantic_core import from_json
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from beamwright.errors import InvalidRequestError
from beamwright.fields import FIELDS_BY_SPELLING, LIST, SCALAR, keywords_from, nearest_field
from beamwright.http_api.audio.formats import FORMATS, TIMED_FORMATS
from beamwright.http_api.errors import ApiError
from beamwright.limits import MAX_WORDS

_OWN_NAMES = ("file", "model", "language", "prompt", "response_format", "timestamp_granularities")
_MOST_PARTS = 8 * MAX_WORDS

_refusal = InvalidRequestError.for_field


@dataclass(frozen=True, kw_only=True)
class AudioForm:
    file: IO[bytes]
    model: str | None
    language: str | None
    prompt: str
    response_format: str
    fields: dict[str, Any]
    """Keywords of `SamplingConfig`."""


async def read_parts(request: Request, body: AsyncGenerator[bytes, None]) -> FormData:
    """The caller closes it, since a large file is kept on disk."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise ApiError(400, "The body must be multipart/form-data, with the audio as its file.")
    try:
        parser = MultiPartParser(request.headers, body, max_files=1, max_fields=_MOST_PARTS)
        return await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise ApiError(400, f"The form cannot be read: {error}") from None


def parse_form(parts: FormData) -> AudioForm:
    if not isinstance(file := parts.get("file"), UploadFile):
        raise ApiError(400, "file is required, as an uploaded file.", param="file")
    texts: dict[str, list[str]] = {}
    for key, value in parts.multi_items():
        if isinstance(value, str):
            texts.setdefault(key.removesuffix("[]"), []).append(value)
    known = *_OWN_NAMES, *FIELDS_BY_SPELLING
    if unknown := texts.keys() - known:
        name = min(unknown)[:64]
        near = nearest_field(name, known, 0.7)
        hint = f" Did you mean {near}?" if near and name != "n" else ""
        raise ApiError(400, f"{name} is not supported.{hint}", param=name)
    units = texts.pop("timestamp_granularities", ())
    own = {name: _single(name, texts.pop(name)) for name in _OWN_NAMES if name in texts}
    form = AudioForm(
        file=file.file,
        model=own.get("model"),
        language=own.get("language"),
        prompt=own.get("prompt", ""),
        response_format=own.get("response_format", "json"),
        fields=keywords_from({name: _value(name, each) for name, each in texts.items()}),
    )
    if form.response_format not in FORMATS:
        raise _refusal("response_format", form.response_format, f"one of {', '.join(FORMATS)}")
    if finer := set(units) - {"segment"}:
        raise _refusal("timestamp_granularities", min(finer), "segment")
    is_timed = form.response_format in TIMED_FORMATS
    if units and not is_timed:
        allowed = "verbose_json with timestamp_granularities"
        raise _refusal("response_format", form.response_format, allowed)
    if form.fields.get("stream") and is_timed:
        raise _refusal("response_format", form.response_format, "json or text with stream")
    return form


def _single(name: str, texts: list[str]) -> str:
    if len(set(texts)) > 1:
        raise _refusal(name, texts, "one value")
    return texts[0]


def _value(name: str, texts: list[str]) -> Any:
    """A list comes as a part for each entry, or as one part of JSON."""
    field = FIELDS_BY_SPELLING[name]
    is_json = field.wire_type != "STRING" or (field.dims == LIST and texts[0].startswith('["'))
    values = list(_from_json(name, texts)) if is_json else texts
    if field.dims == SCALAR:
        _single(name, texts)
        return values[0]
    is_whole = len(values) == 1 and (isinstance(values[0], list) or field.dims != LIST)
    return values[0] if is_whole else values


def _from_json(name: str, texts: list[str]) -> Iterator[Any]:
    for text in texts:
        try:
            yield from_json(text.lower() if text.isalpha() else text, allow_inf_nan=False)
        except ValueError:
            raise _refusal(name, text, "a number, true, false or a JSON list") from None
