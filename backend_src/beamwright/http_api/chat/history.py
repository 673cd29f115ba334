"""A conversation as the plain data that templates read, in terms that one template will show."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat.conversation import Call, Conversation, Image, Message, Tool
from beamwright.http_api.chat.formats import HERMES, ToolFormat

SystemPlace = Literal["anywhere", "first", "in a user's turn"]
_IMAGE = {"type": "image"}
_EXAMPLE = ("abcdefghi", "function_name", {"argument": "value"})


class Chat(NamedTuple):
    messages: list[JsonObject]
    tools: list[JsonObject] | None


@dataclass(frozen=True, kw_only=True)
class TemplateStyle:
    """What a template needs, or it drops a part of the conversation or fails."""

    form: ToolFormat = HERMES
    tools: Literal["argument", "system message", "text"] = "text"
    fills_tools: bool = False
    """The template needs every tool to have a description and parameters."""
    calls: Literal["objects", "JSON texts", "text"] = "text"
    has_tool_role: bool = False
    no_content: str | None = ""
    """The content of a message that holds only calls."""
    short_ids: bool = False
    takes_several_calls: bool = True
    takes_text_with_calls: bool = True
    takes_cut_arguments: bool = True
    system: SystemPlace = "anywhere"
    system_before_result: SystemPlace = "anywhere"
    """Takes the place of `system` when the last message is a tool's result."""
    needs_tools: bool = False
    """The template fails unless `tools` is at least an empty list."""
    needs_reasoning: bool = False
    """The template fails on an assistant's message without reasoning."""
    knows_developer: bool = False
    needs_parts: bool = False
    """Many vision models' templates read only a list of parts, and drop a plain text."""


def plain_chat(conversation: Conversation, shows_tools: bool) -> Chat:
    """Each content is a list of lines and images, until `styled` writes it."""
    tools = list(map(_plain_tool, conversation.tools)) if shows_tools else None
    return Chat(list(map(_plain_message, conversation.messages)), tools or None)


def styled(chat: Chat, style: TemplateStyle) -> Chat:
    messages = [message | {"content": list(message["content"])} for message in chat.messages]
    for message in messages:
        if message["role"] == "developer" and not style.knows_developer:
            message["role"] = "system"
    if style.calls != "text":
        messages = list(_split_turns(messages, style))
    messages = _with_results(_with_calls(messages, style), style)
    tools = _with_tools(messages, chat.tools, style) if chat.tools else None
    ends_in_result = messages[-1]["role"] == "tool"
    messages = _with_system(
        messages, style.system_before_result if ends_in_result else style.system
    )
    for message in messages:
        content = _written(message["content"], style.needs_parts)
        is_bare = "tool_calls" in message and not any(message["content"])
        message["content"] = None if is_bare and style.no_content is None else content
        if style.needs_reasoning and message["role"] == "assistant":
            message.setdefault("reasoning_content", "")
    return Chat(messages, tools or ([] if style.needs_tools else None))


def _plain_tool(tool: Tool) -> JsonObject:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": _without_nones(function)}


def _plain_message(message: Message) -> JsonObject:
    plain = {
        "role": message.role,
        "content": [_IMAGE if isinstance(part, Image) else part for part in message.content],
        "name": message.name,
        "reasoning_content": message.reasoning,
        "tool_call_id": message.call_id,
        "tool_calls": list(map(_plain_call, message.calls)) or None,
    }
    return _without_nones(plain)


def _plain_call(call: Call) -> JsonObject:
    text = call.arguments or "{}"
    try:
        parsed = from_json(text)
    except ValueError:
        parsed = None
    arguments = parsed if isinstance(parsed, dict) else text
    return {"id": call.id, "name": call.name, "arguments": arguments, "text": text}


def _without_nones(mapping: JsonObject) -> JsonObject:
    return {key: value for key, value in mapping.items() if value is not None}


