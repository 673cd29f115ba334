"""The kernels in plain torch: slow, short, and the oracle for the tuned sets."""

from beamwright.kernels.reference.decoding import (
    add_bias,
    apply_masks,
    apply_penalties,
    draw,
    find_cutoffs,
    log_softmax,
    top_candidates,
)
from beamwright.kernels.reference.linear import quantized_product
from beamwright.kernels.reference.model import (
    add_low_rank,
    add_rms_norm,
    causal_conv,
    copy_blocks,
    grouped_product,
    pack_groups,
    paged_attention,
    prepare_linear,
    rotate_and_cache,
    scan,
    silu_gate,
    write_cache,
)

__all__ = [
    "add_bias",
    "add_low_rank",
    "add_rms_norm",
    "apply_masks",
    "apply_penalties",
    "causal_conv",
    "copy_blocks",
    "draw",
    "find_cutoffs",
    "grouped_product",
    "log_softmax",
    "pack_groups",
    "paged_attention",
    "prepare_linear",
    "quantized_product",
    "rotate_and_cache",
    "scan",
    "silu_gate",
    "top_candidates",
    "write_cache",
]
