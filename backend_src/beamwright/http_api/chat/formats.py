"""How each family writes a tool call. Its grammar, its reader and its writer all follow its row."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

PLACEHOLDERS = {"NAME": "[A-Za-z0-9_.:-]{1,128}", "NUMBER": "[0-9]{1,4}", "CODE": "[A-Za-z0-9]{9}"}
"""What may stand in a head or a tail, with its pattern. The model's own ids are not kept."""
PLACEHOLDER = re.compile(f"({'|'.join(PLACEHOLDERS)})")


class Tags(NamedTuple):
    """Each argument stands in tags: a string raw, and any other value as JSON."""

    before_key: str
    before_string: str
    before_json: str
    after_value: str


class BareKeys(NamedTuple):
    """Like JSON, but keys have no quotes, and strings stand raw between two marks."""

    quote: str


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """Calls are: an opening, then a head, arguments and a tail for each, then the closing.

    Of several openings, heads or tails, the model may write any, and templates write the first.
    """

    openings: tuple[tuple[str, str], ...]
    """Pairs of a mark that commits the model to a call, and the text that follows the mark."""
    heads: tuple[str, ...]
    markup: Tags | BareKeys | None = None
    """The notation of the arguments. None is JSON."""
    tails: tuple[str, ...] = ("",)
    separator: str
    closing: str = ""
    starts_reply: bool = False
    """Anywhere later, a mark is only text."""
    answer_header: str = ""
    """What a reply that is no call starts with."""
    sign: str | None = None
    """Shows the format in a template that teaches it, but never writes a call."""

    @property
    def marks(self) -> list[str]:
        return [mark for mark, _ in self.openings]

    @property
    def texts(self) -> list[str]:
        """Every piece of fixed text in the format."""
        parts = [*map("".join, self.openings), *self.heads, *self.tails, *(self.markup or ())]
        return [*parts, self.separator, self.closing, self.answer_header]

    def write(self, calls: Sequence[tuple[str, str, Any]]) -> str:
        """Writes calls from their ids, names and arguments.

        Arguments given as text stay as they are.
        """
        written = []
        for number, (code, name, arguments) in enumerate(calls):
            values = {"NAME": name, "NUMBER": str(number), "CODE": code}
            head, tail = (
                "".join(values.get(part, part) for part in PLACEHOLDER.split(text))
                for text in (self.heads[0], self.tails[0])
            )
            is_text = isinstance(arguments, str)
            written.append(head + (arguments if is_text else self._write(arguments)) + tail)
        return "".join(self.openings[0]) + self.separator.join(written) + self.closing

    def _write(self, value: Any) -> str:
        match self.markup, value:
            case Tags(before_key, before_string, before_json, after_value), _:
                return "".join(
                    before_key
                    + key
                    + (
                        before_string + each
                        if isinstance(each, str)
                        else before_json + json_text(each)
                    )
                    + after_value
                    for key, each in value.items()
                )
            case BareKeys(quote), str():
                return quote + value + quote
            case BareKeys(), dict():
                return "{" + ",".join(f"{k}:{self._write(v)}" for k, v in value.items()) + "}"
            case BareKeys(), list():
                return "[" + ",".join(map(self._write, value)) + "]"
        return json_text(value)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _each(mark: str, head: str, tail: str, between: str = "", **others: Any) -> ToolFormat:
    """Every call starts with the mark."""
    row: dict[str, Any] = {"openings": ((mark, ""),), "heads": (head,), "tails": (tail,)}
    return ToolFormat(separator=between + mark, **row | others)


def _section(
    mark: str, lead: str, head: str, tail: str, separator: str, closing: str, **others: Any
) -> ToolFormat:
    """One mark opens all the calls."""
    row: dict[str, Any] = {"openings": ((mark, lead),), "heads": (head,), "tails": (tail,)}
    return ToolFormat(separator=separator, closing=closing, **row | others)


def _json_list(mark: str, closing: str = "", **others: Any) -> ToolFormat:
    return _section(mark, "[", _JSON_HEAD, "}", ", ", "]" + closing, **others)


def _tags(before_key: str, after_key: str, after_value: str) -> Tags:
    return Tags(before_key, after_key, after_key, after_value)


def _dsml(section: str) -> ToolFormat:
    kinds = '" string="true">', '" string="false">'
    markup = Tags('<｜DSML｜parameter name="', *kinds, "</｜DSML｜parameter>\n")
    head, tail = '<｜DSML｜invoke name="NAME">\n', "</｜DSML｜invoke>\n"
    return _section(
        f"<｜DSML｜{section}>", "\n", head, tail, "", f"</｜DSML｜{section}>", markup=markup
    )


