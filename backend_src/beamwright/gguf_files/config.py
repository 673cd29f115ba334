"""A transformers config from a GGUF file's metadata.

transformers' own mapping passes over RoPE scaling and head sizes, and so builds other models.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from beamwright.gguf_files.vocabulary import end_ids

_Settings = dict[str, Any]
_SIZES = {
    "max_position_embeddings": "context_length",
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_YARN = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}


def build_config(metadata: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> _Settings:
    architecture = metadata.get("general.architecture")
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ValueError(f"its type is {kind}, but must be model.")
    if architecture not in _ARCHITECTURES:
        raise ValueError(
            f"its architecture is {architecture}, but those served from GGUF are "
            f"{', '.join(_ARCHITECTURES)}."
        )
    own = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    try:
        config = {name: own[key] for name, key in _SIZES.items()}
        heads = config["num_attention_heads"]
        config |= {
            "model_type": architecture,
            "num_key_value_heads": own.get("attention.head_count_kv", heads),
            "head_dim": own.get("attention.key_length", config["hidden_size"] // heads),
            "vocab_size": shapes["token_embd.weight"][0],
            "tie_word_embeddings": "output.weight" not in shapes,
            "attention_bias": "blk.0.attn_output.bias" in shapes,
            "rope_parameters": _rope(own),
            "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": end_ids(metadata),
            "pad_token_id": None,
        }
        if (turned := own.get("rope.dimension_count", config["head_dim"])) != config["head_dim"]:
            raise ValueError(f"its RoPE turns {turned} elements, but must turn a whole head.")
        return config | _ARCHITECTURES[architecture](own, config)
    except KeyError as error:
        raise ValueError(f"it lacks {error.args[0]}.") from None


def _rope(own: _Settings) -> _Settings:
    scaling = own.get("rope.scaling.type", "none")
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10_000.0)}
    if scaling not in ("none", "linear", "yarn"):
        raise ValueError(f"its RoPE scaling is {scaling}, but must be linear or yarn.")
    if scaling != "none":
        rope |= {"rope_type": scaling, "factor": own["rope.scaling.factor"]}
    for name, key in _YARN.items() if scaling == "yarn" else ():
        if f"rope.scaling.{key}" in own:
            rope[name] = own[f"rope.scaling.{key}"]
    return rope


def _llama(own: _Settings, _: _Settings) -> _Settings:
    """Mistral's and Mixtral's files have this architecture too."""
    if not own.get("expert_count"):
        return {}
    return {
        "model_type": "mixtral",
        "num_local_experts": own["expert_count"],
        "num_experts_per_tok": own["expert_used_count"],
    }


def _qwen3_moe(own: _Settings, _: _Settings) -> _Settings:
    return {
        "model_type": "qwen3_moe",
        "num_experts": own["expert_count"],
        "num_experts_per_tok": own["expert_used_count"],
        "moe_intermediate_size": own["expert_feed_forward_length"],
        "norm_topk_prob": True,
    }


def _gemma(own: _Settings, config: _Settings, largest: int) -> _Settings:
    """No file states attention's scale, which differs in the model with `largest` layers."""
    is_largest = config["num_hidden_layers"] == largest
    by_width = config["hidden_size"] // config["num_attention_heads"]
    return {
        "query_pre_attn_scalar": by_width if is_largest else config["head_dim"],
        "sliding_window": own["attention.sliding_window"],
        "attn_logit_softcapping": own.get("attn_logit_softcapping"),
        "final_logit_softcapping": own.get("final_logit_softcapping"),
    }


def _gemma3(own: _Settings, config: _Settings) -> _Settings:
    near = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10_000.0)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": near}
    return _gemma(own, config, 62) | {"model_type": "gemma3_text", "rope_parameters": ropes}


_ARCHITECTURES: dict[str, Callable[[_Settings, _Settings], _Settings]] = {
    "llama": _llama,
    "qwen2": lambda *_: {},
    "qwen3": lambda *_: {},
    "qwen3moe": _qwen3_moe,
    "gemma2": lambda own, config: _gemma(own, config, 46),
    "gemma3": _gemma3,
}
"""What each adds to the settings that all share."""
