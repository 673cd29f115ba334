"""One server on a hub checkpoint's second revision, which has a SentencePiece-style tokenizer.

The hub is a cache folder of the test's own, used offline. The first revision has other files.
"""

import asyncio
import json
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from beamwright.errors import ConfigError
from beamwright.http_api.backend import Backend
from beamwright.http_api.openai.plans import chat_plan
from beamwright.http_api.openai.schemas import ChatBody
from beamwright.http_api.served_model import ServedModel
from beamwright.http_api.settings import OpenAISettings
from beamwright.text.tokenizer import Tokenizer
from tests.support.openai_api import GPT2, fetch, sdk_for, user
from tests.support.server import BEAMWRIGHT, HOST, free_ports, running_server, wait_until
from tests.support.tiny_models import save_tiny_model
from tests.support.tokenizers import save_metaspace_tokenizer
from tests.support.wire import EntryPoint, Everywhere

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

NAME = "beamwright-tests/tiny"
PROMPT = "one, two, three"
END_ID, SUPPRESSED = 2, 300
VALUES = {"temperature": 3.0, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.5}
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 0, "repetition_penalty": 1}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    repository = cache / f"models--{NAME.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    for ref, digit, hidden_size in (("main", "a", 32), ("v2", "b", 64)):
        (repository / "refs" / ref).write_text(digit * 40)
        folder = save_tiny_model(
            repository / "snapshots" / (digit * 40), hidden_size=hidden_size, eos_token_id=END_ID
        )
    save_metaspace_tokenizer(folder)
    settings = {"do_sample": True, "eos_token_id": END_ID, "suppress_tokens": [SUPPRESSED]}
    Path(folder, "generation_config.json").write_text(json.dumps(settings | VALUES))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(cache))
        patch.setenv("HF_HUB_OFFLINE", "1")
        flags = (f"--model={NAME}", "--revision=v2", "--generation-config=auto", "--dtype=float32")
        with running_server(*flags, "--kernels=reference", openai=True) as server:
            patch.undo()
            with sdk_for(server) as sdk:
                yield SimpleNamespace(
                    cache=cache,
                    folder=folder,
                    server=server,
                    sdk=sdk,
                    tokenizer=Tokenizer.load(folder),
                    tensors=Everywhere(server, folder, exclude_input_in_output=True, max_tokens=12),
                )


def saying(*token_ids):
    """Fields that make any model say these distinct tokens in order."""
    return {
        "logit_bias_ids": list(token_ids),
        "logit_bias_values": [1000.0 * count for count in range(len(token_ids), 0, -1)],
        "presence_penalty": 1e5,
        "prompt_ignore_length": 1000,
        "repetition_penalty": 1.0,
    }


def complete(hub, prompt=PROMPT, **fields):
    return hub.sdk.completions.create(model=NAME, prompt=prompt, max_tokens=12, extra_body=fields)


def chat(hub, stream=False, **fields):
    reply = hub.sdk.chat.completions.create(
        model=NAME, messages=user("Hi"), max_tokens=12, stream=stream, extra_body=fields
    )
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


def test_every_process_has_the_revisions_tokenizer(hub):
    token_ids = hub.tokenizer.encode(PROMPT)
    answer = hub.tensors.ask(PROMPT, exclude_input_in_output=False, temperature=0)
    assert answer.ids[0][: len(token_ids)] == token_ids
    assert complete(hub).usage.prompt_tokens == len(token_ids)
    postprocessing = EntryPoint(hub.server, "postprocessing", hub.folder)
    assert postprocessing.ask(TOKENS_BATCH=[token_ids])["OUTPUT"] == PROMPT.encode()


def test_the_checkpoints_values_fill_unset_fields(hub):
    filled = hub.tensors.ask(PROMPT, seed=1, end_id=-1)
    assert filled.ids == hub.tensors.ask(PROMPT, seed=1, end_id=-1, **VALUES).ids
    assert [complete(hub, seed=1, end_id=-1).choices[0].text] == filled.texts


