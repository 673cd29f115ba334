"""/v1/responses."""

from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.errors import ApiError
from beamwright.http_api.generation.chat_plan import plan_one_reply
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.generation.response import json_response
from beamwright.http_api.responses.conversation import conversation_of
from beamwright.http_api.responses.schemas import ResponsesBody
from beamwright.http_api.responses.store import ResponseStore
from beamwright.http_api.responses.writer import ResponseWriter
from beamwright.http_api.routing import generate
from beamwright.http_api.served_model import ServedModel

router = APIRouter(prefix="/v1/responses")


@router.post("")
async def _create(request: Request) -> Response:
    store = request.app.state.responses
    return await generate(request, ResponsesBody, partial(response_writer, store=store))


@router.get("/{response_id}")
async def _retrieve(response_id: str, request: Request) -> Response:
    for name, value in request.query_params.items():
        if (name, value) != ("stream", "false"):
            raise ApiError(400, f"{name[:64]} is not supported: a stored response comes whole.")
    return json_response(request.app.state.responses.get(response_id))


@router.delete("/{response_id}")
async def _delete(response_id: str, request: Request) -> Response:
    request.app.state.responses.delete(response_id)
    return JSONResponse({"id": response_id, "object": "response", "deleted": True})


def response_writer(
    body: ResponsesBody, model: ServedModel, store: ResponseStore
) -> ResponseWriter:
    keywords = Keywords.of(body, model.adapter_for(body.model))
    keywords.set_from("max_output_tokens", max_tokens=body.max_output_tokens)
    history = store.history_of(body)

    def keep(document: JsonObject) -> None:
        if body.store:
            store.put(document, history)

    plan = plan_one_reply(conversation_of(body, history), model, body.model, keywords)
    return ResponseWriter(body, plan, keep)
