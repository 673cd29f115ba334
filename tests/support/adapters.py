"""Random LoRA adapters made by peft, which is also their oracle."""

import re

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from tests.support.paged import load_oracle

ROOM_FOR_TWO_ADAPTERS = 150_000
"""Bytes, for a tiny Llama's."""
MODULE_IDS = {
    "qkv_proj": 0,
    "c_attn": 0,
    "query_key_value": 0,
    "q_proj": 1,
    "k_proj": 2,
    "v_proj": 3,
    "o_proj": 4,
    "attn.c_proj": 4,
    "dense": 4,
    "gate_proj": 5,
    "gate_up_proj": 5,
    "c_fc": 5,
    "dense_h_to_4h": 5,
    "down_proj": 6,
    "mlp.c_proj": 6,
    "dense_4h_to_h": 6,
    "up_proj": 7,
}


def adapted_oracle(model, *, seed=0, base=None, **options):
    """Its matrices are exact in float16, the type that the wire carries."""
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = get_peft_model(base or load_oracle(model), LoraConfig(**options)).eval()
        for name, weight in adapted.named_parameters():
            if "lora_A" in name or "lora_B" in name:
                weight.data = (0.1 * torch.randn_like(weight)).half().float()
    return adapted


def wire_tensors(adapted):
    """`lora_weights` and `lora_config` for an adapter, laid out as upstream's converter does."""
    rows, config = [], []
    for name, layer in adapted.named_modules():
        if hasattr(layer, "lora_A"):
            down = layer.lora_A["default"].weight.data
            up = layer.lora_B["default"].weight.data * layer.scaling["default"]
            if name.endswith("gate_up_proj"):
                up = torch.cat(up.chunk(2)[::-1])
            (module,) = (MODULE_IDS[key] for key in MODULE_IDS if name.endswith(f".{key}"))
            rows.append(torch.cat([down.flatten(), up.flatten()]))
            config.append([module, int(re.search(r"\d+", name)[0]), len(down)])
    weights = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).numpy()
    return {"lora_weights": weights, "lora_config": np.array(config, np.int32)}
