"""Which texts a schema lets through. Each schema is that of a required property `v`."""

import json
import random

import pytest

from beamwright.http_api.chat.conversation import Tool
from beamwright.http_api.chat.formats import HERMES
from beamwright.http_api.chat.grammar import only_calls
from tests.support.documented_form import validator_of
from tests.support.guides import allows, compiled, random_text

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9\-]+\.)+[A-Za-z]{2,}$"
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def write_call(name, arguments):
    return HERMES.write([("", name, arguments)])


def number(**keywords):
    return {"type": "number", **keywords}


def string(**keywords):
    return STRING | keywords


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


CASES = {
    "narrow range": (
        number(minimum=1e-8, maximum=1e-7),
        ["5e-08", "0.00000005", "1e-7", "1.0E-8"],
        ["", "0", "0.0", "1.1e-7", "9e-9"],
    ),
    "open ends, as floats see them": (
        number(exclusiveMinimum=0, exclusiveMaximum=1),
        ["0.5", "1e-300", "0.9999999999999999"],
        ["0", "1", "1.0", "1e-999", "0." + "9" * 20],
    ),
    "negative range": (number(minimum=-2.5, maximum=-2.25), ["-2.5", "-2.30"], ["-2", "-2.51"]),
    "huge integers": (
        INTEGER | {"minimum": 2**64 - 1, "maximum": 2**64 + 1},
        [str(2**64 + 1)],
        [str(2**64 + 2), "1"],
    ),
    "fractional bounds of an integer": (
        INTEGER | {"exclusiveMinimum": 0.5, "maximum": 2.5},
        ["1", "2"],
        ["0", "3"],
    ),
    "draft 4 bounds": (
        {"$schema": DRAFT_4} | INTEGER | {"minimum": 1, "exclusiveMinimum": True},
        ["2"],
        ["1"],
    ),
    "steps of an integer": (INTEGER | {"multipleOf": 60}, ["0", "-7200"], ["61"]),
    "escapes under a length": (
        string(maxLength=40),
        [r'"a\nb \"c\""', json.dumps("\n" * 40), json.dumps("😊" * 40)],
        [json.dumps("\n" * 41), '"a\nb"'],
    ),
    "an escape is one character": (string(minLength=2), [r'"\u00e9\\"'], [r'"\n"', r'"\u00e9"']),
    "a long limit": (string(maxLength=300), [json.dumps("x" * 300)], [json.dumps("x" * 301)]),
    "a pattern is searched for": (string(pattern="[0-9]{3}"), ['"room 101b"'], ['"room 10b"']),
    "anchors bind their branch": (string(pattern="^a|b$"), ['"ax"', '"xb"'], ['"xa"', '"bx"']),
    "inner anchors": (string(pattern="^(a+(,|$))+$"), ['"a,aa"', '"a,"'], ['",a"']),
    "a pattern with quotes": (string(pattern=r'^"\\\t$'), [r'"\"\\\t"'], ['""']),
    "lookaheads": (string(pattern=ZOD_EMAIL), ['"a.b@c.de"'], ['".a@c.de"', '"a..b@c.de"']),
    "nullable": (string(nullable=True), ["null", '"a"'], ["1"]),
    "nullable enum": (string(nullable=True, enum=["a"]), ["null", '"a"'], ['"b"']),
    "empty properties": ({"type": "object", "properties": {}}, ["{}"], ['{"a": 1}']),
    "no properties": ({"type": "object"}, ["{}", '{"a": [1]}'], ["[]"]),
    "format and pattern": (
        string(format="email", pattern=r"@example\.com$"),
        ['"ann@example.com"'],
        ['"ann@example.org"', '"a n@example.com"'],
    ),
    "pattern and length": (
        string(pattern="^[a-z][a-z0-9-]*$", maxLength=8),
        ['"a"', '"ab-12345"'],
        ['"ab-123456"', '"1"', '""'],
    ),
    "draft 7 pair": (
        {"$schema": DRAFT_7, "type": "array", "items": [INTEGER, STRING], "additionalItems": False},
        ['[1, "a"]', "[1]"],
        ['[1, "a", 2]', '["a", 1]'],
    ),
    "a branch of nothing": ({"anyOf": [{"not": {}}, STRING]}, ['"a"'], ["1", "null"]),
    "oneOf closed objects": (
        {"oneOf": [closed(a=INTEGER), closed(b=INTEGER)]},
        ['{"a": 1}', '{"b": 1}'],
        ["{}", '{"a": 1, "b": 1}'],
    ),
    "oneOf maps": (
        {"oneOf": [{"type": "object", "additionalProperties": kind} for kind in (INTEGER, STRING)]},
        ['{"a": 1}', '{"a": "", "b": ""}'],
        ["{}", '{"a": 1, "b": ""}'],
    ),
    "an impossible property": (
        {"properties": {"a": INTEGER | {"minimum": 2, "maximum": 1}, "b": False, "c": INTEGER}},
        ['{"c": 1}', "{}"],
        ['{"a": 1}', '{"b": 1}'],
    ),
    "a property that never ends": (
        {"properties": {"a": {"$ref": "#/properties/v/$defs/loop"}}}
        | {"$defs": {"loop": closed(a={"$ref": "#/properties/v/$defs/loop"})}},
        ["{}"],
        ['{"a": {}}'],
    ),
    "no name twice": (
        {"properties": {"a": INTEGER}, "additionalProperties": STRING},
        ['{"a": 1, "b": ""}'],
        ['{"a": 1, "a": ""}', r'{"a": 1, "\u0061": ""}'],
    ),
    "unevaluated properties": (
        {"allOf": [{"properties": {"a": INTEGER}}], "unevaluatedProperties": STRING},
        ['{"a": 1, "b": ""}'],
        ['{"a": 1, "b": 1}'],
    ),
    "base64": (string(format="byte"), ['"aGk="', '""'], ['"aGk"', '"a b="']),
    "an unknown format": (string(format="colour"), ['"any thing"'], ["1"]),
    "uri": (string(format="uri"), ['"urn:a:b"', '"http://[::1]:80/a?b#c"'], ['"/a"', '"a:b c"']),
    "ipv6": (string(format="ipv6"), ['"::"', '"1::1.2.3.4"'], ['"1::2::3"', '"1:2"']),
    "duration": (string(format="duration"), ['"P1DT2H"', '"P2W"'], ['"P"', '"PT"']),
    "an enum of anything": (
        {"enum": [{"a": [1, 2.5]}, "\0\x7f", 2.0]},
        ['{"a": [1, 2.5]}', '"\\u0000\x7f"', "2", "2.0"],
        ['{"a": [1]}', '""'],
    ),
}


