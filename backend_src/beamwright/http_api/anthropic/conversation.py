"""A body of /v1/messages as a conversation."""

import json
from collections.abc import Iterable, Iterator

from beamwright.errors import InvalidRequestError
from beamwright.http_api.anthropic import schemas
from beamwright.http_api.chat import conversation as chat


def conversation_of(body: schemas.MessagesBody) -> chat.Conversation:
    messages = [chat.Message("system", _content(body.system))] if body.system else []
    for message in body.messages:
        messages += _messages(message)
    if body.output_config.format and body.output_format:
        raise InvalidRequestError("Give output_config.format or output_format, not both.")
    answer, last = body.output_config.format or body.output_format, messages[-1]
    return chat.Conversation(
        messages=messages,
        tools=[chat.Tool(t.name, t.description, t.input_schema, t.strict) for t in body.tools],
        choice=_choice(body.tool_choice),
        answer_format=chat.schema_format(answer.definition) if answer else None,
        variables=body.chat_template_kwargs,
        effort=body.output_config.effort,
        thinks=body.thinking.type != "disabled" if body.thinking else None,
        ending="continue" if last.role == "assistant" and not last.calls else "new turn",
    )


def _messages(message: schemas.Message) -> Iterator[chat.Message]:
    """Each tool result becomes a message of its own."""
    calls, thoughts, has_results = [], [], False
    for block in message.content:
        owner = {"tool_result": "user", "tool_use": "assistant", "thinking": "assistant"}
        if owner.get(block.type, message.role) != message.role:
            raise InvalidRequestError(
                f"messages has a {block.type} block in a message with the role {message.role}."
            )
        if isinstance(block, schemas.ToolResultBlock):
            has_results = True
            content = ["Error:"] * block.is_error + _content(block.content)
            yield chat.Message("tool", content, call_id=block.tool_use_id)
        elif isinstance(block, schemas.ToolUseBlock):
            calls.append(
                chat.Call(block.id, block.name, json.dumps(block.input, ensure_ascii=False))
            )
        elif isinstance(block, schemas.ThinkingBlock):
            thoughts.append(block.thinking)
    if (content := _content(message.content)) or not has_results:
        yield chat.Message(message.role, content, calls, "\n".join(thoughts) or None)


def _content(blocks: Iterable[schemas.Block]) -> list[str | chat.Image]:
    content: list[str | chat.Image] = []
    for block in blocks:
        match block:
            case schemas.TextBlock(text=text):
                content.append(text)
            case schemas.ImageBlock(source=schemas.UrlSource(url=url)):
                content.append(chat.Image(url))
            case schemas.ImageBlock(source=schemas.Base64Source(media_type=kind, data=data)):
                content.append(chat.Image(f"data:{kind};base64,{data}"))
    return content


def _choice(choice: schemas.AnyToolChoice | schemas.NamedToolChoice | None) -> chat.ToolChoice:
    if choice is None:
        return chat.ToolChoice()
    if isinstance(choice, schemas.NamedToolChoice):
        return chat.ToolChoice("required", {choice.name}, parallel=False)
    is_single = choice.disable_parallel_tool_use
    mode: chat.ToolMode = "required" if choice.type == "any" else choice.type
    return chat.ToolChoice(mode, parallel=None if is_single is None else not is_single)
