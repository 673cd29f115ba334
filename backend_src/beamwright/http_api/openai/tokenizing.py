"""vLLM's routes that tell a prompt's tokens, by which routers find a replica that has them."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from beamwright.errors import InvalidRequestError
from beamwright.field_checks import INT32_MAX, check_token_ids
from beamwright.http_api.bodies import FEW_MESSAGES, Schema
from beamwright.http_api.generation.chat_plan import prompt_of
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.generation.response import json_response
from beamwright.http_api.openai.conversation import prompt_conversation
from beamwright.http_api.openai.plans import chat_plan, completion_plan
from beamwright.http_api.openai.schemas import ChatBody, ChatPrompt, CompletionBody, Message
from beamwright.http_api.routing import with_body
from beamwright.http_api.served_model import ServedModel
from beamwright.limits import MAX_PROMPT_BYTES

router = APIRouter()


class TokenizeBody(ChatPrompt):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], FEW_MESSAGES] = Field(default=[])
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Schema):
    model: str | None = None
    tokens: list[Annotated[int, Field(ge=0, le=INT32_MAX)]] = Field(
        max_length=MAX_PROMPT_BYTES, fail_fast=True
    )


@router.post("/tokenize")
async def _tokenize(request: Request) -> Response:
    return await with_body(request, TokenizeBody, _tokens)


@router.post("/detokenize")
async def _detokenize(request: Request) -> Response:
    return await with_body(request, DetokenizeBody, _text)


@router.post("/v1/completions/render")
async def _render_completion(request: Request) -> Response:
    plan = await with_body(request, CompletionBody, completion_plan)
    return json_response([{"token_ids": prompt} for prompt in plan.prompts])


@router.post("/v1/chat/completions/render")
async def _render_chat(request: Request) -> Response:
    plan = await with_body(request, ChatBody, chat_plan, may_hold_images=True)
    return json_response({"token_ids": plan.prompts[0]})


def _tokens(body: TokenizeBody, model: ServedModel) -> Response:
    model.adapter_for(body.model)
    if body.prompt is None:
        if not body.messages:
            raise InvalidRequestError("Give prompt or messages.")
        keywords = Keywords(add_special_tokens=bool(body.add_special_tokens))
        token_ids = prompt_of(prompt_conversation(body), model, keywords)
    elif of_chats := body.model_fields_set & ChatPrompt.model_fields.keys():
        raise InvalidRequestError(f"Give prompt or {min(of_chats)}, not both.")
    else:
        token_ids = model.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
    names = model.tokenizer.pretrained.convert_ids_to_tokens
    return json_response(
        {
            "count": len(token_ids),
            "max_model_len": model.max_seq_len,
            "tokens": token_ids,
            "token_strs": names(token_ids) if body.return_token_strs else None,
        }
    )


def _text(body: DetokenizeBody, model: ServedModel) -> Response:
    model.adapter_for(body.model)
    check_token_ids("tokens", body.tokens, len(model.tokenizer))
    return json_response({"prompt": model.tokenizer.decode(body.tokens, skip_special_tokens=False)})
