"""A pytest plugin that runs Triton kernels on the CPU. Load it first: `-p tests.gpu.interpreter`.

Triton reads TRITON_INTERPRET on import, so the interpreter needs a process of its own.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle


def pytest_configure(config):
    # A GPU computes both sides of a `tl.where` in silence; NumPy does not.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
    patches = pytest.MonkeyPatch()
    config.add_cleanup(patches.undo)
    _give_bfloat16_its_arithmetic(patches)
    _round_to_fp8_as_a_card_does(patches)
    _patch_language_once_a_launch(patches)


def _give_bfloat16_its_arithmetic(patches):
    """The interpreter truncates to bfloat16 where a GPU rounds, and multiplies the raw bits."""
    plain_cast, plain_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(builder, source, target):
        if target.scalar != tl.bfloat16:
            return plain_cast(builder, widen(source), target)
        rounded = torch.tensor(widen(source).data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(builder, left, right, *rest):
        return plain_dot(builder, widen(left), widen(right), *rest)

    patches.setattr(InterpreterBuilder, "cast_impl", cast)
    patches.setattr(InterpreterBuilder, "create_dot", dot)


def _round_to_fp8_as_a_card_does(patches):
    """The interpreter's rounding loses a carry into the exponent."""
    plain = InterpreterBuilder.create_fp_to_fp

    def convert(builder, source, target, rounding):
        if target.scalar != tl.float8e4nv:
            return plain(builder, source, target, rounding)
        rounded = torch.tensor(source.data).to(torch.float8_e4m3fn)
        return TensorHandle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)

    patches.setattr(InterpreterBuilder, "create_fp_to_fp", convert)


def _patch_language_once_a_launch(patches):
    """The interpreter rebinds all of `tl` on each call of a helper, which is most of its time."""
    interpreter._patch_lang(tl.standard.sum.fn)
    patches.setattr(InterpretedFunction, "__call__", lambda self, *a, **k: self.rewrite()(*a, **k))
