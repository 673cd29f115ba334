"""The shapes of the bodies of /v1/completions and /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from beamwright.http_api import limits
from beamwright.http_api.bodies import (
    FEW_MESSAGES,
    FEW_TOOLS,
    FunctionName,
    GeneratingBody,
    JsonObject,
    Schema,
    text_as_parts,
)
from beamwright.limits import MAX_TOP_LOG_PROBS

ChoiceCount = Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)]


class TextPart(Schema):
    inert_keys = ("cache_control", "prompt_cache_breakpoint")
    type: Literal["text"]
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageSource(Schema):
    url: str = Field(min_length=1)
    detail: Literal["auto", "high"] = "auto"
    """The model's own processor sizes every image, so there is no "low"."""


class ImagePart(Schema):
    inert_keys = TextPart.inert_keys
    type: Literal["image_url"]
    image_url: ImageSource


ContentPart = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class CalledFunction(Schema):
    inert_keys = ("parsed_arguments",)
    name: str
    arguments: str = ""


class ToolCall(Schema):
    inert_keys = ("index",)
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Schema):
    inert_keys = ("annotations", "parsed", "type")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], FEW_MESSAGES, text_as_parts("text")] = []
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[ToolCall], FEW_MESSAGES] = []
    tool_call_id: str | None = None


class Function(Schema):
    name: FunctionName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class Tool(Schema):
    type: Literal["function"]
    function: Function


class AllowedTools(Schema):
    mode: Literal["none", "auto", "required"]
    tools: Annotated[list[Tool], FEW_TOOLS] | None = None


class AllowedToolsChoice(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


def _mode_as_choice(choice: Any) -> Any:
    if not isinstance(choice, str):
        return choice
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice}}


ToolChoice = Annotated[
    Tool | AllowedToolsChoice, Field(discriminator="type"), BeforeValidator(_mode_as_choice)
]


class PlainFormat(Schema):
    type: Literal["text", "json_object"]


class NamedSchema(Schema):
    inert_keys = ("name", "description", "strict")
    definition: JsonObject = Field(alias="schema")


class JsonSchemaFormat(Schema):
    type: Literal["json_schema"]
    json_schema: NamedSchema


class StructuralTagFormat(Schema):
    type: Literal["structural_tag"]
    format: JsonObject


ResponseFormat = Annotated[
    PlainFormat | JsonSchemaFormat | StructuralTagFormat, Field(discriminator="type")
]


class StreamOptions(Schema):
    inert_keys = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(GeneratingBody):
    """What the two routes share."""

    inert_keys = (
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
        "verbosity",
    )
    n: ChoiceCount | None = None
    best_of: ChoiceCount | None = None
    use_beam_search: bool | None = None
    stop: Any = None
    logit_bias: JsonObject | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    # Routers add these to every body that they pass on.
    no_stop_trim: bool = False
    return_hidden_states: Literal[False] = False
    separate_reasoning: Literal[True] = True
    stream_reasoning: Literal[True] = True
    include_reasoning: Literal[True] = True


class CompletionBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: TopCount | None = None
    suffix: Literal[""] = ""
    continue_final_message: Literal[False] = False


class ChatPrompt(Schema):
    """What a chat's prompt is made from."""

    messages: Annotated[list[Message], FEW_MESSAGES, Field(min_length=1)]
    tools: Annotated[list[Tool], FEW_TOOLS] = []
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ChatBody(Body, ChatPrompt):
    echo: Literal[False] = False
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    modalities: list[Literal["text"]] = Field(default=[], fail_fast=True)
