"""/v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import iterate_in_threadpool, run_in_threadpool
from starlette.types import Receive, Scope, Send

from beamwright.errors import InvalidRequestError
from beamwright.http_api import limits
from beamwright.http_api.audio.form import AudioForm, parse_form, read_parts
from beamwright.http_api.audio.formats import TIMED_FORMATS, finish_reason, render
from beamwright.http_api.errors import ApiError
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.generation.response import (
    DONE_EVENT,
    WhileConnected,
    data_event,
    send_events,
)
from beamwright.http_api.generation.tallies import tallied_results
from beamwright.http_api.logged_requests import LogEntry
from beamwright.http_api.routing import body_chunks, current_model
from beamwright.http_api.served_model import ServedModel
from beamwright.media.audio import read_audio
from beamwright.media.transcription import EXACT_FEATURES, TranscriptionJob
from beamwright.models.whisper import Whisper
from beamwright.outputs import Transcription
from beamwright_client import AsyncClient

router = APIRouter(prefix="/v1/audio")

_decoding = asyncio.Semaphore(2)
_open_jobs: set[TranscriptionJob] = set()


@router.post("/transcriptions")
async def _transcribe(request: Request) -> Response:
    return await _reply(request, "transcribe")


@router.post("/translations")
async def _translate(request: Request) -> Response:
    return await _reply(request, "translate")


async def _reply(request: Request, task: str) -> Response:
    backend = request.app.state.backend
    model = await current_model(request)
    if (whisper := model.whisper) is None:
        raise InvalidRequestError(f"{model.name} is not a Whisper model, so it takes no audio.")
    parts = await read_parts(request, body_chunks(request, limits.MAX_AUDIO_BYTES))
    try:
        form = parse_form(parts)
        fields = _with_defaults(form, model)
        async with _decoding:
            job = await run_in_threadpool(_start_job, whisper, form, task, fields)
    finally:
        await parts.close()

    details = {"task": task, "temperature": fields.get("temperature", 0)}

    def finish(result: Transcription) -> Response:
        spoken = whisper.languages.get(result.language or "", "english")
        language = "english" if task == "translate" else spoken
        return render(result, form.response_format, details | {"language": language})

    texts = _run(job, backend.client, model.entry_point, LogEntry.of(request.scope))
    return _TranscribedResponse(job, texts, finish)


class _TranscribedResponse(WhileConnected):
    def __init__(
        self,
        job: TranscriptionJob,
        texts: AsyncGenerator[str, None],
        finish: Callable[[Transcription], Response],
    ) -> None:
        super().__init__()
        self._job, self._texts, self._finish = job, texts, finish

    async def _reply(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _counted(job := self._job):
            async with aclosing(self._texts) as texts:
                if job.is_streamed:
                    # Until the first text, an error can still have its own HTTP status.
                    first = await anext(texts, "")
                    await send_events(_events(job, first, texts, LogEntry.of(scope)), send)
                    return
                async for _ in texts:
                    pass
        await self._finish(job.result())(scope, receive, send)


def _with_defaults(form: AudioForm, model: ServedModel) -> dict[str, Any]:
    """OpenAI's, where any temperature above 0 samples."""
    fields = Keywords({"length_penalty": 1, "include_stop_words": False, **form.fields})
    if fields.get("temperature"):
        fields.setdefault("top_p", 1)
    fields.set_from("model", lora_name=model.adapter_for(form.model))
    return fields


def _start_job(
    whisper: Whisper, form: AudioForm, task: str, fields: dict[str, Any]
) -> TranscriptionJob:
    is_timed, samples = form.response_format in TIMED_FORMATS, read_audio(form.file)
    return TranscriptionJob(
        whisper,
        samples,
        fields,
        language=form.language,
        task=task,
        prompt=form.prompt,
        timestamps=is_timed,
    )


@contextmanager
def _counted(job: TranscriptionJob) -> Iterator[None]:
    """A small file can hold hours of samples, which stay in memory until its transcript ends."""
    if sum(each.duration for each in _open_jobs) + job.duration > limits.MAX_OPEN_AUDIO_SECONDS:
        hours = limits.MAX_OPEN_AUDIO_SECONDS / 3600
        raise ApiError(429, f"The open requests would hold more than {hours:g} hours of audio.")
    _open_jobs.add(job)
    try:
        yield
    finally:
        _open_jobs.remove(job)


async def _run(
    job: TranscriptionJob, client: AsyncClient, core: str, log_entry: LogEntry
) -> AsyncGenerator[str, None]:
    """Yields the text as it becomes final."""
    log_entry.tally.audio_seconds = job.duration
    async for call in iterate_in_threadpool(job.calls()):
        arguments = {"model": core, EXACT_FEATURES: call.features, **call.fields}
        stream = call.stream and await client.can_stream(core)
        results = tallied_results(client, call.token_ids, arguments, log_entry, stream=stream)
        async with aclosing(results):
            async for result in results:
                if text := job.take(result):
                    yield text
    log_entry.tally.finish_reasons = [job.result().finish_reason]
    if job.result().finish_reason == "cancelled":
        raise ApiError.cut_short()


async def _events(
    job: TranscriptionJob, first: str, rest: AsyncIterator[str], log_entry: LogEntry
) -> AsyncIterator[bytes]:
    try:
        yield data_event({"type": "transcript.text.delta", "delta": first})
        async for text in rest:
            yield data_event({"type": "transcript.text.delta", "delta": text})
        result = job.result()
        done = {"text": result.text, "finish_reason": finish_reason(result)}
        yield data_event({"type": "transcript.text.done", **done})
    except Exception as error:
        yield data_event(log_entry.failed(error).body)
    yield DONE_EVENT
