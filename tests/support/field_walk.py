"""Walks the field table on one entry point, and runs each row's proof under each spelling."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from beamwright.fields import FIELDS
from tests.support.field_proofs import ADAPTER, LORA_MATRICES, PROMPT, PROOFS, VIRTUAL_TOKENS
from tests.support.wire import TritonError

_COMMON = {"max_tokens": 8, "end_id": -1, "exclude_input_in_output": True}


def prepare_walk(folder):
    """Fits out a tiny Llama, or a vision model around one. Returns the flags that serve it."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    # Ids past the model's vocabulary, so that a text can name the rows of a prompt table.
    tokenizer.add_tokens(list(VIRTUAL_TOKENS))
    tokenizer.save_pretrained(folder)
    config = AutoConfig.from_pretrained(folder)
    owner = {"llama": "model", "llava": "model.language_model"}
    layer = f"{owner.get(config.model_type, 'model.text_model')}.layers.0.self_attn.o_proj"
    if config.is_encoder_decoder:
        layer = "model.encoder.layers.0.self_attn.out_proj"
    adapter = Path(folder, ADAPTER)
    adapter.mkdir()
    options = {"peft_type": "LORA", "lora_alpha": len(LORA_MATRICES["A"])}
    (adapter / "adapter_config.json").write_text(json.dumps(options))
    save_file(
        {f"base_model.model.{layer}.lora_{side}.weight": m for side, m in LORA_MATRICES.items()},
        adapter / "adapter_model.safetensors",
    )
    return [
        f"--model={folder}",
        "--dtype=float32",
        "--kv-cache-tokens=8192",
        f"--lora={ADAPTER}={adapter}",
        "--logits-processor=only_42=tests.support.processors:only_42",
    ]


def walk_fields(entry_point, refused=(), left_out=()):
    """`refused` lists the keywords that this entry point must refuse by name instead."""
    assert set(PROOFS) == {field.keyword for field in FIELDS}, "Each field needs one proof."
    if not entry_point.is_decoupled:
        refused = {*refused, "stream"}
    plain = entry_point.ask(PROMPT, **_COMMON, return_generation_logits=True)

    def prove(field, spelling):
        probe = Probe(entry_point, field.keyword, spelling, plain)
        if field.keyword in refused:
            with pytest.raises(TritonError, match=f"INVALID_ARGUMENT.*{field.keyword}"):
                PROOFS[field.keyword](probe)
        else:
            PROOFS[field.keyword](probe)
            assert probe.sent == {"given", "omitted"}, "A proof tries both with and without."

    with ThreadPoolExecutor(8) as pool:
        outcomes = {
            spelling: pool.submit(prove, field, spelling)
            for field in FIELDS
            for spelling in field.spellings
            if field.keyword not in left_out
        }
    if failures := {name: o.exception() for name, o in outcomes.items() if o.exception()}:
        message = f"On {entry_point.model}, these proofs failed: {', '.join(failures)}"
        raise BaseExceptionGroup(message, list(failures.values()))


class Probe:
    """Sends requests that hold the field being proved under one spelling, or leave it out."""

    def __init__(self, entry_point, keyword, spelling, plain):
        self.plain = plain
        config = AutoConfig.from_pretrained(entry_point.source)
        self.has_encoder = config.is_encoder_decoder
        self.prompt_ids = entry_point.tokenizer.encode(PROMPT)
        if self.has_encoder:  # The entry point sends the prompt to the decoder too.
            self.prompt_ids.insert(0, config.decoder_start_token_id)
        self.eos = entry_point.tokenizer.eos_token_id
        self.sent = set()
        self._entry_point, self._keyword, self._spelling = entry_point, keyword, spelling

    def ask(self, value, **others):
        return self._start(value, **others).answer()

    def contrast(self, value, default, partners=None, **others):
        """The answers with `value` and without. They differ, and the latter is `default`'s.

        `partners` are fields that can only come with this one. `None` is a default with no value.
        """
        calls = [self._start(value, **others | (partners or {})), self._start(None, **others)]
        if default is not None:
            calls.append(self._start(default, **others))
        given, omitted, *explicit = (call.answer() for call in calls)
        assert not self.agree(given, omitted), f"{self._spelling} changes nothing."
        assert all(self.agree(one, omitted) for one in explicit), f"{self._spelling}'s default"
        return given, omitted

    def token(self, character):
        (token,) = self._entry_point.tokenizer.encode(character, add_special_tokens=False)
        return token

    def script(self, tokens="abcdefgh"):
        """Fields that make any model say these distinct characters, or token ids, in order."""
        return {
            "logit_bias_ids": [self.token(t) if isinstance(t, str) else t for t in tokens],
            "logit_bias_values": [100 * (len(tokens) - place) for place in range(len(tokens))],
            "presence_penalty": 1e4,
            "prompt_ignore_length": 1000,
            "end_id": None,
        }

    def embeddings(self):
        weights = load_file(Path(self._entry_point.source, "model.safetensors"))
        return next(
            value for name, value in weights.items() if re.search("embed_tokens|shared", name)
        )

    @staticmethod
    def agree(one, other):
        first, second = one.responses[-1], other.responses[-1]
        return (
            one.sequences == other.sequences
            and first.keys() == second.keys()
            and all(
                first[name].shape == second[name].shape
                and np.allclose(first[name], second[name], atol=1e-3)
                for name in first
                if first[name].dtype == np.float32
            )
        )

    def _start(self, value, prompt=PROMPT, **others):
        self.sent.add("omitted" if value is None else "given")
        fields = {**_COMMON, **others, self._keyword: None, self._spelling: value}
        return self._entry_point.start(prompt, **fields)
