"""Compiles the GPU set for a card that need not be there, and prints what came out as JSON.

    python -m tests.gpu.cross_compile CAPABILITY [MODEL...]

The real launchers are called, with launching turned off, so these are the very variants that a
server compiles: first in its warm-up, then any that a later batch would still ask for.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from beamwright.kernels import gpu
from beamwright.kernels.interface import AttentionBatch
from beamwright.models.caches.layers import AttentionLayer, ConvLayer, Layers, ScanLayer
from beamwright.scheduling.cache_spec import Reach
from beamwright.worker.checks.kernel_trials import ModelShape, all_trials, copy_to
from beamwright.worker.checks.quantized_trials import QuantizedShape
from tests.support.quantized import LAYOUTS, random_quantized


def _shape(dtype, vocab_size, heads, kv_heads, head_dim, gated_width=None, **traits):
    states, experts = traits.pop("states", ()), traits.pop("experts", ())
    quantized = traits.pop("quantized", ())
    traits.setdefault("value_dim", head_dim)
    layer = AttentionLayer(heads=heads, kv_heads=kv_heads, head_dim=head_dim, **traits)
    return ModelShape(
        layers=Layers((layer,), states),
        experts=experts,
        quantized=quantized,
        vocab_size=vocab_size,
        hidden_size=min(heads * head_dim, 8192),
        dtype=dtype,
        gated_width=gated_width,
    )


def _quantized(*layouts, **traits):
    return tuple(QuantizedShape(random_quantized(each, 4, 4096), 256, **traits) for each in layouts)


MIXERS = (
    ConvLayer(4, 8192, has_bias=True),
    ScanLayer(32, 16, 128, 128, 1, has_rates=False, has_beta=True),  # Qwen3.5
    ScanLayer(128, 8, 128, 64, 1, has_rates=False, has_beta=False),  # Mamba 2
    ScanLayer(32, 1, 16, 256, 256, has_rates=True, has_beta=False),  # Jamba
)
MODELS = {
    "llama-3-8b": _shape(torch.bfloat16, 128256, 32, 8, 128, gated_width=14336),
    "gemma-2-9b": _shape(torch.float16, 128256, 16, 8, 256, softcap=50.0),
    "gpt2": _shape(torch.float32, 50257, 12, 12, 64),
    "gpt-oss": _shape(
        torch.bfloat16, 128256, 64, 8, 64, has_sinks=True, experts=((32, 5760, 2880),)
    ),
    "deepseek-v3": _shape(torch.bfloat16, 128256, 128, 1, 576, value_dim=512, is_latent=True),
    "bloom": _shape(torch.bfloat16, 128256, 32, 32, 128, has_slopes=True),
    "llama-4": _shape(torch.bfloat16, 128256, 40, 8, 128, reach=Reach(8192, is_chunked=True)),
    "mixers": _shape(torch.bfloat16, 128256, 32, 8, 128, states=MIXERS, experts=((8, 1024, 2048),)),
    "t5": _shape(torch.bfloat16, 128256, 64, 64, 64, num_biases=289, has_cross_attention=True),
    "whisper": _shape(torch.float16, 51866, 20, 20, 64, has_cross_attention=True),
    "4-bit": _shape(
        *(torch.bfloat16, 128256, 32, 8, 128, 14336),
        scale_size=2,
        quantized=_quantized("int4 with zeros", has_bias=True) + _quantized("fp4", is_experts=True),
    ),
    "8-bit": _shape(
        torch.bfloat16, 128256, 32, 8, 128, quantized=_quantized("int8 with units", "fp8")
    ),
    "every-layout": _shape(
        torch.float16, 300, 32, 8, 64, 96, scale_size=2, quantized=_quantized(*LAYOUTS)
    ),
    "every-layout-float32": _shape(
        torch.float32, 300, 32, 8, 64, 96, scale_size=2, quantized=_quantized(*LAYOUTS)
    ),
    "phi-3": _shape(torch.bfloat16, 32064, 32, 32, 96, gated_width=8192),
    "smollm2": _shape(torch.bfloat16, 49152, 9, 3, 64, gated_width=1536),
    "llama-3-8b-float32": _shape(torch.float32, 128256, 32, 8, 128, gated_width=14336),
    "gemma-2-9b-float32": _shape(torch.float32, 128256, 16, 8, 256, softcap=50.0),
    "one-kv-head": _shape(torch.bfloat16, 128256, 71, 1, 64),
    "widest-head": _shape(torch.bfloat16, 128256, 8, 2, 512),
    "odd-head": _shape(torch.float16, 300, 6, 2, 10, gated_width=100),
}
FIXED_BY_THE_MODEL = {
    "paged_attention": (7, 8, 9, 10),
    "causal_conv": (1, 2, 3),
    "scan": (4,),
    "grouped_product": (1, 3),
    "quantized_product": (1, 2),
    "copy_blocks": (0,),
}
"""The arguments that no batch changes."""


def main(capability, *models):
    compiled = _compile_instead_of_launching(int(capability))
    report = []
    for model in models or MODELS:
        for phase, vary in (
            ("warm-up", lambda _, arguments: [arguments]),
            ("later", _other_batches),
        ):
            known = set(compiled)
            for name, arguments in all_trials(MODELS[model]):
                for varied in vary(
                    name, [copy_to(each, torch.device("cpu")) for each in arguments]
                ):
                    getattr(gpu, name)(*varied)
            fresh = [kernel for key, kernel in compiled.items() if key not in known]
            report += [{"model": model, "phase": phase, **_describe(each)} for each in fresh]
    print(json.dumps(report))


def _compile_instead_of_launching(capability):
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    absent_card = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(absent_card)
    return compiled


def _other_batches(name, arguments):
    """Other sizes, and slices off their alignment. Nothing runs, so values do not matter."""
    fixed = FIXED_BY_THE_MODEL.get(name, ())
    return [
        [each if at in fixed else _resize(each, size) for at, each in enumerate(arguments)]
        for size in (1, 16, 33)
    ]


def _resize(value, size):
    if isinstance(value, AttentionBatch):
        tables = torch.zeros(size * size + 1, dtype=torch.int32)[1:].view(size, size)
        return replace(
            value,
            query_starts=_resize(value.query_starts, size),
            context_lengths=_resize(value.context_lengths, size)[:size],
            block_tables=tables,
            max_query_length=size,
            max_context_length=size**3,
        )
    if isinstance(value, torch.Tensor) and value.ndim == 1 and len(value) <= 5:
        return value.new_zeros(size + 2)[1:]
    if isinstance(value, torch.Tensor) and value.ndim in (2, 3):
        is_logits = value.dtype == torch.float32
        return value.new_empty(size + is_logits, *value.shape[1:])[is_logits:]
    return size if isinstance(value, int) else value


def _describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "kernel": kernel.name,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "fp8_products": bool(re.search(r"mma\S*e4m3", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
