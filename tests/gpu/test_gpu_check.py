"""`make gpu-check`. Its rehearsal is also what runs the GPU kernels in Triton's interpreter."""

import os
import re
import subprocess
import sys

import pytest
import torch

from beamwright.kernels import gpu
from scripts.bench.harness import ROOT
from scripts.gpu_check import benchmarks
from scripts.gpu_check.host import idle_share
from scripts.gpu_check.sizes import REHEARSAL
from tests.support.marks import extended

ABSENT_BESIDE_A_GPU = ("xgrammar", "tritonclient", "pytriton", "jsonschema", "fastapi")


def gpu_check(*flags, **environment):
    command = [sys.executable, "-m", "scripts.gpu_check", *flags]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


@pytest.fixture
def rehearse(tmp_path):
    for name in ABSENT_BESIDE_A_GPU:
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is not installed')")

    def run(*stages):
        done = gpu_check("--rehearse", *stages, PYTHONPATH=str(tmp_path))
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.mark.parametrize(
    ("stage", "fewest"), [("kernels", 100), ("engine", 1), extended("float16", 30)]
)
def test_the_gpu_kernels_pass_in_the_interpreter(rehearse, stage, fewest):
    (passed,) = re.findall(r"(\d+) passed", rehearse(stage).stdout)
    assert int(passed) >= fewest


@pytest.mark.extended
def test_every_benchmark_runs_on_the_simulated_card(rehearse):
    done = rehearse("benchmarks")
    assert len(re.findall(r"(×|ms): (met|missed)", done.stdout)) == 5
    timed = set(re.findall(r"\w+", done.stdout.partition("== benchmarks")[2]))
    assert set(gpu.__all__) - timed == {"prepare_linear", "pack_groups"}


def test_a_benchmark_that_fails_does_not_stop_the_next(card, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "paged_attention", None)
    assert benchmarks.run(["attention", "kernels"], REHEARSAL) == ["attention"]
    assert "| top_candidates |" in capsys.readouterr().out


def test_the_card_is_idle_between_its_later_spans():
    start_up = [(0, 1), (50, 51), (60, 61), (70, 71)]
    assert idle_share([(108, 110), (100, 106), (101, 102), (106, 107), *start_up]) == 0.1
    assert idle_share([]) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="This machine has a GPU.")
def test_without_a_gpu_it_fails_rather_than_pass_on_the_simulation():
    done = gpu_check()
    assert done.returncode == 1 and "sees no GPU" in done.stderr
