"""SmolVLM on the real server, against transformers, and the examples in docs/pipelines.md."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download
from PIL import Image, ImageDraw

from tests.support.docs import blocks
from tests.support.server import running_server
from tests.support.vision import VisionOracle, url_of
from tests.support.wire import EntryPoint

pytestmark = pytest.mark.extended

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "<|im_start|>User:<image>What is in this picture?<end_of_utterance>\nAssistant:"
MAX_TOKENS = 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The model as it is, but that an image makes one tile and not up to 17."""
    folder = tmp_path_factory.mktemp("smolvlm")
    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    for file in Path(source).iterdir():
        if file.name != "preprocessor_config.json":
            (folder / file.name).symlink_to(file)
    settings = json.loads(Path(hf_hub_download(MODEL, "preprocessor_config.json")).read_text())
    settings["size"] = settings["max_image_size"]
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = (f"--model={folder}", "--dtype=float32", "--kv-cache-tokens=1024")
    with running_server(*flags, "--pipeline=multimodal", openai=True) as server:
        yield server


@pytest.fixture(scope="module")
def picture():
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((80, 40, 240, 200), "red")
    return image


def test_greedy_and_beams_equal_transformers(server, folder, picture):
    fields = {"max_tokens": MAX_TOKENS, "end_id": -1, "exclude_input_in_output": True}
    fields |= {"image_url_input": url_of(picture), "return_log_probs": True}
    greedy = EntryPoint(server, "ensemble", folder, **fields).start(PROMPT)
    beams = EntryPoint(server, "tensorrt_llm_bls", folder, **fields).start(PROMPT, beam_width=3)

    oracle = VisionOracle(folder)
    inputs = oracle.inputs(PROMPT, [picture])
    assert greedy.answer().ids == oracle.generate(inputs, MAX_TOKENS)[0]
    ids, result = oracle.generate(inputs, MAX_TOKENS, num_beams=3, length_penalty=0)
    assert beams.answer().ids == ids
    np.testing.assert_allclose(beams.answer()["beam_scores"], result.sequences_scores, 0, 1e-3)


def test_the_examples_see_the_picture(server, picture, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    picture.save("picture.png")
    code = "\n".join(blocks("docs/pipelines.md", "python"))
    code = code.replace("localhost:8001", server.grpc_url)
    exec(code.replace("http://localhost:9000/v1", server.openai_url), {})
    through_openai, through_triton = capsys.readouterr().out.splitlines()
    assert through_openai == through_triton
    assert "red" in through_triton.lower()


def test_the_terminal_says_that_the_small_cache_shortens_the_context(server):
    assert "to 1024 tokens, all that the KV cache holds. Raise --kv-cache-tokens" in server.log()
