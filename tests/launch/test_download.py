import os
import subprocess

import pytest

from beamwright.launch.download import choose_files
from beamwright.launch.workspace import python_module

SETTINGS = ["config.json", "merges.txt", "tokenizer.model", "chat_template.jinja"]
UNUSED = ["README.md", "64.tflite", "tf_model.h5", "onnx/config.json", "training_args.bin"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [
        (
            ["pytorch_model.bin", "model.safetensors", "model.fp16.safetensors"],
            ["model.safetensors"],
        ),
        (["consolidated.safetensors", "original/model.safetensors", *SHARDS], SHARDS),
        (["pytorch_model.bin", "rust_model.ot"], ["pytorch_model.bin"]),
        (["adapter_model.bin", "adapter_model.safetensors"], ["adapter_model.safetensors"]),
        (["model-q4.gguf"], []),
    ],
)
def test_weights_come_in_one_format(offered, chosen):
    assert choose_files([*SETTINGS, *UNUSED, *offered], with_code=False) == (SETTINGS, chosen)


def test_code_comes_only_when_trusted():
    assert choose_files(["modeling.py"], with_code=False) == ([], [])
    assert choose_files(["modeling.py"], with_code=True) == (["modeling.py"], [])


def test_a_cached_model_needs_no_network(gpt2_server):
    command = python_module("beamwright.launch.download", "--model=openai-community/gpt2")
    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    finished = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert (finished.returncode, finished.stdout, finished.stderr) == (0, "", "")
