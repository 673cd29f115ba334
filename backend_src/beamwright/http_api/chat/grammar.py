"""The guide that holds a reply to its calls and its answer's format, as a structural tag."""

import json
import re
from collections.abc import Sequence

from beamwright.errors import InvalidRequestError
from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat.conversation import Tool
from beamwright.http_api.chat.formats import PLACEHOLDER, PLACEHOLDERS, ToolFormat

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_BARE_KEYWORDS = ("type", "title", "description", "$schema")
_TURN_MARKS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
# A model that likes a line break after its last call must not be forced into another by it.
_SPACE = {"type": "regex", "pattern": "[ \\n]{0,2}"}


def only_calls(form: ToolFormat, tools: Sequence[Tool], parallel: bool) -> JsonObject:
    calls = {
        "type": "tags_with_separator",
        "tags": [_call(form, tool) for tool in tools],
        "separator": form.separator.lstrip(),
        "at_least_one": True,
        "stop_after_first": not parallel,
    }
    opening = _either(*(_text(mark + lead) for mark, lead in form.openings))
    return _sequence(opening, calls, *([_text(form.closing), _SPACE] if form.closing else []))


def calls_or_answer(form: ToolFormat, calls: JsonObject, answer: JsonObject | None) -> JsonObject:
    """Free text may come before calls, where the format allows that."""
    if answer is None and not form.starts_reply:
        return _sequence(no_calls(form), {"type": "optional", "content": calls})
    if form.answer_header:
        return _either(
            calls, _sequence(_text(form.answer_header), answer or _any_text(_TURN_MARKS))
        )
    return _either(calls, answer) if answer else _either(after_space(calls), no_calls(form))


def no_calls(form: ToolFormat) -> JsonObject:
    if not form.starts_reply:
        return _any_text(form.marks)
    starts = sorted({mark[:size] for mark in form.marks for size in range(len(mark))})
    turns = []
    for start in starts:
        goes_on = {mark[len(start)] for mark in form.marks if mark.startswith(start)}
        goes_on |= set() if start else set(" \n")
        turns.append(f"{re.escape(start)}[^{re.escape(''.join(sorted(goes_on)))}]")
    # After more white space than may come before a call, no mark counts.
    turns_away = {"type": "regex", "pattern": f"[ \\n]{{3}}|[ \\n]{{0,2}}({'|'.join(turns)})"}
    unfinished = after_space(_either(*map(_text, starts)))
    return _either(unfinished, _sequence(turns_away, _any_text([])))


def after_space(tag_format: JsonObject) -> JsonObject:
    """Models leave a blank line after their reasoning."""
    return _sequence(_SPACE, tag_format)


def guide_fields(tag_format: JsonObject) -> dict[str, str]:
    if tag_format.keys() == {"type", "json_schema"} and tag_format["type"] == "json_schema":
        guide_type, guide = "json_schema", tag_format["json_schema"]
    else:
        guide_type, guide = "structural_tag", {"type": "structural_tag", "format": tag_format}
    return {
        "guided_decoding_guide_type": guide_type,
        "guided_decoding_guide": json.dumps(guide, ensure_ascii=False),
    }


def _call(form: ToolFormat, tool: Tool) -> JsonObject:
    # The parameters stay a schema of their own, so that their "#/$defs/..." still resolve.
    arguments = {"type": "json_schema", "json_schema": _schema_of(tool), "strict": tool.strict}
    if form.markup:
        arguments["markup"] = form.markup._asdict()
    head, tail = (
        _either(*(_filled(text, tool.name) for text in texts)) for texts in (form.heads, form.tails)
    )
    content = _sequence(head, arguments, tail, _SPACE)
    return {"type": "tag", "begin": "", "content": content, "end": ""}


def _schema_of(tool: Tool) -> JsonObject:
    """Arguments are an object. As a plain schema, one that names no property would allow any."""
    parameters = tool.parameters or {}
    if parameters.get("type", "object") != "object":
        if tool.strict:
            raise InvalidRequestError(f"The parameters of {tool.name} must have the type object.")
        return {"type": "object"}
    is_bare = all(key in _BARE_KEYWORDS or not value for key, value in parameters.items())
    if is_bare and parameters.get("additionalProperties", False) is False:
        return _NO_PARAMETERS
    return parameters | {"type": "object"}


def _filled(text: str, name: str) -> JsonObject:
    def part_of(piece: str) -> JsonObject:
        if piece == "NAME":
            return _text(name)
        pattern = PLACEHOLDERS.get(piece)
        return {"type": "regex", "pattern": pattern} if pattern else _text(piece)

    return _sequence(*map(part_of, filter(None, PLACEHOLDER.split(text)))) if text else _text("")


def _text(value: str) -> JsonObject:
    return {"type": "const_string", "value": value}


def _any_text(excludes: list[str]) -> JsonObject:
    return {"type": "any_text", "excludes": excludes}


def _sequence(*elements: JsonObject) -> JsonObject:
    return {"type": "sequence", "elements": elements} if len(elements) > 1 else elements[0]


def _either(*elements: JsonObject) -> JsonObject:
    return {"type": "or", "elements": elements} if len(elements) > 1 else elements[0]
