"""Any architecture of transformers, built from its default config with every size made small."""

import re
from copy import deepcopy

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from beamwright.models.support import auto_class_for
from tests.support.tokenizers import VOCAB_SIZE, save_byte_level_tokenizer

WINDOW = 24
_LAYERS = 4
_SIZES = {
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions max_seq_len context_length",
    96: "intermediate_size ffn_dim n_inner dff d_inner d_ff dim_ff ffn_hidden_size decoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size embedding_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size global_head_dim q_lora_rank "
    "moe_latent_size swa_kv_lora_rank swa_q_lora_rank o_lora_rank kv_lora_rank",
    WINDOW: "sliding_window attention_chunk_size window_size attention_window_size index_topk "
    "sliding_window_size",
    16: "head_dim d_head dim_head kv_channels qk_nope_head_dim linear_key_head_dim index_head_dim "
    "linear_head_dim mamba_head_dim mamba_d_head chunk_size mamba_chunk_size swa_head_dim "
    "index_n_heads swa_qk_nope_head_dim",
    12: "v_head_dim linear_value_head_dim swa_v_head_dim",
    8: "qk_rope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_n_heads "
    "mamba_num_heads hidden_size_per_layer_input laurel_rank time_step_rank mamba_dt_rank "
    "num_experts num_local_experts n_routed_experts moe_num_experts swa_qk_rope_head_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "linear_num_value_heads linear_num_heads swa_num_attention_heads depth",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "n_groups n_group num_global_key_value_heads swa_num_key_value_heads num_experts_per_token",
    1: "topk_group first_k_dense_replace num_dense_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_ALWAYS_SHRUNK = re.compile("vocab|intermediate|expert|ffn|first_k|n_group$|topk_group")
_BY_OLD_LAYERS = ("hybrid_override_pattern", "quantization_config", "auto_map")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
_NEEDED_IF_UNSET = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
}
_SETTINGS = {
    "bailing_hybrid": {"num_expert_group": 4, "topk_group": 2},
    "blt": {"encoder_hash_byte_group_vocab": 100},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 96},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_output_size": 64},
    "dots3_note_vision_encoder": {
        "adapter_in_dim": 64,
        "adapter_out_dim": 64,
        "mlp_layer_types": ["dense"] * 4,
    },
    "emu3": {"vocabulary_map": {"<image>": 383, "<|extra_200|>": 382}},
    "emu3_vqgan": {"base_channels": 32, "hidden_size": 128, "codebook_size": 64, "embed_dim": 4},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "glm4v_text": _MROPE,
    "glm5_next_text": {"index_kpool": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {
        "index_num_heads": 2,
        "index_layers": [2],
        "kv_source_layers": [0, 1, 2, 3],
        "layer_types": ["sliding_attention"] * 2 + ["indexed_attention", "sliding_attention"],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen2_5_vl_text": _MROPE,
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": WINDOW,
        "indexer_compress_ratio": 4,
    },
    "reformer": {
        "axial_pos_embds_dim": [16, 48],
        "axial_pos_shape": [16, 32],
        "attn_layers": ["local"] * 4,
    },
    "xlm": {"causal": True, "mask_token_id": 1},
    "xlnet": {"use_mems_eval": False},  # Its cache, which `use_cache` does not turn off.
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
    },
    "zamba2": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}
"""What the sizes above leave invalid, or the default config leaves open."""


def shrunken_config(architecture, **overrides):
    """The overrides go to its language model."""
    return AutoConfig.for_model(**_shrunk(CONFIG_MAPPING[architecture](), overrides))


def shrunken_settings(config):
    return _shrunk(config, {})


def published_config(settings):
    """From a checkpoint's config.json: its attention and mixers at full width, in fewer layers."""
    return AutoConfig.for_model(**_shrunk(AutoConfig.for_model(**deepcopy(settings)), {}, settings))


def _shrunk(config, overrides, published=None):
    default, is_text = config.to_dict(), config.get_text_config() is config
    settings = {**(published or {}), "model_type": config.model_type}
    sizes = {n: _SIZE_OF[n] for n in _SIZE_OF if not published or _ALWAYS_SHRUNK.search(n)}
    depth = getattr(config, "num_hidden_layers", None)
    patterns = [each for each in default.values() if isinstance(each, list) and len(each) == depth]
    kinds = [str(kind) for kind in zip(*patterns, strict=True)]
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
    count = min(max(len(firsts), 2), _LAYERS) if published else _LAYERS
    kept = sorted(list(dict.fromkeys([*firsts, *range(len(kinds))]))[:count])
    if published and default.get("num_kv_shared_layers"):
        settings["num_kv_shared_layers"], kept = len(kept), kept * 2
    for name, value in default.items():
        if name in config.sub_configs and value:
            part = getattr(config, name)
            is_language = part is config.get_text_config()
            own = published.get(name) if published and (is_language or is_text) else None
            settings[name] = _shrunk(part, overrides if is_language else {}, own)
        elif name in sizes and isinstance(value, int) and value > 0:
            settings[name] = min(sizes[name], value) if published else sizes[name]
        elif name in _NEEDED_IF_UNSET and value is None and not published:
            settings[name] = sizes[name]
        elif name in _DEPTHS:
            settings[name] = len(kept) or count
        elif isinstance(value, list) and value in patterns:
            settings[name] = [sizes.get(name, value[at]) for at in kept]
        elif name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            settings[name] = 0
        elif name == "is_decoder":
            settings[name] = True
    if published:
        return {name: each for name, each in settings.items() if name not in _BY_OLD_LAYERS}
    if "kv_lora_rank" in default:
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in settings else {})
    return settings | _SETTINGS.get(config.model_type, {}) | (overrides if is_text else {})


def save_shrunken_model(folder, architecture, seed=0, **overrides):
    return save_random_model(folder, shrunken_config(architecture, **overrides), seed)


def save_random_model(folder, config, seed=0):
    save_byte_level_tokenizer(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = auto_class_for(config).from_config(config, dtype=torch.float32)
        _randomize(model)
    model.save_pretrained(folder)
    return str(folder)


def _randomize(model):
    """Far larger than the usual start, so that the output depends on the context."""
    embedding = model.get_input_embeddings()
    for weight in model.parameters():
        if weight is embedding.weight:
            weight.data.normal_(std=0.35 / float(getattr(embedding, "embed_scale", 1)))
        elif weight.ndim < 2:
            weight.data += 0.2 * torch.randn_like(weight)
        else:
            weight.data.normal_(std=1.6 / max(weight.shape[-1], 16) ** 0.5)