@pytest.mark.parametrize("name", NEUTRAL)
def test_a_field_set_to_its_default_is_not_unset(hub, name):
    # With 100 tokens, each of the values changes some draw.
    common = {"seed": 1, "end_id": -1, "max_tokens": 100}
    explicit = hub.tensors.ask(PROMPT, **common, **{name: NEUTRAL[name]})
    assert explicit.ids != hub.tensors.core.ask(PROMPT, **common).ids
    reply = complete(hub, **common, **{name: NEUTRAL[name]})
    assert [reply.choices[0].text] == explicit.texts


def test_beams_take_none_of_the_sampling_values(hub):
    for width in (1, 2):
        best = hub.tensors.ask(PROMPT, beam_width=width, temperature=0, end_id=-1).texts[0]
        reply = complete(hub, use_beam_search=True, best_of=width, end_id=-1)
        assert reply.choices[0].text == best


@pytest.mark.parametrize("end_id", [0, END_ID], ids=["tokenizer's", "configs'"])
def test_either_end_id_ends_the_reply(hub, end_id):
    (word,) = hub.tokenizer.encode_word(",")
    fields = saying(SUPPRESSED, word, end_id)
    answer = hub.tensors.ask(PROMPT, **fields)
    assert (answer.ids, answer.reasons) == ([[word]], ["end_id"])
    assert chat(hub, **fields) == ","


def test_a_prompt_that_starts_with_bos_has_one(hub):
    expected = hub.tokenizer.encode("<s>one", add_special_tokens=False)
    for point in hub.tensors.points[1:]:
        answer = point.ask("<s>one", exclude_input_in_output=False, **saying(END_ID))
        assert answer.ids == [expected]
    assert complete(hub, "<s>one").usage.prompt_tokens == len(expected)


def test_a_chat_drops_the_first_tokens_space_and_a_completion_keeps_it(hub):
    fields = saying(*hub.tokenizer.encode_word(" two one"), END_ID)
    assert chat(hub, **fields) == chat(hub, stream=True, **fields) == "two one"
    assert complete(hub, **fields).choices[0].text == " two one"


def test_a_template_saved_with_a_byte_order_mark_gives_the_clean_prompt(hub, tmp_path):
    marked = shutil.copytree(hub.folder, tmp_path / "marked")
    template = marked / "chat_template.jinja"
    template.write_text(template.read_text(), encoding="utf-8-sig")
    body = ChatBody.model_validate({"messages": user("Hi")})
    models = (
        ServedModel.load(OpenAISettings(), {"tokenizer_dir": str(f)}) for f in (hub.folder, marked)
    )
    clean, saved = (chat_plan(body, model).prompts for model in models)
    assert saved == clean


def test_a_space_that_a_guide_spells_stays(hub):
    model = ServedModel.load(OpenAISettings(), {"tokenizer_dir": hub.folder})
    guide = {"guided_decoding_guide_type": "choice", "guided_decoding_guide": '[" two"]'}
    bodies = (ChatBody.model_validate({"messages": user("Hi"), **more}) for more in ({}, guide))
    assert [chat_plan(body, model).layout.drops_first_space for body in bodies] == [True, False]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_of_a_special_token_and_text_fires(hub, stream):
    fields = saying(*hub.tokenizer.encode_word(",<|im_start|> two one"))
    stop = "<|im_start|> two"
    answer = hub.tensors.ask(PROMPT, stop_words=[stop], stream=stream, **fields)
    assert (answer.texts, answer.reasons) == ([", two"], ["stop_words"])
    assert chat(hub, stream, stop=stop, **fields) == ","


def test_piped_text_is_utf8_with_or_without_a_mark(hub):
    def pipe(command, data):
        done = subprocess.run([*BEAMWRIGHT, *command], input=data, capture_output=True)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    generate = ["generate", "-", f"--triton={hub.server.grpc_url}", "--max-tokens=12", "--top-k=1"]
    (clean,) = hub.tensors.ask("café", top_k=1).texts
    assert pipe(generate, "café".encode("utf-8-sig")) == (0, f"{clean}\n", "")
    for command in (generate, ["chat", f"--url={hub.server.openai_url}"]):
        status, _, error = pipe(command, "café\n".encode("cp1252"))
        assert (status, error.count("\n")) == (1, 1) and "must be UTF-8" in error


