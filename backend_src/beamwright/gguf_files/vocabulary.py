"""A tokenizer from a GGUF file's metadata. transformers builds it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SPLIT_AT_DIGITS = ("smollm", "starcoder", "refact")
"""Ways to split text that transformers would silently take for GPT-2's."""
_LIKE_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
"""Pre-tokenizers that add BOS by default, and never split a word that is a token itself."""
_TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>", "<eos>"),
)
"""A file has room for few end ids, so llama.cpp also knows them by their text."""
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def end_ids(metadata: Mapping[str, Any]) -> list[int]:
    stated = [metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    named = [at for at, text in enumerate(metadata["tokenizer.ggml.tokens"]) if text in _TURN_ENDS]
    return [each for each in dict.fromkeys(stated + named) if each is not None]


def save_tokenizer(metadata: Mapping[str, Any], folder: Path) -> None:
    from tokenizers import pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.integrations.gguf import gguf_tokenizer_mapping as library

    own = {key.removeprefix("tokenizer."): value for key, value in metadata.items()}
    keys = library.GGUF_TOKENIZER_MAPPING["tokenizer"]
    described = {name: own[key] for key, name in keys.items() if key in own}
    kind, split = own.get("ggml.model"), own.get("ggml.pre")
    if kind == "gpt2" and split not in (
        *library.GGUF_PRE_TOKENIZER_SPLITS,
        *_SPLIT_AT_DIGITS,
        "gpt-2",
    ):
        raise ValueError(f"its pre-tokenizer is {split}, which is not served.")
    backend, _ = library.convert_gguf_tokenizer(metadata["general.architecture"], described)
    if split in _SPLIT_AT_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    if split in _LIKE_LLAMA_3:
        backend.model.ignore_merges = True
    special = {
        f"{name}_token": described["tokens"][own[f"ggml.{key}_token_id"]]
        for name, key in _SPECIAL.items()
        if f"ggml.{key}_token_id" in own
    }
    PreTrainedTokenizerFast(
        tokenizer_object=backend,
        add_bos_token=own.get("ggml.add_bos_token", kind == "llama" or split in _LIKE_LLAMA_3),
        chat_template=own.get("chat_template"),
        **special,
    ).save_pretrained(folder)
