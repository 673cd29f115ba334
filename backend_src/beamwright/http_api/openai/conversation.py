"""A chat's body as a conversation."""

from dataclasses import replace

from beamwright.errors import InvalidRequestError
from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat import conversation as chat
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.openai import schemas


def conversation_of(body: schemas.ChatBody) -> chat.Conversation:
    variables = Keywords(body.chat_template_kwargs)
    is_off = body.reasoning_effort == "none"
    variables.set_from(
        "reasoning_effort", reasoning_effort=None if is_off else body.reasoning_effort
    )
    return replace(
        prompt_conversation(body),
        choice=_choice(body),
        answer_format=answer_format(body.response_format),
        variables=variables,
        thinks=False if is_off else None,
    )


def prompt_conversation(body: schemas.ChatPrompt) -> chat.Conversation:
    functions = (tool.function for tool in body.tools)
    conversation = chat.Conversation(
        messages=list(map(_message, body.messages)),
        tools=[chat.Tool(f.name, f.description, f.parameters, f.strict) for f in functions],
        variables=body.chat_template_kwargs,
        finds_reasoning=False,
        ending="as it is" if body.add_generation_prompt is False else "new turn",
    )
    if not body.continue_final_message:
        return conversation
    if body.add_generation_prompt:
        raise InvalidRequestError("Give continue_final_message or add_generation_prompt, not both.")
    return replace(conversation, ending="continue")


def answer_format(response_format: schemas.ResponseFormat | None) -> JsonObject | None:
    if response_format is None or response_format.type == "text":
        return None
    if isinstance(response_format, schemas.StructuralTagFormat):
        return response_format.format
    if isinstance(response_format, schemas.JsonSchemaFormat):
        return chat.schema_format(response_format.json_schema.definition)
    return chat.schema_format(None)


def _message(message: schemas.Message) -> chat.Message:
    content = [
        chat.Image(part.image_url.url) if isinstance(part, schemas.ImagePart) else part.text
        for part in message.content
    ]
    return chat.Message(
        message.role,
        content or [message.refusal or ""],
        [chat.Call(c.id, c.function.name, c.function.arguments) for c in message.tool_calls],
        message.reasoning_content or message.reasoning,
        message.tool_call_id,
        message.name,
    )


def _choice(body: schemas.ChatBody) -> chat.ToolChoice:
    choice = body.tool_choice
    if isinstance(choice, schemas.Tool):
        return chat.ToolChoice("required", {choice.function.name}, parallel=False)
    if choice is None:
        return chat.ToolChoice(parallel=body.parallel_tool_calls)
    listed = choice.allowed_tools.tools
    names = None if listed is None else {tool.function.name for tool in listed}
    return chat.ToolChoice(choice.allowed_tools.mode, names, body.parallel_tool_calls)
