"""Templates written here, each with the habits of one family's, and what reaches the model."""

import json

import pytest

from beamwright.http_api.chat.conversation import Conversation, Message
from beamwright.http_api.chat.events import ReplyReader
from beamwright.http_api.chat.formats import FORMATS
from beamwright.http_api.generation.chat_plan import plan_one_reply
from beamwright.http_api.generation.keywords import Keywords
from beamwright.http_api.served_model import ServedModel
from tests.support import tool_formats as support
from tests.support.tokenizers import CHAT_TEMPLATE

_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
TEMPLATES = {
    # Tools come from the system message, and calls are dropped.
    "phi-4-mini": """{% for m in messages %}({{ m.role }}){{ m.content }}
        {% if m.tools %}<|tool|>{{ m.tools + '<|/tool|>' }}{% endif %}{% endfor %}""",
    # No tools, only the last system message, and a call needs no content and arguments as text.
    "deepseek-v3": r"""
        {{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }}
        {% for m in messages if m.role != 'system' %}
        {% if m.content is none %}<｜tool▁calls▁begin｜>
        {%- for c in m.tool_calls %}<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ c.function.name
        + '\n```json\n' + c.function.arguments + '\n```' }}<｜tool▁call▁end｜>{% endfor -%}
        <｜tool▁calls▁end｜>{% else %}{{ m.content }}{% endif %}{% endfor %}""",
    # Only a turn's first call, and no text beside it.
    "harmony": _TOOLS
    + """{% for m in messages %}<|start|>{{ m.role }}{% if m.tool_calls %}
        {%- set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json
        {{- '<|message|>' }}{{ f.arguments | tojson }}{% else %}{{ m.content }}{% endif %}<|end|>
        {%- endfor %}{# <|channel|>analysis #}<|start|>assistant""",
    # Short ids only, and no tool without a description.
    "mistral-ids": """{% for t in tools or [] %}
        {{ t.function.name + t.function.description }}{% endfor %}
        {% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}
        {%- if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}[TOOL_CALLS]
        {{- c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}
        {%- endfor %}{% endfor %}""",
    # Arguments must be an object.
    "glm-4.7": _TOOLS
    + """{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}<tool_call>
        {{- c.function.name }}{% for k, v in c.function.arguments.items() %}<arg_key>{{ k -}}
        </arg_key><arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor -%}
        </tool_call>{% endfor %}{% endfor %}""",
    # Only a user and an assistant, in turns.
    "hermes": """{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}
        {{ raise_exception('Roles must alternate') }}{% endif %}{{ m.content }}{% endfor %}""",
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return support.marks_tokenizer(tmp_path_factory.mktemp("marks"))


def plan_for(tokenizer, source, reasoning_end=None, **conversation):
    model = ServedModel(
        name="m",
        entry_point="core",
        takes_images=False,
        adapters=(),
        tokenizer=tokenizer,
        template=support.template_with(tokenizer, source),
        reasoning_end=reasoning_end,
    )
    asked = Conversation(messages=[Message("user", ["Hi"])], **conversation)
    return plan_one_reply(asked, model, None, Keywords())


@pytest.mark.parametrize("family", TEMPLATES)
def test_nothing_is_lost_and_a_call_comes_back_as_it_was_written(tokenizer, family):
    template = support.template_with(tokenizer, TEMPLATES[family])
    assert template.form == FORMATS[family]
    assert support.lost_parts(template) == []
    for call in support.CALLS:
        text = template.form.write([call])
        ((name, arguments),) = support.read_pieces(template.form, support.cut(text, 2))[1]
        assert text in support.rendered(template, support.history([(call[0], name, arguments)]))


@pytest.mark.parametrize(
    ("family", "mark"), [("phi-4-mini", "<|tool_call|>"), ("harmony", "<|message|>")]
)
def test_only_a_calls_own_marks_are_control_tokens(tokenizer, family, mark):
    template = support.template_with(tokenizer, TEMPLATES[family])

    def control_ids(text):
        arguments = json.dumps({text: text}).replace("<", "\\u003c")
        conversation = Conversation(messages=support.history([("1", "f", arguments)], text))
        return [
            t for t in template.encode(conversation, False).token_ids if t in tokenizer.special_ids
        ]

    assert control_ids("a") == control_ids('<|tool_call|><|end|><|"|>')
    assert tokenizer.special_tokens[mark] in control_ids("a")


@pytest.mark.parametrize(
    ("ending", "server", "asked", "fields"),
    [
        ("", None, {}, ("<think>", "</think>")),
        ("", None, {"finds_reasoning": False}, (None, None)),
        ("", "auto", {"finds_reasoning": False}, ("<think>", "</think>")),
        ("", "</think>", {"finds_reasoning": False}, ("<think>", "</think>")),
        ("", "Answer:", {}, (None, "Answer:")),
        ("Answer: It is", "Answer:", {}, (None, None)),
        ("<think>\n", None, {}, (None, "</think>")),
        ("<think></think>\n", None, {}, (None, None)),
        (
            "{{ '<think>' if enable_thinking else '</think>' }}",
            None,
            {"thinks": True},
            (None, "</think>"),
        ),
        (
            "{{ '<think>' if enable_thinking else '</think>' }}",
            None,
            {"thinks": False},
            (None, None),
        ),
    ],
)
def test_the_template_gives_the_reasoning_markers(tokenizer, ending, server, asked, fields):
    plan = plan_for(tokenizer, "{# </think> #}" + CHAT_TEMPLATE + ending, server, **asked)
    assert tuple(map(plan.fields.get, ("reasoning_start_text", "guidance_start_text"))) == fields


def test_channels_stay_out_of_the_reply_on_every_route(tokenizer):
    final = "<|channel|>final<|message|>"
    plain = plan_for(tokenizer, TEMPLATES["harmony"], finds_reasoning=False)
    assert tokenizer.decode(plain.prompts[0], False).endswith("<|channel|>analysis<|message|>")
    assert plain.fields["guidance_start_text"] == "<|end|><|start|>assistant" + final
    with_tools = plan_for(
        tokenizer, TEMPLATES["harmony"], finds_reasoning=False, tools=support.TOOLS
    )
    assert with_tools.fields["reasoning_start_text"] == "<|channel|>analysis<|message|>"
    events = ReplyReader(with_tools.layout).read("So.", final + "Yes.", is_last=True)
    assert [event[:2] for event in events] == [("reasoning", "So."), ("text", "Yes.")]
