"""/v1/models, /v1/completions and /v1/chat/completions."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.openai.choices import ChatWriter, CompletionWriter
from beamwright.http_api.openai.plans import chat_plan, completion_plan
from beamwright.http_api.openai.schemas import ChatBody, CompletionBody
from beamwright.http_api.routing import current_model, generate
from beamwright.http_api.served_model import ServedModel

router = APIRouter(prefix="/v1")


@router.get("/models")
async def _list_models(request: Request) -> Response:
    model = await current_model(request)
    return JSONResponse({"object": "list", "data": [_card(name, model) for name in model.names]})


@router.get("/models/{name:path}")
async def _get_model(name: str, request: Request) -> Response:
    model = await current_model(request)
    return JSONResponse(_card(model.adapter_for(name) or model.name, model))


@router.post("/completions")
async def _complete(request: Request) -> Response:
    return await generate(
        request,
        CompletionBody,
        lambda body, model: CompletionWriter(body, completion_plan(body, model)),
        may_hold_images=False,
    )


@router.post("/chat/completions")
async def _chat(request: Request) -> Response:
    return await generate(
        request, ChatBody, lambda body, model: ChatWriter(body, chat_plan(body, model))
    )


def _card(name: str, model: ServedModel) -> JsonObject:
    return {"id": name, "object": "model", "created": model.created, "owned_by": "beamwright"}
