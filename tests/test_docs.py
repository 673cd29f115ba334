"""Every example in the manual runs, here against the default server or in the test it names."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from beamwright.cli import build_parser
from beamwright.commands.engine_flags import engine_config_from
from tests.support.docs import ROOT, examples

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md")),
]
_REQUEST_COMMANDS = ("curl", "beamwright generate")


def is_run_here(example):
    is_request = example.language == "bash" and example.code.startswith(_REQUEST_COMMANDS)
    return not example.tested_in and (example.language == "python" or is_request)


def aimed_at(server, code):
    urls = {
        "8000": server.http_url,
        "8001": server.grpc_url,
        "8002": server.metrics_url,
        "9000": urlsplit(server.openai_url).netloc,
    }
    return re.sub(r"(?:localhost|127\.0\.0\.1):(800[012]|9000)", lambda at: urls[at[1]], code)


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def run_in_shell(server, code):
    functions = f"""
        set -eo pipefail
        curl() {{ command curl --silent --show-error --fail-with-body "$@"; }}
        beamwright() {{ command beamwright "$1" --triton={server.grpc_url} "${{@:2}}"; }}
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", functions + code],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0 and done.stdout.strip(), (code, done.stdout, done.stderr)
    assert '"error"' not in done.stdout, (code, done.stdout)
    return done.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if any(map(is_run_here, examples(page)))])
def test_examples_run(chat_server, page):
    namespace = {"__name__": "__main__"}
    for example in filter(is_run_here, examples(page)):
        code = aimed_at(chat_server, example.code)
        if example.language == "python":
            exec(compile(code, page, "exec"), namespace)
        else:
            run_in_shell(chat_server, code)


def test_the_readmes_curl_line_gives_real_text(chat_server):
    line = next(each.code for each in examples("README.md") if each.code.startswith("curl"))
    answer = run_in_shell(chat_server, aimed_at(chat_server, line))
    assert "Paris" in json.loads(answer)["text_output"]


def serve_commands():
    code = "\n".join(
        each.code for page in PAGES for each in examples(page) if each.language == "bash"
    )
    return re.findall(r"beamwright serve (.*)", code.replace("\\\n", ""))


@pytest.mark.parametrize("flags", serve_commands())
def test_serve_takes_the_manuals_flags(flags):
    """Many name a model that is too large to start here."""
    words = shlex.split(flags, comments=True)
    config = engine_config_from(build_parser().parse_args(["serve", *words]))
    assert "--model" not in words or config.model == words[words.index("--model") + 1]


@pytest.mark.parametrize("page", PAGES)
def test_what_a_page_points_to_exists(page):
    text = (ROOT / page).read_text()
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / link if link else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (link, anchor)
    tests = [ROOT / example.tested_in for example in examples(page) if example.tested_in]
    assert [path for path in tests if not path.exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page})" not in readme] == []
