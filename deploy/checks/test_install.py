"""`make install-check`: a plain install, in a new environment outside the checkout, serves."""

import io
import subprocess
import sys

import openai
import pytest

from beamwright_client import Client
from tests.support import server
from tests.support.audio import WHISPER, encoded, opening
from tests.support.docs import ROOT
from tests.support.openai_api import SMOLLM2, sdk_for, user


def wheel_with_the_newest_dependencies(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return list(folder.glob("*.whl"))


def last_commit_with_the_pinned_dependencies(folder):
    return ["--constraint", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}"]


@pytest.mark.parametrize(
    "source", [wheel_with_the_newest_dependencies, last_commit_with_the_pinned_dependencies]
)
def test_it_serves_and_names_a_missing_extra(source, tmp_path, monkeypatch):
    programs = tmp_path / "environment" / "bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run([programs / "pip", "install", "--no-compile", *source(tmp_path)], check=True)
    monkeypatch.setattr(server, "BEAMWRIGHT", [programs / "beamwright"])

    with server.running_server("--kv-cache-tokens=1024", openai=True) as running:
        with Client(running.grpc_url) as client:
            assert "Paris" in client.generate("The capital of France is", max_tokens=4).text
        controls = {"beam_width": 2, "guided_regex": "Yes|No", "bad_words": ["No"]}
        reply = sdk_for(running).chat.completions.create(
            model=SMOLLM2, messages=user("Is it day?"), max_tokens=8, extra_body=controls
        )
        assert reply.choices[0].message.content == "Yes"

    with (
        server.running_server(f"--model={WHISPER}", openai=True) as running,
        pytest.raises(openai.InternalServerError, match="pip install av"),
    ):
        sdk_for(running).audio.transcriptions.create(
            model=WHISPER, file=io.BytesIO(encoded(opening()))
        )
