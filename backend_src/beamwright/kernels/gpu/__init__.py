"""The kernels in Triton, for NVIDIA GPUs. Plain matrix products are left to cuBLAS."""

from beamwright.kernels.gpu.attention import paged_attention
from beamwright.kernels.gpu.cache import copy_blocks, rotate_and_cache, write_cache
from beamwright.kernels.gpu.candidates import top_candidates
from beamwright.kernels.gpu.cutoffs import find_cutoffs
from beamwright.kernels.gpu.edits import add_bias, apply_masks, apply_penalties
from beamwright.kernels.gpu.experts import grouped_product
from beamwright.kernels.gpu.layers import add_rms_norm, silu_gate
from beamwright.kernels.gpu.low_rank import add_low_rank
from beamwright.kernels.gpu.quantized import prepare_linear, quantized_product
from beamwright.kernels.gpu.sampling import draw, log_softmax
from beamwright.kernels.gpu.states import causal_conv, scan
from beamwright.kernels.reference import pack_groups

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
