"""The shape of a body of /v1/messages."""

from typing import Annotated, Literal

from pydantic import Field

from beamwright.http_api.bodies import (
    FEW_MESSAGES,
    FEW_TOOLS,
    FunctionName,
    GeneratingBody,
    JsonObject,
    Schema,
    text_as_parts,
)


class Block(Schema):
    inert_keys = ("cache_control", "caller", "citations", "parsed_output", "signature")


class TextBlock(Block):
    type: Literal["text"]
    text: str


class Base64Source(Schema):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str


class UrlSource(Schema):
    type: Literal["url"]
    url: str


class ImageBlock(Block):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, Field(discriminator="type")]


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]],
        FEW_MESSAGES,
        text_as_parts("text"),
    ] = []
    is_error: bool = False


AnyBlock = TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[AnyBlock, Field(discriminator="type")]], FEW_MESSAGES, text_as_parts("text")
    ]


class Tool(Schema):
    inert_keys = ("cache_control", "eager_input_streaming")
    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: JsonObject
    strict: bool = False


class AnyToolChoice(Schema):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool | None = None


class NamedToolChoice(Schema):
    inert_keys = ("disable_parallel_tool_use",)  # It is one call anyway.
    type: Literal["tool"]
    name: str


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized"] = "summarized"


class OutputFormat(Schema):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Schema):
    format: OutputFormat | None = None
    effort: str | None = None


class KeepThinking(Schema):
    """The one edit of the context that leaves it as it is."""

    type: Annotated[str, Field(pattern="^clear_thinking")]
    keep: Literal["all"]


class ContextManagement(Schema):
    edits: Annotated[list[KeepThinking], FEW_TOOLS] = []


class MessagesBody(GeneratingBody):
    inert_keys = ("cache_control", "inference_geo", "metadata", "service_tier")
    messages: Annotated[list[Message], FEW_MESSAGES, Field(min_length=1)]
    system: Annotated[list[TextBlock], FEW_MESSAGES, text_as_parts("text")] = []
    stop_sequences: Annotated[list[str], FEW_MESSAGES] = []
    tools: Annotated[list[Tool], FEW_TOOLS] = []
    tool_choice: Annotated[AnyToolChoice | NamedToolChoice, Field(discriminator="type")] | None = (
        None
    )
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    chat_template_kwargs: JsonObject = {}
