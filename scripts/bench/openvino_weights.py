"""Gives an OpenVINO model 8- or 4-bit weights, as the graph that its runtime takes for compressed.

OpenVINO's own tool for this comes with telemetry. Only speed is compared, so the rounding is plain.
"""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from openvino import opset13 as ops

_GROUP = 64


def compressed(source: Path, bits: int) -> Path:
    """int8 has a scale for each row, as in that tool. The output layer is int8 either way."""
    folder = source.with_name(f"{source.name}-int{bits}")
    if not folder.exists():
        model = openvino.Core().read_model(source / "openvino_model.xml")
        for node in model.get_ordered_ops():
            if node.get_type_name() == "Convert" and _is_weight(node):
                weight = node.input_value(0).get_node().get_data(dtype=np.float32, copy=True)
                own_bits = 8 if len(weight) > 8 * weight.shape[1] else bits
                node.output(0).replace(_unpacking(weight, own_bits).output(0))
        unfinished = folder.with_suffix(".part")
        shutil.copytree(source, unfinished, dirs_exist_ok=True)
        openvino.save_model(model, unfinished / "openvino_model.xml", compress_to_fp16=False)
        unfinished.rename(folder)
    return folder


def _is_weight(conversion: Any) -> bool:
    source = conversion.input_value(0)
    return source.get_node().get_type_name() == "Constant" and len(source.get_shape()) == 2


def _unpacking(weight: np.ndarray, bits: int) -> Any:
    groups = weight if bits == 8 else weight.reshape(len(weight), -1, _GROUP)
    scales = (np.abs(groups).max(-1, keepdims=True) / (2 ** (bits - 1) - 1)).clip(1e-7)
    center, kind = 2 ** (bits - 1), openvino.Type.u8 if bits == 8 else openvino.Type.u4

    def stored(values: np.ndarray) -> Any:
        codes = values.astype(np.uint8).ravel()
        tensor = openvino.Tensor(kind, values.shape)
        tensor.data[:] = codes.reshape(values.shape) if bits == 8 else codes[::2] | codes[1::2] << 4
        return ops.convert(openvino.op.Constant(tensor), np.float16)

    codes, zeros = stored(np.rint(groups / scales) + center), stored(np.full(scales.shape, center))
    values = ops.multiply(ops.subtract(codes, zeros), ops.constant(scales.astype(np.float16)))
    return ops.convert(
        values if bits == 8 else ops.reshape(values, weight.shape, False), np.float32
    )
