"""Calls in every family's format: written, passed through their grammar and read, with no model."""

import json
import re

from transformers import AutoTokenizer

from beamwright.http_api.chat import grammar
from beamwright.http_api.chat.conversation import Call, Conversation, Message, Tool
from beamwright.http_api.chat.events import ReplyLayout, ReplyReader
from beamwright.http_api.chat.formats import FORMATS
from beamwright.http_api.chat.template import ChatTemplate
from beamwright.text.tokenizer import Tokenizer
from tests.support.guides import compiled
from tests.support.tokenizers import save_byte_level_tokenizer

_MARK = re.compile(r"<[|｜][^<>]*[|｜]>|<\|tool_call>|<tool_call\|>|\[[A-Z_]+\]")
TRIP = Tool(
    "plan_trip",
    "Plans a trip.",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "maxLength": 12, "description": "Where to."},
            "days": {"type": "integer", "minimum": 1, "description": "How long."},
            "extras": {"$ref": "#/$defs/Extras"},
            "note": {"anyOf": [{"type": "string", "pattern": "^x"}, {"type": "null"}]},
            "stops": {"type": "array", "items": {"enum": ["a", "1"]}, "maxItems": 2},
        },
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"Extras": {"type": "object", "properties": {"car": {"type": "boolean"}}}},
    },
    strict=True,
)
PING = Tool("plan", "Takes nothing.", {"type": "object", "properties": {}})
TOOLS = [TRIP, PING]
CALLS = [
    ("abcdefgh0", TRIP.name, {"city": '7 "é"\n}<', "days": 7, "extras": {"car": True}}),
    ("abcdefgh1", TRIP.name, {"city": "12", "stops": ["1", "a"]}),
    ("abcdefgh2", PING.name, {}),
]


def marks_tokenizer(folder):
    """Its special tokens are the marks of every format, which is the hardest case for a guide."""
    pretrained = AutoTokenizer.from_pretrained(save_byte_level_tokenizer(folder))
    marks = {mark for form in FORMATS.values() for mark in _MARK.findall("\0".join(form.texts))}
    pretrained.add_tokens(sorted(marks), special_tokens=True)
    pretrained.bos_token = "<|im_start|>"
    return Tokenizer(pretrained)


def template_with(tokenizer, source):
    tokenizer.pretrained.chat_template = source
    return ChatTemplate(tokenizer)


def guide_for(compiler, tokenizer, form, tools=TOOLS, must_call=False, answer=None):
    reply = grammar.only_calls(form, tools, parallel=True)
    if not must_call:
        reply = grammar.calls_or_answer(form, reply, answer)
    kept = [mark for mark in tokenizer.special_tokens if mark in "\0".join(form.texts)]
    return compiled(compiler, "structural_tag", {"format": reply}, keep_special_tokens=kept)


def read_pieces(form, pieces, tools=TOOLS, **options):
    """The content, each call's name and arguments, and the reason for a reply that ended well."""
    schemas = {tool.name: tool.parameters or {} for tool in tools}
    reader = ReplyReader(ReplyLayout(form=form, schemas=schemas, **options))
    content, calls = "", []
    for position, piece in enumerate(pieces, 1):
        for kind, text, _ in reader.read("", piece, is_last=position == len(pieces)):
            if kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
            else:
                content += text
    return content, calls, reader.finish_reason("stop")


def cut(text, size):
    return [text[start : start + size] for start in range(0, len(text) + 1, size)]


def history(calls, text=""):
    """A question, the calls of (id, name, arguments as JSON text) and their results."""
    return [
        Message("user", ["Where to?"]),
        Message("assistant", [text], [Call(*call) for call in calls]),
        *(Message("tool", [f"Result{n}"], call_id=call[0]) for n, call in enumerate(calls)),
    ]


def rendered(template, messages, tools=TOOLS):
    return template.encode(Conversation(messages=messages, tools=tools), bool(tools)).text


def lost_parts(template):
    """What the prompts of some hard conversations lack."""
    calls = [(f"call_{n}_abc", TRIP.name, json.dumps({"city": f"City{n}"})) for n in range(2)]
    system = [Message("system", ["SystemOne"]), Message("system", ["SystemTwo"])]
    after = [Message("assistant", ["Answered"]), Message("user", ["Again"])]
    cases = [
        ([*system, *history(calls, "Spoken")], "SystemOne SystemTwo Spoken City0 City1 Result1"),
        ([*history(calls), *after], "City0 Result0 Result1 Answered Again"),
        ([*history(calls[:1]), Message("user", ["Again"])], "City0 Result0 Again"),
        (history([("1", TRIP.name, '{"city": "CutOff')]), "CutOff Result0"),
    ]
    lost = []
    for messages, words in cases:
        for tools in (TOOLS, [Tool("bare")], []):
            prompt = rendered(template, messages, tools)
            lost += [
                word for word in (*words.split(), *(t.name for t in tools)) if word not in prompt
            ]
    return sorted(set(lost))
