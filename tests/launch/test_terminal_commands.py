"""`beamwright generate` and `beamwright chat` against running servers."""

import io
import json

import openai

from beamwright.cli import main

COUNTING = "one, two, three, four,"


def generate(server, capsys, *argv):
    assert main(["generate", f"--triton={server.grpc_url}", *argv]) == 0
    return capsys.readouterr()


def test_generate_prints_the_continuation(gpt2_server, capsys):
    assert generate(gpt2_server, capsys, COUNTING, "--max-tokens=4").out == " five, six,\n"


def test_generate_reads_standard_input_and_takes_list_fields(gpt2_server, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(COUNTING))
    flags = ("--stop-words=zebra", "--stop-words=ix, sev", "--no-include-stop-words")
    assert generate(gpt2_server, capsys, "-", *flags).out == " five, s\n"


def test_generate_prints_a_line_for_each_beam(gpt2_server, capsys):
    lines = generate(gpt2_server, capsys, COUNTING, "--max-tokens=4", "--beam-width=3").out
    beams = [json.loads(line) for line in lines.splitlines()]
    assert beams[0] == " five, six,"
    assert len(set(beams)) == 3


def test_generate_shows_the_servers_refusal_in_one_line(gpt2_server, capsys):
    assert main(["generate", f"--triton={gpt2_server.grpc_url}", "Hi", "--end-id=50257"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "end_id" in line


def test_chat_keeps_the_conversation_until_cleared(chat_server, capsys, monkeypatch):
    first, second = "My name is Ada.", "What is my name?"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{first}\n\n{second}\n/clear\n{second}\n"))
    flags = [f"--url={chat_server.openai_url}", "--temperature=0", "--max-tokens=6"]
    assert main(["chat", *flags]) == 0

    sdk = openai.OpenAI(base_url=chat_server.openai_url, api_key="unused")
    model = sdk.models.list().data[0].id

    def reply(*turns):
        messages = [
            {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)
        ]
        answer = sdk.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=6
        )
        return answer.choices[0].message.content

    replies = [reply(first), reply(first, reply(first), second), reply(second)]
    assert replies[1] != replies[2]
    assert capsys.readouterr().out == "".join(f"{text}\n" for text in replies)
