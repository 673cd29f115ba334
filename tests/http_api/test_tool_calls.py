import json

import pytest
from beamwright.http_api.chat.tool_calls import ToolCallReader, write_call
from hypothesis import given, settings
from hypothesis import strategies as st

AWKWARD_TEXT = st.lists(
    st.sampled_from(["a", " ", "\n", "}", '"', "<", "é", "}\n</tool_call>", '", "arguments": '])
).map("".join)
ARGUMENTS = st.recursive(
    AWKWARD_TEXT, lambda inner: st.dictionaries(AWKWARD_TEXT, inner, max_size=2)
)


def read_all(pieces, calls_come_first=False):
    reader = ToolCallReader(calls_come_first)
    content, calls = "", []
    for position, piece in enumerate(pieces, 1):
        text, news = reader.read(piece, last=position == len(pieces))
        content += text
        assert len({call.index for call in news}) == len(news)
        for call in news:
            if call.id:
                calls.append([call.name, ""])
            calls[call.index][1] += call.arguments
    return content, calls, reader.made_calls


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(AWKWARD_TEXT, st.lists(ARGUMENTS, max_size=3), st.integers(1, 20))
def test_calls_are_read_back_however_the_text_is_cut(lead, all_arguments, size):
    text = lead + "\n".join(write_call(f"f{i}", a) for i, a in enumerate(all_arguments))
    pieces = [text[start : start + size] for start in range(0, len(text) + 1, size)]
    content, calls, made_calls = read_all(pieces)
    assert (content, calls, made_calls) == read_all([text])
    assert content == (lead.rstrip() if all_arguments else lead)
    assert [(name, json.loads(arguments)) for name, arguments in calls] == [
        (f"f{i}", arguments) for i, arguments in enumerate(all_arguments)
    ]
    assert made_calls == bool(all_arguments)


def test_text_that_only_starts_like_a_tag_is_released():
    assert read_all(["1 <", "tool", "s> <tool_"]) == ("1 <tools> <tool_", [], False)


@pytest.mark.parametrize(
    ("missing", "calls"), [(5, [["f", '{"a": 1}']]), (16, [["f", '{"a": ']]), (30, [])]
)
def test_a_call_cut_short_does_not_count_as_made(missing, calls):
    assert read_all([write_call("f", {"a": 1})[:-missing]])[1:] == (calls, False)


def test_a_tag_inside_a_formatted_answer_is_content():
    answer = '{"tag": "<tool_call>"}'
    assert read_all(list(answer), calls_come_first=True) == (answer, [], False)
    assert read_all(list(write_call("f", {})), calls_come_first=True) == ("", [["f", "{}"]], True)


def test_a_required_call_cut_inside_its_tag_is_no_content():
    assert read_all(["<", "tool"], calls_come_first=True) == ("", [], False)