_JSON_HEAD = '{"name": "NAME", "arguments": '
_BARE_JSON = '{"name": "'
_LLAMA = ToolFormat(
    openings=((_BARE_JSON, ""), ("<|python_tag|>", _BARE_JSON)),
    heads=('NAME", "parameters": ',),
    tails=("}",),
    separator="; " + _BARE_JSON,
    starts_reply=True,
)

HERMES = _each("<tool_call>", "\n" + _JSON_HEAD, "}\n</tool_call>", "\n", sign="<tool_call>")
"""Also the format that the prompt teaches a model whose template has none from this table."""

# fmt: off
FORMATS = {
    "hermes": HERMES,
    "qwen-xml": _each("<tool_call>", "\n<function=NAME>\n", "</function>\n</tool_call>", "\n",
                      markup=_tags("<parameter=", ">\n", "\n</parameter>\n")),
    "llama-4": replace(_LLAMA, separator=_BARE_JSON, openings=(
        ("<|python_start|>", "<|python_end|>" + _BARE_JSON), (_BARE_JSON, ""))),
    "llama-3": _LLAMA,
    "mistral-list": _json_list("[TOOL_CALLS]", tails=(', "id": "CODE"}', "}")),
    "mistral": _each("[TOOL_CALLS]", "NAME[ARGS]", ""),
    "mistral-ids": _each("[TOOL_CALLS]", "", "", heads=("NAME[CALL_ID]CODE[ARGS]", "NAME[ARGS]")),
    "deepseek-v3": _section("<｜tool▁calls▁begin｜>", "",
                            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
                            "\n```<｜tool▁call▁end｜>", "\n", "<｜tool▁calls▁end｜>"),
    "deepseek-v3.1": _section("<｜tool▁calls▁begin｜>", "",
                              "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>", "<｜tool▁call▁end｜>",
                              "", "<｜tool▁calls▁end｜>"),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "glm-4.5": _each("<tool_call>", "NAME\n", "</tool_call>", "\n",
                     markup=_tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")),
    "glm-4.7": _each("<tool_call>", "NAME", "</tool_call>",
                     markup=_tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>")),
    "kimi-k2": _section("<|tool_calls_section_begin|>", "",
                        "<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>",
                        "<|tool_call_end|>", "", "<|tool_calls_section_end|>",
                        sign="<|tool_call_argument_begin|>"),
    "gemma-4": _each("<|tool_call>", "call:NAME", "<tool_call|>", markup=BareKeys('<|"|>')),
    "granite-3": _json_list("<|tool_call|>", sign="<|tool_call|>"),
    "phi-4-mini": _json_list("<|tool_call|>", "<|/tool_call|>", sign="<|/tool|>"),
    "harmony": ToolFormat(
        openings=((" to=", "functions."), ("<|channel|>commentary", " to=functions.")),
        heads=("NAME<|channel|>commentary json<|message|>",
               "NAME<|channel|>commentary <|constrain|>json<|message|>",
               "NAME<|channel|>commentary <|constrain|> json<|message|>",
               "NAME <|constrain|>json<|message|>", "NAME json<|message|>", "NAME<|message|>"),
        separator="<|end|><|start|>assistant to=functions.",
        starts_reply=True, answer_header="<|channel|>final<|message|>"),
    "minimax-m2": _section("<minimax:tool_call>", "\n", '<invoke name="NAME">\n', "</invoke>\n", "",
                           "</minimax:tool_call>",
                           markup=_tags('<parameter name="', '">', "</parameter>\n")),
    "nemotron": _json_list("<TOOLCALL>", "</TOOLCALL>"),
    "functionary": _each("<function=", "NAME>", "</function>"),
}
"""A template gets the first row that matches the call it writes."""
# fmt: on


def format_written_in(prompt: str, call: tuple[str, str, Any]) -> ToolFormat | None:
    """Templates of one family differ in white space, and some forget to close a lone call."""
    rows = [
        replace(row, heads=(head, *(other for other in row.heads if other != head)))
        for row in FORMATS.values()
        for head in row.heads
    ]
    spellings = [(row, replace(row, closing="").write([call])) for row in rows]
    exact = (row for row, text in spellings if text in prompt)
    loose = (row for row, text in spellings if "".join(text.split()) in "".join(prompt.split()))
    return next(exact, None) or next(loose, None)


def format_taught_in(source: str) -> ToolFormat | None:
    return next((row for row in FORMATS.values() if row.sign and row.sign in source), None)
