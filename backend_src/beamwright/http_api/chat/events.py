"""What every dialect's reply is written from, and the reader that finds it in a model's text."""

import secrets
import string
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

import regex

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat.arguments import TextBuffer, read_arguments
from beamwright.http_api.chat.formats import PLACEHOLDER, PLACEHOLDERS, ToolFormat

_ID_LENGTH = 9  # Mistral's templates refuse any other id when the call comes back to them.


class Event(NamedTuple):
    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str
    """New text, or a call's name. Arguments are those of the latest call."""
    call_id: str = ""


@dataclass(frozen=True, kw_only=True)
class ReplyLayout:
    """How a request's replies are to be read."""

    form: ToolFormat | None = None
    """The format of tool calls. None if the reply can hold no call."""
    schemas: Mapping[str, JsonObject] = field(default_factory=dict)
    """The parameters' schema of each tool that may be called."""
    must_call: bool = False
    calls_come_first: bool = False
    """A mark inside other text is then part of that text."""
    reasoning_opening: str = ""
    """A tag that the model may start its reasoning with, and that is no part of it."""
    drops_first_space: bool = False
    """A reply starts a text, where some tokenizers put a space that is no part of it."""
    drops_blank_lines: bool = False
    """Whether to drop blank lines at the start of the reasoning, and of the answer after it."""


class ReplyReader:
    """Gives the same events, but for where they are cut, in whatever pieces the text arrives."""

    def __init__(self, layout: ReplyLayout) -> None:
        self._layout = layout
        self._unread = TextBuffer()
        self._answer = self._read_answer()
        self._opening, self._held_reasoning = layout.reasoning_opening, ""
        self._not_started = {"reasoning", "text"}
        self._num_calls = 0
        self._is_in_call = False

    def read(self, reasoning: str, text: str, is_last: bool) -> list[Event]:
        thought = self._without_opening(reasoning, is_over=bool(text) or is_last)
        self._unread.text += text
        self._unread.is_final = is_last
        found = [Event("reasoning", thought), *iter(self._answer.__next__, None)]
        events: list[Event] = []
        for event in map(self._trimmed, found):
            if event.kind != "call" and events and events[-1].kind == event.kind:
                events[-1] = event._replace(text=events[-1].text + event.text)
            elif event.text:
                events.append(event)
        return events

    def finish_reason(self, reason: str | None) -> str | None:
        """A call that a stop string cut short is no more fit to run than one that a limit did."""
        if reason == "stop" and self._is_in_call:
            return "length"
        return "tool_calls" if reason == "stop" and self._num_calls else reason

    def _without_opening(self, reasoning: str, is_over: bool) -> str:
        reasoning = self._held_reasoning + reasoning
        if not self._opening:
            return reasoning
        if self._opening.startswith(start := reasoning.lstrip()) and not is_over:
            self._held_reasoning = reasoning
            return ""
        opening, self._opening, self._held_reasoning = self._opening, "", ""
        return start.removeprefix(opening) if start.startswith(opening) else reasoning

    def _trimmed(self, event: Event) -> Event:
        if event.kind not in self._not_started:
            return event
        text = event.text.lstrip("\n") if self._layout.drops_blank_lines else event.text
        if text:
            self._not_started.remove(event.kind)
        return event._replace(text=text.removeprefix(" " * self._layout.drops_first_space))

    def _read_answer(self) -> Iterator[Event | None]:
        """Yields None when it must wait, and never ends."""
        unread, form = self._unread, self._layout.form
        if form and (name := (yield from self._read_to_first_call(form))):
            yield from self._read_calls(form, name)
        if form and form.answer_header:
            yield from unread.skip(form.answer_header)
        while True:
            yield Event("text", unread.take(len(unread.text)))
            yield None

    def _read_to_first_call(self, form: ToolFormat) -> Generator[Event | None, None, str | None]:
        """Yields the text before the first call.

        Returns that call's name, or None if there is none.
        """
        unread, layout = self._unread, self._layout
        first, only_first = _heads(form, True), layout.calls_come_first or form.starts_reply
        while True:
            if only_first:
                found = first.match(unread.text, partial=True)
            else:
                found = first.search(unread.text, partial=True)
            if found and not found.partial and found["NAME"] in layout.schemas:
                yield Event("text", unread.take(found.end())[: found.start()].rstrip())
                return found["NAME"]
            if only_first and not (found and found.partial):
                return None
            start = found.start() if found else len(unread.text)
            if unread.is_final:
                is_marked = any(mark in unread.text[start:] for mark in form.marks)
                if is_marked or layout.must_call:
                    self._is_in_call, unread.text = True, unread.text[:start]
                return None
            # White space before a call is layout, so it waits until more text follows it.
            yield Event("text", unread.take(len(unread.text[:start].rstrip())))
            yield None

    def _read_calls(self, form: ToolFormat, name: str) -> Iterator[Event | None]:
        unread, alphabet = self._unread, string.ascii_letters + string.digits
        while True:
            self._num_calls += 1
            self._is_in_call = True
            yield Event("call", name, "".join(secrets.choice(alphabet) for _ in range(_ID_LENGTH)))
            for piece in read_arguments(unread, form.markup, self._layout.schemas[name]):
                yield None if piece is None else Event("arguments", piece)
            self._is_in_call = False
            while not (found := _heads(form, False).search(unread.text)):
                yield None
            name = found["NAME"]
            unread.take(found.end())


@cache
def _heads(form: ToolFormat, is_first: bool) -> regex.Pattern[str]:
    """Matches up to where a call's arguments start."""

    def pattern_of(head: str) -> str:
        parts = (
            f"(?P<{part}>{PLACEHOLDERS[part]})" if part in PLACEHOLDERS else regex.escape(part)
            for part in PLACEHOLDER.split(head)
        )
        return "".join(parts) + "(?=[<{])" * head.endswith("NAME")

    leads = map("".join, form.openings) if is_first else [form.separator.lstrip()]
    before = "|".join(map(regex.escape, leads))
    return regex.compile(f"[ \\n]{{0,2}}(?:{before})(?:{'|'.join(map(pattern_of, form.heads))})")
