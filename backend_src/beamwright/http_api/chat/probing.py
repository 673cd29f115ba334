"""Finds a template's `TemplateStyle` by rendering small conversations, and seeing what it drops."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from beamwright.errors import InvalidRequestError
from beamwright.http_api.chat.conversation import Call, Conversation, Message, Tool
from beamwright.http_api.chat.formats import ToolFormat, format_taught_in, format_written_in
from beamwright.http_api.chat.history import Chat, TemplateStyle, plain_chat, styled

_MUST_SHOW = re.compile(r"probe[A-Z]\w*")
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = Tool("lookup", "probeDescription", _SCHEMA)
_QUESTION = Message("user", ["probeQuestion"])
_SYSTEM = Message("system", ["probeSystem"])
_SYSTEM_PLACES = ("anywhere", "first", "in a user's turn")


def _round(*arguments: str, text: str = "", prefix: str = "call_") -> list[Message]:
    """A question, one turn with a call for each of `arguments`, and their results."""
    calls = [Call(f"{prefix}abcdefgh{n}", _TOOL.name, each) for n, each in enumerate(arguments)]
    results = [Message("tool", [f"probeResult{c.id[-1]}"], call_id=c.id) for c in calls]
    return [_QUESTION, Message("assistant", [text], calls, "Why not." if text else None), *results]


_ARGUMENTS = '{"key": "probeValue"}'


class Prober:
    def __init__(self, render: Callable[[Chat], str], source: str, words: frozenset[str]) -> None:
        """`source` is the template for conversations with tools."""
        self._render = render
        self.taught = TemplateStyle(knows_developer="developer" in words)
        """Works on any template: tools, calls and results are all text."""
        self.taught = self._first(self.taught, [_QUESTION], needs_tools=(False, True))
        self.taught = self._first(self.taught, [_QUESTION], needs_parts=(False, True))
        self.taught = self._first(self.taught, _round(_ARGUMENTS), needs_reasoning=(False, True))
        self.taught = self._with_system(self.taught, has_tools=False)
        self._source = source

    def native(self, has_tools: bool) -> TemplateStyle | None:
        """The style in which the template itself writes calls, or None if its format is unknown."""
        style = self._writing_calls(has_tools)
        if style:
            for name, messages in (
                ("takes_several_calls", _round(_ARGUMENTS, '{"key": "probeOther"}')),
                ("takes_text_with_calls", _round(_ARGUMENTS, text="probeText")),
                ("takes_cut_arguments", _round('{"key": "probeCut')),
            ):
                style = self._first(style, messages, has_tools, None, **{name: (True, False)})
        elif form := self._taught_format(has_tools):
            style = replace(self.taught, form=form, tools="argument")
        else:
            return None
        style = self._first(style, _round(_ARGUMENTS), has_tools, has_tool_role=(True, False))
        if has_tools:
            places = ("argument", "system message", "text")
            style = self._first(style, [_QUESTION], True, _TOOL.description, tools=places)
        return self._with_system(style, has_tools)

    def _writing_calls(self, has_tools: bool) -> TemplateStyle | None:
        messages = _round(_ARGUMENTS, prefix="")
        call = "abcdefgh0", _TOOL.name, json.loads(_ARGUMENTS)
        for calls, no_content in product(("objects", "JSON texts"), ("", None)):
            options: dict[str, Any] = {"calls": calls, "no_content": no_content}
            style = replace(self.taught, tools="argument", has_tool_role=True, **options)
            if form := format_written_in(self._prompt(style, messages, has_tools), call):
                style = replace(style, form=form)
                return self._first(style, _round(_ARGUMENTS), has_tools, short_ids=(False, True))
        return None

    def _taught_format(self, has_tools: bool) -> ToolFormat | None:
        """A sign counts for nothing in a template that writes calls in some other way."""
        style = replace(self.taught, tools="argument", calls="objects", has_tool_role=True)
        writes_calls = "probeValue" in self._prompt(style, _round(_ARGUMENTS), has_tools)
        return None if writes_calls else format_taught_in(self._source)

    def _with_system(self, style: TemplateStyle, has_tools: bool) -> TemplateStyle:
        later = [Message("assistant", ["Yes."]), Message("system", ["probeLater"]), _QUESTION]
        several = [_SYSTEM, Message("system", ["probeSecond"]), _QUESTION, *later]
        style = self._first(style, several, has_tools, system=_SYSTEM_PLACES)
        places = _SYSTEM_PLACES[_SYSTEM_PLACES.index(style.system) :]
        messages = [_SYSTEM, *_round(_ARGUMENTS)]
        return self._first(style, messages, has_tools, system_before_result=places)

    def _first(
        self,
        style: TemplateStyle,
        messages: list[Message],
        has_tools: bool = False,
        also_shown: str | None = None,
        **candidates: Sequence[Any],
    ) -> TemplateStyle:
        """Tries the values of one attribute, and keeps the first with which the template
        drops no probe word. If none works, it keeps the first value.
        """
        ((name, values),) = candidates.items()
        wanted = _MUST_SHOW.findall(f"{messages} {also_shown}")
        styles = [replace(style, **{name: value}) for value in values]
        for each in styles:
            prompt = self._prompt(each, messages, has_tools)
            if all(word in prompt for word in wanted):
                return each
        return styles[0]

    def _prompt(self, style: TemplateStyle, messages: list[Message], has_tools: bool) -> str:
        chat = plain_chat(Conversation(messages=messages, tools=[_TOOL]), has_tools)
        try:
            return self._render(styled(chat, style))
        except InvalidRequestError:
            return ""
