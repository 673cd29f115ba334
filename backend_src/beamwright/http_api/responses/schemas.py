"""The shape of a body of /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from beamwright.http_api.bodies import (
    FEW_MESSAGES,
    FEW_TOOLS,
    FunctionName,
    GeneratingBody,
    JsonObject,
    Schema,
    text_as_parts,
)


class TextPart(Schema):
    inert_keys = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(Schema):
    inert_keys = ("prompt_cache_breakpoint",)
    type: Literal["input_image"]
    image_url: str = Field(min_length=1)
    detail: Literal["auto", "high"] = "auto"


Content = Annotated[
    list[Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]],
    FEW_MESSAGES,
    text_as_parts("input_text"),
]


class _Item(Schema):
    inert_keys = ("id", "status", "phase", "parsed_arguments")


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str = ""


class ResultItem(_Item):
    type: Literal["function_call_output"]
    call_id: str
    name: str | None = None
    output: Content


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: Annotated[list[TextPart], FEW_MESSAGES] = []
    content: Annotated[list[TextPart], FEW_MESSAGES] = []
    encrypted_content: str = ""
    """This server does not encrypt: it is the plain text."""


class Reference(Schema):
    type: Literal["item_reference"]
    id: str


def _typed(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if item.keys() == {"id"} else "message"}


def _text_as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = MessageItem | CallItem | ResultItem | ReasoningItem
GivenItem = Annotated[Item | Reference, Field(discriminator="type"), BeforeValidator(_typed)]


class NamedTool(Schema):
    type: Literal["function"]
    name: FunctionName


class Tool(NamedTool):
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["none", "auto", "required"]
    tools: Annotated[list[NamedTool], FEW_TOOLS] | None = None


def _mode_as_choice(choice: Any) -> Any:
    return {"type": "allowed_tools", "mode": choice} if isinstance(choice, str) else choice


def _of_a_function(tool: Any) -> Any:
    """A hosted tool is refused by its type, and not by whichever of its keys comes first."""
    is_hosted = isinstance(tool, dict) and tool.get("type", "function") != "function"
    return {"type": tool["type"]} if is_hosted else tool


class PlainFormat(Schema):
    type: Literal["text", "json_object"]


class SchemaFormat(Schema):
    type: Literal["json_schema"]
    name: str = ""
    description: str | None = None
    strict: bool | None = None
    definition: JsonObject = Field(alias="schema")


class TextOptions(Schema):
    inert_keys = ("verbosity",)
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(
        type="text"
    )


class ReasoningOptions(Schema):
    effort: str | None = None
    summary: str | None = None


class StreamOptions(Schema):
    inert_keys = ("include_obfuscation",)


class ResponsesBody(GeneratingBody):
    inert_keys = (
        "client_metadata",
        "max_tool_calls",  # It counts only hosted tools.
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    )
    input: Annotated[list[GivenItem], FEW_MESSAGES, BeforeValidator(_text_as_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[list[Annotated[Tool, BeforeValidator(_of_a_function)]], FEW_TOOLS] = []
    tool_choice: Annotated[
        NamedTool | AllowedTools, Field(discriminator="type"), BeforeValidator(_mode_as_choice)
    ] = AllowedTools(type="allowed_tools", mode="auto")
    parallel_tool_calls: bool | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Annotated[list[Literal["reasoning.encrypted_content"]], FEW_TOOLS] = []
    metadata: JsonObject = {}
    stream_options: StreamOptions | None = None
    chat_template_kwargs: JsonObject = {}
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
