"""GGUF files of tiny models, written by the `gguf` library and laid out as llama.cpp does."""

import json
import re
from pathlib import Path

import gguf
import numpy as np
import torch

from tests.support.tokenizers import CHAT_TEMPLATE

_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def save_gguf(path, oracle, folder, type_of=lambda name: "Q8_0", metadata=(), extra=(), **options):
    """`folder` has the tokenizer. The oracle's weights become those that the file holds."""
    config = oracle.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **options)
    _describe(writer, config, json.loads(Path(folder, "tokenizer.json").read_text()))
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, weight in oracle.named_parameters():
        for own, part in _named_parts(names, name, weight.data):
            is_matrix = part.ndim > 1 and "gate_inp" not in own
            kind = gguf.GGMLQuantizationType[type_of(own) if is_matrix else "F32"]
            part.copy_(
                torch.tensor(gguf.dequantize(raw := gguf.quantize(part.numpy(), kind), kind))
            )
            if architecture == "llama" and re.search(r"attn_[qk]\.", own):
                halves = raw.reshape(-1, 2, config.head_dim // 2, raw.shape[1])
                raw = halves.swapaxes(1, 2).reshape(raw.shape)
            if architecture.startswith("gemma") and not is_matrix:
                raw = raw + 1
            writer.add_tensor(own, np.ascontiguousarray(raw), raw_dtype=kind)
    for name, tensor in dict(extra).items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def _named_parts(names, name, weight):
    if ".experts." not in name:
        return [(names.get_name(name, (".weight", ".bias")), weight)]
    kinds = name.rpartition(".")[2].split("_")[:-1]
    own = (f"blk.{name.split('.')[2]}.ffn_{kind}_exps.weight" for kind in kinds)
    return zip(own, weight.chunk(len(kinds), 1), strict=True)


def _describe(writer, config, tokenizer):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    for key, name in {
        "context_length": "max_position_embeddings",
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "head_count": "num_attention_heads",
        "head_count_kv": "num_key_value_heads",
        "key_length": "head_dim",
        "layer_norm_rms_eps": "rms_norm_eps",
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "sliding_window": "sliding_window",
        "attn_logit_softcapping": "attn_logit_softcapping",
        "final_logit_softcapping": "final_logit_softcapping",
    }.items():
        if value := getattr(config, name, None):
            getattr(writer, f"add_{key}")(value)
    writer.add_rope_freq_base(rope["rope_theta"])
    vocabulary, special = tokenizer["model"]["vocab"], {t["id"] for t in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if at in special else 1 for at in range(len(vocabulary))])
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_eos_token_id(0)
    writer.add_chat_template(CHAT_TEMPLATE)
