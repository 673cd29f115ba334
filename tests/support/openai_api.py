"""What the tests of the OpenAI routes share."""

import http.client
import json
from urllib.parse import urlsplit

import openai
from transformers import AutoTokenizer

from tests.support.tokenizers import save_byte_level_tokenizer

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

# It has the traits of Qwen3's: tools, calls in tags, and reasoning that can be turned off.
TAG_TEMPLATE = """\
{% if tools %}<|im_start|>system
Call these in <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
<think>{% if enable_thinking is false %}</think>

{% endif %}{% endif %}"""

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/City"}},
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"City": {"enum": ["Paris", "Tokyo"]}},
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "get_time"}}


def save_tag_tokenizer(folder):
    """The tags are its last two tokens, and are not special, as in Qwen's."""
    tokenizer = AutoTokenizer.from_pretrained(save_byte_level_tokenizer(folder))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = TAG_TEMPLATE
    tokenizer.save_pretrained(folder)
    return tokenizer


def sdk_for(server, api_key="unused"):
    return openai.OpenAI(base_url=server.openai_url, api_key=api_key, max_retries=0, timeout=120)


def user(content):
    return [{"role": "user", "content": content}]


def start_request(server, path, body, headers=None, method="POST"):
    """For what the SDK would not send. A body that is not bytes or an iterator is sent as JSON."""
    connection = http.client.HTTPConnection(urlsplit(server.openai_url).netloc, timeout=120)
    payload = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, payload, headers or {})
    return connection


def fetch(server, path, body=None, headers=None, method="POST"):
    """The status, and the JSON documents in the answer: one, or one for each event."""
    connection = start_request(server, path, body, headers, method)
    try:
        response = connection.getresponse()
        text = response.read().decode()
    finally:
        connection.close()
    if not response.headers["content-type"].startswith("text/event-stream"):
        return response.status, [_strict_json(text)]
    events = [event.partition("data: ")[2] for event in text.split("\n\n")[:-1]]
    assert text.startswith("event: ") or events.pop() == "[DONE]"
    return response.status, [_strict_json(event) for event in events]


def _strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
