"""Every row of the table of tool formats: its grammar, its reader and its writer agree."""

import json
import random

import jsonschema
import pytest
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st
from xgrammar.testing import _is_grammar_accept_string

from beamwright import InvalidRequestError
from beamwright.constraints.guides import GuideCompiler
from beamwright.http_api.chat.conversation import Tool, schema_format
from beamwright.http_api.chat.formats import FORMATS, HERMES
from tests.support.guides import allows, legal_tokens, random_text
from tests.support.tool_formats import CALLS, TOOLS, cut, guide_for, marks_tokenizer, read_pieces

every_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
AWKWARD = st.lists(st.sampled_from([*'a \n{}[]"\\<,:é', "</", "<|", '", "name": "'])).map("".join)
VALUES = st.recursive(
    AWKWARD | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=4,
)
ANY = Tool("any", None, {"properties": {"text": {"type": "string"}, "list": {"type": "array"}}})


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return marks_tokenizer(tmp_path_factory.mktemp("marks"))


@pytest.fixture(scope="module")
def compiler(tokenizer):
    compiler = GuideCompiler(tokenizer, len(tokenizer), [0])
    yield compiler
    compiler.close()


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(FORMATS.values())),
    st.sampled_from(["", "Let me <see>.\n"]),
    st.lists(
        st.fixed_dictionaries({}, optional={"text": AWKWARD, "list": st.lists(VALUES, max_size=2)}),
        min_size=1,
        max_size=3,
    ),
    st.integers(1, 20),
)
def test_calls_are_read_back_however_the_text_is_cut(form, lead, all_arguments, size):
    lead = "" if form.starts_reply else lead
    text = form.write([("abcdefghi", "any", arguments) for arguments in all_arguments])
    content, calls, reason = read_pieces(form, cut(lead + text, size), [ANY])
    assert (content, calls, reason) == read_pieces(form, [lead + text], [ANY])
    assert (content, reason) == (lead.rstrip(), "tool_calls")
    assert form.write([("abcdefghi", name, json.loads(each)) for name, each in calls]) == text


@every_format
def test_the_grammar_allows_text_and_calls_that_meet_their_schema(compiler, tokenizer, form):
    guide, text = guide_for(compiler, tokenizer, form), form.write(CALLS)
    assert allows(guide, tokenizer, text) and allows(guide, tokenizer, text + "\n")
    assert [json.loads(each) for _, each in read_pieces(form, [text])[1]] == [c[2] for c in CALLS]
    prose = form.answer_header + '{"a": "<b>"}'
    assert allows(guide, tokenizer, prose)
    assert read_pieces(form, cut(prose, 1)) == ('{"a": "<b>"}', [], "stop")
    for name, arguments in [("other", {}), ("plan_trip", {}), ("plan_trip", {"city": "x" * 13})]:
        wrong = form.write([("abcdefghi", name, arguments)])
        assert not any(allows(guide, tokenizer, space + wrong) for space in ("", " ", "\n\n"))


@every_format
def test_whatever_the_grammar_lets_through_is_a_valid_call(compiler, tokenizer, form):
    guide, rng = guide_for(compiler, tokenizer, form, must_call=True), random.Random(0)
    texts = list(filter(None, (random_text(guide, rng, 600) for _ in range(4))))
    assert texts
    for text in texts:
        content, calls, reason = read_pieces(form, cut(text, 3), calls_come_first=True)
        assert (content, reason) == ("", "tool_calls")
        for name, arguments in calls:
            schema = next(tool.parameters for tool in TOOLS if tool.name == name)
            jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    {
        "hermes": "qwen_3",
        "qwen-xml": "qwen_3_coder",
        "llama-3": "llama",
        "deepseek-v3": "deepseek_r1",
        "deepseek-v3.1": "deepseek_v3_1",
        "deepseek-v3.2": "deepseek_v3_2",
        "glm-4.7": "glm_4_7",
        "kimi-k2": "kimi",
        "gemma-4": "gemma_4",
    }.items(),
)
def test_xgrammar_knows_the_same_format(ours, theirs):
    schema = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    tag = xgrammar.get_model_structural_tag(theirs, tools, "required", reasoning=False)
    text = FORMATS[ours].write([("", "f", {"a": "x", "b": 1})])
    grammar = xgrammar.Grammar.from_structural_tag(tag)
    assert any(_is_grammar_accept_string(grammar, lead + text) for lead in ("", "\n\n"))


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma-4"])
def test_a_schema_that_cannot_be_enforced_frees_only_its_own_tool(compiler, tokenizer, name):
    form, odd = FORMATS[name], Tool("odd", None, {"properties": {"a": {"format": "regex"}}})
    guide = guide_for(compiler, tokenizer, form, [odd, *TOOLS])
    assert allows(guide, tokenizer, form.write([("", "odd", {"z": ["1"], "y": "w"})]))
    assert not allows(guide, tokenizer, form.write([("", "plan_trip", {"z": 1})]))
    with pytest.raises(InvalidRequestError, match="format"):
        guide_for(compiler, tokenizer, form, [odd._replace(strict=True)])


def test_a_guide_writes_only_the_special_tokens_of_its_format(compiler, tokenizer):
    legal = legal_tokens(guide_for(compiler, tokenizer, FORMATS["mistral"]).new_matcher())
    names = {name for name, token in tokenizer.special_tokens.items() if token in legal}
    assert names == {"<|endoftext|>", "[TOOL_CALLS]", "[ARGS]"}


def test_an_answer_that_starts_like_a_bare_call_is_content(compiler, tokenizer):
    form, answer = FORMATS["llama-3"], '{"name": "plan", "age": 3}'
    assert allows(
        guide_for(compiler, tokenizer, form, answer=schema_format(None)), tokenizer, answer
    )
    assert read_pieces(form, cut(answer, 1), calls_come_first=True) == (answer, [], "stop")
    assert allows(guide_for(compiler, tokenizer, form), tokenizer, f"Like so: {answer}")


def test_text_that_only_starts_like_a_mark_is_released():
    assert read_pieces(HERMES, ["1 <", "tool", "s> <tool_"]) == ("1 <tools> <tool_", [], "stop")


def test_a_mark_inside_a_formatted_answer_is_content():
    answer = '{"tag": "<tool_call>"}'
    assert read_pieces(HERMES, list(answer), calls_come_first=True) == (answer, [], "stop")


@pytest.mark.parametrize(("missing", "calls"), [(16, [["plan", '{"a": ']]), (30, []), (55, [])])
def test_a_call_cut_short_is_not_reported_as_made(missing, calls):
    text = HERMES.write([("", "plan", {"a": 1})])[:-missing]
    assert read_pieces(HERMES, [text], must_call=True) == ("", calls, "length")
