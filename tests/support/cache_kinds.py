"""One small model for each kind of cache."""

from tests.support.marks import extended
from tests.support.shrunken import save_shrunken_model

SHORT_ROPE = 48
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [6.0] * 8}
_ALTERNATING = ["sliding_attention", "full_attention"] * 2
KINDS = {
    "window": ("gpt_oss", {}),
    "chunked": ("llama4_text", {"floor_scale": 8}),
    "latent": ("deepseek_v3", {}),
    "sparse": ("glm_moe_dsa", {}),
    "shared": ("gemma4_text", {"num_kv_shared_layers": 2, "layer_types": _ALTERNATING}),
    # In this random model, float32's rounding alone can move transformers' own logits past the
    # tests' tolerance. A larger epsilon damps that.
    "hybrid": ("qwen3_5_text", {"rms_norm_eps": 1e-3}),
    "state": ("mamba2", {}),
    "long_rope": (
        "phi3",
        {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": SHORT_ROPE},
    ),
    # If this type gets a file in models/families, take another from the manual's fallback rows.
    "fallback": ("gpt_neo", {}),
}
MAIN_KINDS = ("window", "latent", "hybrid", "long_rope", "fallback")
"""Each of the others is a variant of one of these."""
SOME_KINDS = [kind if kind in MAIN_KINDS else extended(kind) for kind in KINDS]


def save_model_of_kind(folder, kind, seed=0):
    architecture, settings = KINDS[kind]
    return save_shrunken_model(folder, architecture, seed, **settings)
