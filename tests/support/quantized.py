"""Random weights in each quantized layout."""

import torch

from beamwright.kernels.quantized import BITS, UNIT_SPAN, Quantized

LAYOUTS = {
    "int8": ("int8", 32, {"scales": torch.float16}),
    "int4": ("int4", 32, {"scales": torch.float16}),
    "int8 by channel": ("int8", None, {"scales": torch.float32}),
    "int4 with zeros": ("int4", 128, {"scales": torch.bfloat16, "zeros": torch.int8}),
    "int4 with offsets": ("int4", 32, {"scales": torch.float16, "offsets": torch.float16}),
    "int8 with units": (
        "int8",
        16,
        dict.fromkeys(("scales", "offsets"), torch.int8)
        | dict.fromkeys(("scale_units", "offset_units"), torch.float16),
    ),
    "fp8": ("fp8", 128, {"scales": torch.float32}),
    "fp4": ("fp4", 32, {"scales": torch.bfloat16}),
}


def random_quantized(layout, *shape):
    """Its products with normal inputs have a standard deviation near 1."""
    (kind, group, dtypes), (*rows, width) = LAYOUTS[layout], shape
    codes = torch.randint(256, (*rows, width * BITS[kind] // 8), dtype=torch.uint8)
    if kind == "fp8":
        codes[codes & 127 == 127] = 1  # Not NaN.
    size = width**-0.5 / {"int8": 64, "int4": 4, "fp8": 100, "fp4": 3}[kind]
    factors = {}
    for name, dtype in dtypes.items():
        count = -(-width // (UNIT_SPAN if name.endswith("units") else group or width))
        if dtype == torch.int8:
            factors[name] = torch.randint(-4, 4, (*rows, count), dtype=dtype)
        else:
            factors[name] = (size * (torch.rand(*rows, count) * 2 - 1)).to(dtype)
    return Quantized(kind, codes, group or width, **factors)


def served_weights(runner):
    """Every weight as the kernels hold it, dequantized, by its name in transformers' model."""
    weights = runner.model.weights
    state = {name: tensor + 0 for name, tensor in weights._others.items()}
    for name, part in weights.parts.items():
        projection = part.projection
        state[f"{name}.weight"] = projection._oriented(projection._read()[part.start : part.stop])
    for name, experts in weights.experts.items():
        held = experts.packed.dequantize() if experts.is_quantized else experts.packed
        state[name] = experts._oriented(held)
    return state


def weight_bytes(runner):
    """What the runner's model keeps alive, on a CPU with the reference kernels."""
    weights, seen = runner.model.weights, {}
    linears = [part.projection.linear.read() for part in weights.parts.values()]
    pending = [
        *weights._others.values(),
        *linears,
        *(one.packed for one in weights.experts.values()),
    ]
    while pending:
        each = pending.pop()
        each = getattr(each, "weight", each)
        if isinstance(each, torch.Tensor):
            seen[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        else:
            pending += each if isinstance(each, list) else each.planes.values()
    return sum(seen.values())
