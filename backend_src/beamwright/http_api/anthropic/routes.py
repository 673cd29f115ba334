"""/v1/messages, and its count of tokens."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from beamwright.http_api.anthropic.conversation import conversation_of
from beamwright.http_api.anthropic.schemas import MessagesBody
from beamwright.http_api.anthropic.writer import MessageWriter
from beamwright.http_api.generation.chat_plan import plan_one_reply, prompt_of
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.routing import generate, with_body
from beamwright.http_api.served_model import ServedModel

router = APIRouter(prefix="/v1/messages")


@router.post("")
async def _create(request: Request) -> Response:
    return await generate(request, MessagesBody, message_writer)


@router.post("/count_tokens")
async def _count_tokens(request: Request) -> Response:
    return JSONResponse({"input_tokens": await with_body(request, MessagesBody, _count)})


def message_writer(body: MessagesBody, model: ServedModel) -> MessageWriter:
    keywords = _keywords(body, model)
    return MessageWriter(plan_one_reply(conversation_of(body), model, body.model, keywords))


def _count(body: MessagesBody, model: ServedModel) -> int:
    return len(prompt_of(conversation_of(body), model, _keywords(body, model)))


def _keywords(body: MessagesBody, model: ServedModel) -> Keywords:
    keywords = Keywords.of(body, model.adapter_for(body.model))
    keywords.set_from("stop_sequences", stop_words=body.stop_sequences or None)
    if body.thinking:
        keywords.set_from("thinking", max_reasoning_tokens=body.thinking.budget_tokens)
    return keywords
