"""A body of /v1/responses as a conversation."""

from collections.abc import Sequence
from dataclasses import replace

from beamwright.errors import InvalidRequestError
from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat import conversation as chat
from beamwright.http_api.responses import schemas


def conversation_of(
    body: schemas.ResponsesBody, items: Sequence[schemas.Item]
) -> chat.Conversation:
    messages = [chat.Message("system", [body.instructions])] if body.instructions else []
    messages += _messages(items)
    if not messages:
        raise InvalidRequestError("input is empty, and there are no instructions.")
    effort = body.reasoning.effort
    return chat.Conversation(
        messages=messages,
        tools=[chat.Tool(t.name, t.description, t.parameters, t.strict) for t in body.tools],
        choice=_choice(body),
        answer_format=_answer_format(body.text.format),
        variables=body.chat_template_kwargs,
        effort=None if effort == "none" else effort,
        thinks=effort != "none" if effort else None,
    )


def _messages(items: Sequence[schemas.Item]) -> list[chat.Message]:
    """Reasoning, text and calls that follow each other, in that order, are one turn."""
    messages: list[chat.Message] = []
    calls: list[chat.Call] = []
    for item in items:
        last = messages[-1] if messages and messages[-1].role == "assistant" else None
        if isinstance(item, schemas.CallItem):
            if not (last and last.calls):
                calls = []
                turn = messages.pop() if last else chat.Message("assistant")
                messages.append(replace(turn, calls=calls))
            calls.append(chat.Call(item.call_id, item.name, item.arguments))
        elif isinstance(item, schemas.ResultItem):
            content = _content(item.output)
            messages.append(chat.Message("tool", content, call_id=item.call_id, name=item.name))
        elif isinstance(item, schemas.ReasoningItem):
            text = "\n".join(part.text for part in item.content or item.summary)
            if reasoning := text or item.encrypted_content:
                messages.append(chat.Message("assistant", reasoning=reasoning))
        elif item.role == "assistant" and last and not last.content:
            messages[-1] = replace(last, content=_content(item.content))
        else:
            messages.append(chat.Message(item.role, _content(item.content)))
    return messages


def _content(parts: schemas.Content) -> list[str | chat.Image]:
    return [chat.Image(p.image_url) if isinstance(p, schemas.ImagePart) else p.text for p in parts]


def _choice(body: schemas.ResponsesBody) -> chat.ToolChoice:
    choice = body.tool_choice
    if isinstance(choice, schemas.NamedTool):
        return chat.ToolChoice("required", {choice.name}, parallel=False)
    names = None if choice.tools is None else {tool.name for tool in choice.tools}
    return chat.ToolChoice(choice.mode, names, body.parallel_tool_calls)


def _answer_format(given: schemas.PlainFormat | schemas.SchemaFormat) -> JsonObject | None:
    if isinstance(given, schemas.SchemaFormat):
        return chat.schema_format(given.definition)
    return chat.schema_format(None) if given.type == "json_object" else None
