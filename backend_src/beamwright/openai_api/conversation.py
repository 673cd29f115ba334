"""OpenAI's messages and tools, as the plain data that chat templates read."""

import json
from collections.abc import Collection, Sequence

from pydantic_core import from_json

from beamwright.errors import InvalidRequestError
from beamwright.openai_api.schemas import ContentPart, JsonObject, Message, Tool, ToolCall
from beamwright.openai_api.tool_calls import write_call


def template_messages(
    messages: Sequence[Message], known_words: Collection[str]
) -> list[JsonObject]:
    """What a template has no word for is put in terms it has, since it would be dropped."""
    converted = [_convert(message) for message in messages]
    for message in converted:
        if message["role"] == "developer" and "developer" not in known_words:
            message["role"] = "system"
    return converted if "tool_calls" in known_words else _with_calls_as_text(converted)


def template_tools(tools: Sequence[Tool]) -> list[JsonObject]:
    return [tool.model_dump(exclude_none=True) for tool in tools]


def with_tools_as_text(messages: list[JsonObject], tools: list[JsonObject]) -> list[JsonObject]:
    """Lists the tools in the first message: not every template takes a system message."""
    lines = [
        "You can call these functions:",
        *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        "",
        messages[0]["content"],
    ]
    return [{**messages[0], "content": "\n".join(lines)}, *messages[1:]]


def _convert(message: Message) -> JsonObject:
    converted = message.model_dump(
        include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True
    )
    converted["content"] = _content(message.content) or message.refusal or ""
    if message.tool_calls:
        converted["tool_calls"] = [_convert_call(call) for call in message.tool_calls]
    return converted


def _content(parts: Sequence[ContentPart]) -> str:
    return "\n".join(part.text for part in parts)


def _convert_call(call: ToolCall) -> JsonObject:
    # OpenAI sends arguments as JSON text. Templates expect the object, and would quote a text.
    try:
        arguments = from_json(call.function.arguments or "{}")
    except ValueError as error:
        raise InvalidRequestError(
            f"messages holds a tool call whose arguments are not JSON: {error}."
        ) from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _with_calls_as_text(messages: list[JsonObject]) -> list[JsonObject]:
    turns: list[tuple[JsonObject, list[str]]] = []
    after_result = False
    for message in messages:
        calls = [write_call(**call["function"]) for call in message.pop("tool_calls", ())]
        texts = [message["content"], *calls]
        is_result = message["role"] == "tool"
        if is_result:
            message, texts = {"role": "user"}, ["<tool_response>", *texts, "</tool_response>"]
        # Some templates insist that turns alternate, so what follows a result joins its turn.
        if after_result and message["role"] == "user":
            turns[-1][1].extend(texts)
        else:
            turns.append((message, texts))
        after_result = is_result
    return [{**message, "content": "\n".join(filter(None, texts))} for message, texts in turns]
