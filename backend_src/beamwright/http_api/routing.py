"""What each dialect's routes do with a request."""

from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from beamwright.http_api.bodies import AnyBody, parse_body
from beamwright.http_api.errors import ApiError
from beamwright.http_api.generation.response import GeneratedResponse, ReplyWriter
from beamwright.http_api.limits import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES
from beamwright.http_api.logged_requests import LogEntry
from beamwright.http_api.served_model import ServedModel
from beamwright.triton_backend.adapters.config import ADAPTERS_MODEL, NAMES
from beamwright_client import ClientError

T = TypeVar("T")


async def generate(
    request: Request,
    kind: type[AnyBody],
    make_writer: Callable[[AnyBody, ServedModel], ReplyWriter],
    may_hold_images: bool = True,
) -> Response:
    writer = await with_body(request, kind, make_writer, may_hold_images)
    return GeneratedResponse(request.app.state.backend.client, writer, LogEntry.of(request.scope))


async def with_body(
    request: Request,
    kind: type[AnyBody],
    work: Callable[[AnyBody, ServedModel], T],
    may_hold_images: bool = False,
) -> T:
    """Parsing and `work`, which may tokenize, run off the event loop."""
    model = await current_model(request)
    has_images = model.takes_images and may_hold_images
    raw = await read_body(request, MAX_BODY_BYTES_WITH_IMAGES if has_images else MAX_BODY_BYTES)
    return await run_in_threadpool(lambda: work(parse_body(kind, raw), model))


async def current_model(request: Request) -> ServedModel:
    """The served model, with the adapters that Triton has at this moment."""
    model: ServedModel = await request.app.state.backend.model()
    if not model.has_lora_dir:
        return model
    return replace(model, adapters=await ask_adapters_model(request, action="list"))


async def ask_adapters_model(request: Request, **values: str | bool) -> tuple[str, ...]:
    """Returns the names that are loaded afterwards."""
    inputs = {
        name: np.array([[value]], object if isinstance(value, str) else bool)
        for name, value in values.items()
    }
    try:
        outputs = await request.app.state.backend.client.infer(ADAPTERS_MODEL, inputs)
    except ClientError as error:
        if error.code == "NOT_FOUND":
            raise ApiError(404, error.reason) from None
        raise
    return tuple(name.decode() for name in outputs[NAMES.name].flat)


async def read_body(request: Request, limit: int) -> bytes:
    return b"".join([chunk async for chunk in body_chunks(request, limit)])


async def body_chunks(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    too_large = ApiError(413, f"The body is larger than the limit of {limit} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    size = 0
    try:
        async for chunk in request.stream():
            if (size := size + len(chunk)) > limit:
                raise too_large
            yield chunk
    except ClientDisconnect:
        raise ApiError(400, "The connection closed before the body was whole.") from None