def _split_turns(messages: list[JsonObject], style: TemplateStyle) -> Iterator[JsonObject]:
    """A turn that holds more than the template shows becomes several, each before its result."""
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        calls = message.get("tool_calls", ())
        if calls and any(message["content"]) and not style.takes_text_with_calls:
            yield {"role": message["role"], "content": message["content"]}
            message = message | {"content": []}
        if len(calls) < 2 or style.takes_several_calls:
            yield message
            continue
        start = position
        while position < len(messages) and messages[position]["role"] == "tool":
            position += 1
        order = {call["id"]: number for number, call in enumerate(calls)}
        results = sorted(
            messages[start:position], key=lambda r: order.get(r.get("tool_call_id"), 0)
        )
        for number, call in enumerate(calls):
            turn = {"role": message["role"], "content": []} if number else message
            yield turn | {"tool_calls": [call]}
            yield from results[number : number + 1]
        yield from results[len(calls) :]


def _with_calls(messages: list[JsonObject], style: TemplateStyle) -> list[JsonObject]:
    names: dict[str, str] = {}
    for message in messages:
        if (call_id := message.get("tool_call_id")) is not None:
            message["tool_call_id"] = _id_for(call_id, style.short_ids)
            if call_id in names:
                message.setdefault("name", names[call_id])
        if not (calls := message.pop("tool_calls", None)):
            continue
        names |= {call["id"]: call["name"] for call in calls}
        if style.calls == "text":
            parts = [(_id_for(c["id"], True), c["name"], c["arguments"]) for c in calls]
            message["content"] = [*filter(None, message["content"]), style.form.write(parts)]
        else:
            message["tool_calls"] = [_styled_call(call, style) for call in calls]
    return messages


def _styled_call(call: JsonObject, style: TemplateStyle) -> JsonObject:
    arguments: Any = call["text" if style.calls == "JSON texts" else "arguments"]
    if isinstance(call["arguments"], str) and not style.takes_cut_arguments:
        arguments = {"arguments": arguments}
    function = {"name": call["name"], "arguments": arguments}
    return {"id": _id_for(call["id"], style.short_ids), "type": "function", "function": function}


def _id_for(call_id: str, is_short: bool) -> str:
    if not is_short or (len(call_id) == 9 and call_id.isalnum()):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _with_results(messages: list[JsonObject], style: TemplateStyle) -> list[JsonObject]:
    if style.has_tool_role:
        return messages
    turns: list[JsonObject] = []
    after_result = False
    for message in messages:
        if is_result := message["role"] == "tool":
            content = ["<tool_response>", *message["content"], "</tool_response>"]
            message = {"role": "user", "content": content}
        # Some templates insist that turns alternate, so what follows a result joins its turn.
        if after_result and message["role"] == "user":
            turns[-1]["content"] += message["content"]
        else:
            turns.append(message)
        after_result = is_result
    return turns


def _with_system(messages: list[JsonObject], place: SystemPlace) -> list[JsonObject]:
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if place == "anywhere" or len(others) == len(messages):
        return messages
    system = [message for message in messages if message["role"] in ("system", "developer")]
    lines = [line for message in system for line in (*message["content"], "")]
    if place == "first":
        return [system[0] | {"content": lines[:-1]}, *others]
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": lines + others[0]["content"]}, *others[1:]]
    return [{"role": "user", "content": lines[:-1]}, *others]


def _with_tools(
    messages: list[JsonObject], tools: list[JsonObject], style: TemplateStyle
) -> list[JsonObject] | None:
    """Returns what is left for the template's own `tools`."""
    functions = [tool["function"] for tool in tools]
    if style.tools == "argument":
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        filled = [tool | {"function": blank | tool["function"]} for tool in tools]
        return filled if style.fills_tools else tools
    if messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": []})
    lines = messages[0]["content"]
    if style.tools == "system message":
        messages[0]["tools"] = json.dumps(functions, ensure_ascii=False)
        lines += [] if lines else ["You can call these functions."]
    else:
        lines += [
            *[""] * bool(lines),
            "You can call these functions:",
            *(json.dumps(function, ensure_ascii=False) for function in functions),
            "When one of them helps, your reply MUST be only a call, in this format:",
            style.form.write([_EXAMPLE]),
            "Otherwise, answer in plain text.",
        ]
    return None


def _written(content: list[Any], as_parts: bool) -> str | list[JsonObject]:
    parts: list[JsonObject] = []
    for is_text, pieces in groupby(content or [""], lambda piece: isinstance(piece, str)):
        run = list(pieces)
        parts += [{"type": "text", "text": "\n".join(run)}] if is_text else run
    if as_parts or _IMAGE in parts:
        return parts
    return "".join(part["text"] for part in parts)
