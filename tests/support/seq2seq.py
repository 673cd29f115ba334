"""Encoder-decoders with random weights, small enough to load in milliseconds."""

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from tests.support.shrunken import shrunken_settings
from tests.support.tokenizers import VOCAB_SIZE, save_byte_level_tokenizer

START = 1
_LAYERS = ("num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
_HEADS = ("num_heads", "encoder_attention_heads", "decoder_attention_heads")
_SIZES = {
    **dict.fromkeys((*_LAYERS, "num_encoder_layers"), 2),
    **dict.fromkeys((*_HEADS, "num_encoder_attention_heads", "num_decoder_attention_heads"), 4),
    **dict.fromkeys(("d_model", "hidden_size"), 64),
    **dict.fromkeys(("d_ff", "encoder_ffn_dim", "decoder_ffn_dim"), 96),
    **dict.fromkeys(("vocab_size", "decoder_vocab_size"), VOCAB_SIZE),
    "d_kv": 8,
    "max_position_embeddings": 256,
    "relative_attention_num_buckets": 16,
    "relative_attention_max_distance": 24,
    "scale_embedding": True,
    "num_experts": 4,
}
_TOKENS = {"eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 2, "decoder_start_token_id": START}


def small_config(architecture, **overrides):
    default = AutoConfig.for_model(architecture)
    sizes = {name: size for name, size in _SIZES.items() if name in default.to_dict()}
    for side in {"encoder", "decoder"}.intersection(default.sub_configs):
        role = dict.fromkeys(("is_decoder", "add_cross_attention"), side == "decoder")
        sizes[side] = shrunken_settings(getattr(default, side)) | role
    # ProphetNet counts positions from its padding token, and takes only those that start at 1.
    tokens = _TOKENS | ({"pad_token_id": 0} if architecture == "prophetnet" else {})
    return AutoConfig.for_model(architecture, **{**sizes, **tokens, **overrides})


def save_seq2seq(folder, architecture, seed=0, rules=None, **overrides):
    """`rules` go into its generation config."""
    save_byte_level_tokenizer(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForSeq2SeqLM.from_config(small_config(architecture, **overrides))
        for name, weight in model.state_dict().items():
            if weight.ndim == 1 or name == "final_logits_bias":
                weight += 0.2 * torch.randn_like(weight)
            elif "relative_attention" in name:
                weight.normal_()
            elif "embed_positions" not in name or architecture not in ("marian", "pegasus"):
                # Small embeddings, or a tied output layer would only repeat its input.
                is_tied = weight.shape[0] == VOCAB_SIZE and "t5" not in architecture
                weight.normal_(std=0.1 if is_tied else 0.2)
    for name, value in {"forced_eos_token_id": None, **(rules or {})}.items():
        setattr(model.generation_config, name, value)
    model.save_pretrained(folder)
    return str(folder)