class Switch(socketserver.ThreadingTCPServer):
    """One address with one Triton after another behind it, which spares starting them."""

    daemon_threads = True

    def __init__(self):
        super().__init__((HOST, 0), None)
        self.url = f"{HOST}:{self.server_address[1]}"
        self.target, self.callers = None, []

    def point_at(self, server):
        self.target = server
        while self.callers:
            with suppress(OSError):
                self.callers.pop().shutdown(socket.SHUT_RDWR)

    def finish_request(self, caller, _):
        if self.target:
            self.callers.append(caller)
            with socket.create_connection(self.target.grpc_url.split(":")) as callee:
                threading.Thread(target=self.copy, args=(callee, caller), daemon=True).start()
                self.copy(caller, callee)

    @staticmethod
    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)


@pytest.fixture
def switch():
    with Switch() as switch:
        threading.Thread(target=switch.serve_forever, daemon=True).start()
        yield switch
        switch.shutdown()


@contextmanager
def routes_before(switch):
    (port,) = free_ports(1)
    command = [*BEAMWRIGHT, "openai", f"--triton={switch.url}", f"--port={port}"]
    with subprocess.Popen(command) as process:
        try:
            yield SimpleNamespace(openai_url=f"http://{HOST}:{port}/v1")
        finally:
            process.terminate()


def test_the_routes_follow_a_change_of_model(hub, gpt2_server, switch, monkeypatch, tmp_path):
    cache = shutil.copytree(hub.cache, tmp_path / "hub")
    gpt2 = f"models--{GPT2.replace('/', '--')}"
    (cache / gpt2).symlink_to(Path(HF_HUB_CACHE, gpt2))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def ask(server, **body):
        with suppress(ConnectionError):
            status, [reply] = fetch(
                server, "/v1/completions", {"prompt": PROMPT, "seed": 1, **body}
            )
            return status, reply.get("model"), reply.get("choices")
        return 503, None, None

    with routes_before(switch) as routes:
        for server in (gpt2_server, hub.server):
            switch.point_at(server)
            answers = []
            wait_until(lambda seen=answers: seen.append(ask(routes)) or seen[-1][0] != 503, 90)
            assert answers[-1] == ask(server)
        assert ask(routes, model=GPT2)[0] == 404


def test_a_restart_reads_the_same_path_again(gpt2_server, switch, monkeypatch):
    loads = []
    model = SimpleNamespace(entry_point="tensorrt_llm")
    monkeypatch.setattr(ServedModel, "load", lambda *_: loads.append(model) or model)

    async def restart():
        backend = Backend(OpenAISettings(triton_url=switch.url))
        following = asyncio.create_task(backend.follow())
        for count in (1, 2):
            switch.point_at(gpt2_server)
            await asyncio.to_thread(wait_until, lambda count=count: len(loads) == count)
            assert await backend.model() is model and len(loads) == count
            switch.point_at(None)
            await asyncio.to_thread(wait_until, lambda: backend._loaded is None)
        following.cancel()
        await backend.client.close()

    asyncio.run(restart())


def test_a_given_tokenizer_is_not_used_for_another_model(hub, gpt2_server, switch):
    async def change():
        backend = Backend(OpenAISettings(triton_url=switch.url, tokenizer=hub.folder))
        try:
            for server in (hub.server, gpt2_server):
                switch.point_at(server)
                # The first question may still go over the connection that was cut.
                await backend.client.is_ready()
                while not await backend.client.is_ready():
                    await asyncio.sleep(0.05)
                await backend.model()
        finally:
            await backend.client.close()

    with pytest.raises(ConfigError, match=f"now serves {GPT2}, but --tokenizer was given"):
        asyncio.run(change())
