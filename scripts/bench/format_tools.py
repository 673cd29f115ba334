"""Quantizes a model with each format's own tool. It runs in an environment that has them.

    python -m scripts.bench.format_tools MODEL FOLDER [NAME...]

Each checkpoint gets a `dequantized.pt` beside it: a few layers, as that tool's library reads them.
None uses calibration data, so each is plain rounding to its format.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

GROUP = 64
"""SmolLM2's widths are not multiples of the usual 128."""
DEQUANTIZED = "dequantized.pt"
_LAYERS = tuple(f"model.layers.1.{name}" for name in ("self_attn.k_proj", "mlp.down_proj"))


def llm_compressor(scheme: str, model: str, folder: Path) -> dict[str, Any]:
    import torch
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

    group = preset_name_to_scheme(scheme, ["Linear"])
    if group.weights.group_size:
        group.weights.group_size = GROUP
    if group.weights.block_structure:
        group.weights.block_structure, group.input_activations.group_size = [GROUP, GROUP], GROUP
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    oneshot(plain, recipe=QuantizationModifier(config_groups={"all": group}, ignore=["lm_head"]))
    plain.save_pretrained(folder, save_compressed=True)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    unpacking = CompressedTensorsConfig(run_compressed=False)
    state = AutoModelForCausalLM.from_pretrained(folder, quantization_config=unpacking).state_dict()
    return {layer: state[f"{layer}.weight"] for layer in _LAYERS}


def auto_round(kind: str, is_symmetric: bool, model: str, folder: Path) -> dict[str, Any]:
    import torch
    from auto_round import AutoRound
    from safetensors.torch import load_file

    settings = {"bits": 4, "group_size": GROUP, "sym": is_symmetric, "iters": 0}
    rounder = AutoRound(model, disable_opt_rtn=True, device_map="cpu", **settings)
    rounder.quantize_and_save(str(folder), format=kind)
    for file in list(next(folder.rglob("config.json")).parent.iterdir()):
        file.rename(folder / file.name)
    state = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}

    def dequantized(layer: str) -> Any:
        parts = {name: state[f"{layer}.{name}"] for name in ("qweight", "qzeros", "scales")}
        if kind == "auto_awq":
            from auto_round.export.export_to_awq.utils import dequantize_gemm

            return dequantize_gemm(*parts.values(), 4, GROUP).T
        from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

        inputs, outputs = 8 * len(parts["qweight"]), parts["qweight"].shape[1]
        linear = QuantLinear(4, GROUP, inputs, outputs, False)
        linear.load_state_dict(parts, strict=False)
        return linear(torch.eye(inputs)).T

    return {layer: dequantized(layer) for layer in _LAYERS}


TOOLS: dict[str, Callable[[str, Path], dict[str, Any]]] = {
    "W8A8": partial(llm_compressor, "W8A8"),
    "W4A16_ASYM": partial(llm_compressor, "W4A16_ASYM"),
    "FP8_BLOCK": partial(llm_compressor, "FP8_BLOCK"),
    "GPTQ": partial(auto_round, "auto_gptq", True),
    "AWQ": partial(auto_round, "auto_awq", False),
}


def main(model: str, root: str, *names: str) -> None:
    import torch

    os.chdir(root)  # The tools leave logs where they run.
    for name in names or TOOLS:
        if not Path(name, DEQUANTIZED).exists():
            torch.save(TOOLS[name](model, Path(name).absolute()), Path(name, DEQUANTIZED))


if __name__ == "__main__":
    main(*sys.argv[1:])
