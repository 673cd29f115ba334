"""`make gpu-check`. Its rehearsal is also what runs the GPU kernels in Triton's interpreter."""

import os
import re
import subprocess
import sys

import pytest
import torch

from scripts.bench.harness import ROOT

ABSENT_BESIDE_A_GPU = ("xgrammar", "tritonclient", "pytriton", "jsonschema", "fastapi")


def gpu_check(*flags, **environment):
    command = [sys.executable, "-m", "scripts.gpu_check", *flags]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_the_kernel_suite_and_the_engine_pass_in_the_interpreter(tmp_path):
    for name in ABSENT_BESIDE_A_GPU:
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is not installed')")
    done = gpu_check("--rehearse", PYTHONPATH=str(tmp_path), OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stdout + done.stderr
    kernel_tests, engine_tests = map(int, re.findall(r"(\d+) passed", done.stdout))
    assert kernel_tests > 100 and engine_tests
    assert len(re.findall(r"×: (met|missed)", done.stdout)) == 3


@pytest.mark.skipif(torch.cuda.is_available(), reason="This machine has a GPU.")
def test_without_a_gpu_it_fails_rather_than_pass_on_the_simulation():
    done = gpu_check()
    assert done.returncode == 1 and "sees no GPU" in done.stderr
