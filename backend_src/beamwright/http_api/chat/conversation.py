"""What every dialect's request comes to."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from beamwright.errors import InvalidRequestError
from beamwright.http_api.bodies import JsonObject

ToolMode = Literal["none", "auto", "required"]


class Image(NamedTuple):
    url: str


class Call(NamedTuple):
    id: str
    name: str
    arguments: str
    """JSON, unless the call was cut short."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Sequence[str | Image] = ()
    calls: Sequence[Call] = ()
    reasoning: str | None = None
    call_id: str | None = None
    """In a tool's message, the id of the call that it answers."""
    name: str | None = None


class Tool(NamedTuple):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False
    """A schema that cannot be enforced then fails the request."""


class ToolChoice(NamedTuple):
    mode: ToolMode = "auto"
    names: Collection[str] | None = None
    """The tools that may be called. None is all of them."""
    parallel: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    choice: ToolChoice = ToolChoice()
    answer_format: JsonObject | None = None
    """A format of xgrammar's structural tags, so that it can be combined with tool calls."""
    variables: JsonObject = field(default_factory=dict)
    """Variables for the chat template. One that the template never reads is refused."""
    effort: str | None = None
    """The reasoning effort. It is only a hint, passed to a template that reads one."""
    thinks: bool | None = None
    finds_reasoning: bool = True
    """Whether the template's markers are used on a server that was given none."""
    ending: Literal["new turn", "continue", "as it is"] = "new turn"

    @property
    def image_urls(self) -> list[str]:
        parts = (part for message in self.messages for part in message.content)
        return [part.url for part in parts if isinstance(part, Image)]

    def callable_tools(self) -> list[Tool]:
        counts, (mode, names, _) = Counter(tool.name for tool in self.tools), self.choice
        for name, count in counts.items():
            if count > 1:
                raise InvalidRequestError(f"tools has {count} functions named {name}.")
        if unknown := set(names or ()) - counts.keys():
            raise InvalidRequestError(f"tool_choice names {min(unknown)}, which is not in tools.")
        chosen = [tool for tool in self.tools if names is None or tool.name in names]
        if mode == "required" and not chosen:
            raise InvalidRequestError(
                "tool_choice requires a call, but there are no tools to call."
            )
        return [] if mode == "none" else chosen


def schema_format(schema: JsonObject | None) -> JsonObject:
    """An `answer_format`. None is any JSON object."""
    any_object = {"type": "object", "additionalProperties": True}
    return {"type": "json_schema", "json_schema": any_object if schema is None else schema}
