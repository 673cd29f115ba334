"""vLLM's routes that load and unload LoRA adapters."""

from typing import Literal, TypeVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from beamwright.errors import InvalidRequestError
from beamwright.http_api.bodies import Schema, parse_body
from beamwright.http_api.limits import MAX_ADAPTER_BODY_BYTES
from beamwright.http_api.routing import ask_adapters_model, read_body
from beamwright.http_api.served_model import ServedModel

router = APIRouter(prefix="/v1")


class _Body(Schema):
    lora_name: str


class LoadBody(_Body):
    lora_path: str
    load_inplace: bool = False
    is_3d_lora_weight: Literal[False] = False


class UnloadBody(_Body):
    inert_keys = ("lora_int_id",)  # vLLM too goes by the name alone.


Body = TypeVar("Body", bound=_Body)


@router.post("/load_lora_adapter")
async def _load(request: Request) -> Response:
    body = await _read(request, LoadBody)
    values = body.model_dump(exclude={"is_3d_lora_weight"})
    await ask_adapters_model(request, action="load", **values)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


@router.post("/unload_lora_adapter")
async def _unload(request: Request) -> Response:
    body = await _read(request, UnloadBody)
    await ask_adapters_model(request, action="unload", lora_name=body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


async def _read(request: Request, kind: type[Body]) -> Body:
    model: ServedModel = await request.app.state.backend.model()
    if not model.has_lora_dir:
        raise InvalidRequestError(
            "Adapters load and unload only on a server that was started with --lora-dir."
        )
    body = parse_body(kind, await read_body(request, MAX_ADAPTER_BODY_BYTES))
    if body.lora_name == model.name:
        raise InvalidRequestError(f"lora_name is {model.name!r}, which names the base model.")
    return body