def under_v(schema):
    dialect = {"$schema": schema["$schema"]} if "$schema" in schema else {}
    return dialect | closed(v=schema)


@pytest.mark.parametrize("name", CASES)
def test_a_schema_lets_these_texts_through_and_no_invalid_one(compiler, byte_level, name):
    schema, allowed, impossible = CASES[name]
    guide, rng = compiled(compiler, "json_schema", under_v(schema)), random.Random(0)
    texts = allowed + impossible
    assert [text for text in texts if allows(guide, byte_level, f'{{"v": {text}}}')] == allowed
    closing = compiled(compiler, "json_schema", under_v(schema), complete_guide=True, max_tokens=40)
    for _ in range(5):
        validator_of(under_v(schema)).validate(json.loads(random_text(closing, rng)))


@pytest.mark.parametrize(
    ("schema", "allowed", "impossible"),
    [
        (number(multipleOf=0.01), ["0.07", "-3", "19.9"], ["0.001", "1.230", "1e-3"]),
        (string(pattern=r"^\p{Lu}\u{1F60A}$"), ['"É😊"'], ['"é😊"']),
        (string(pattern=r"^[^\w]$"), ['"€"', '"-"'], ['"é"', '"a"']),
    ],
    ids=["decimal steps", "ECMAScript's escapes", "where the dialects differ"],
)
def test_cases_that_jsonschema_cannot_judge(compiler, byte_level, schema, allowed, impossible):
    guide = compiled(compiler, "json_schema", schema)
    assert [text for text in allowed + impossible if allows(guide, byte_level, text)] == allowed


@pytest.mark.parametrize(
    ("parameters", "takes_any"),
    [
        (None, False),
        ({}, False),
        ({"type": "object"}, False),
        ({"type": "object", "title": "Ping", "properties": {}, "required": []}, False),
        ({"type": "object", "additionalProperties": {}}, True),
    ],
    ids=str,
)
def test_a_tool_with_no_arguments_takes_only_an_empty_object(
    compiler, byte_level, parameters, takes_any
):
    calls = only_calls(HERMES, [Tool("ping", None, parameters)], parallel=False)
    guide = compiled(compiler, "structural_tag", {"format": calls})
    assert allows(guide, byte_level, write_call("ping", {}))
    assert allows(guide, byte_level, write_call("ping", {"a": 1})) == takes_any


def test_a_tools_arguments_get_the_same_care(compiler, byte_level):
    parameters = closed(note=string(maxLength=4, pattern="[0-9]"))
    calls = only_calls(HERMES, [Tool("save", None, parameters)], parallel=True)
    guide = compiled(compiler, "structural_tag", {"format": calls})
    notes = ['a"1\n', "abcd", "12345"]
    verdicts = [allows(guide, byte_level, write_call("save", {"note": note})) for note in notes]
    assert verdicts == [True, False, False]
