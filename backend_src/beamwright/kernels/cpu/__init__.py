"""The tuned multi-threaded CPU kernels."""

from beamwright.kernels.reference import (
    add_bias,
    add_rms_norm,
    apply_masks,
    apply_penalties,
    copy_blocks,
    draw,
    find_cutoffs,
    log_softmax,
    paged_attention,
    prepare_linear,
    rotate_and_cache,
    silu_gate,
    top_candidates,
    write_cache,
)

__all__ = [
    "add_bias",
    "add_rms_norm",
    "apply_masks",
    "apply_penalties",
    "copy_blocks",
    "draw",
    "find_cutoffs",
    "log_softmax",
    "paged_attention",
    "prepare_linear",
    "rotate_and_cache",
    "silu_gate",
    "top_candidates",
    "write_cache",
]
