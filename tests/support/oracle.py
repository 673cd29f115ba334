"""transformers' `generate`, asked in Beamwright's field names."""

import functools
from collections import Counter, defaultdict

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    LogitsProcessor,
)

_ENCODER_DECODER_RULES = (
    *("decoder_start_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("suppress_tokens", "begin_suppress_tokens"),
)


class CountPenalties(LogitsProcessor):
    """transformers has no presence or frequency penalty, so this is their definition."""

    def __init__(self, presence, frequency, ignored):
        self.presence, self.frequency, self.ignored = presence, frequency, ignored

    def __call__(self, input_ids, scores):
        scores = scores.clone()
        for row, tokens in zip(scores, input_ids.tolist(), strict=True):
            for token, count in Counter(tokens[self.ignored :]).items():
                row[token] -= self.presence + self.frequency * count
        return scores


class Oracle:
    def __init__(self, model, *, remembers=False):
        """`remembers` spares recomputing when searches differ only in how they rank endings."""
        self.has_encoder = AutoConfig.from_pretrained(model).is_encoder_decoder
        loader = AutoModelForSeq2SeqLM if self.has_encoder else AutoModelForCausalLM
        self.model = loader.from_pretrained(model, dtype=torch.float32)
        rules = {
            name: getattr(self.model.generation_config, name) for name in _ENCODER_DECODER_RULES
        }
        eos = self.model.generation_config.eos_token_id
        self.end_ids = eos if isinstance(eos, list) else [eos]
        self.model.generation_config = GenerationConfig(**rules if self.has_encoder else {})
        self.remembers = remembers
        if remembers:
            forward, seen = self.model.forward, {}

            @functools.wraps(forward)
            def remembering(input_ids, **arguments):
                key = str(input_ids.tolist())
                if key not in seen:
                    seen[key] = forward(input_ids, **arguments)
                return seen[key]

            self.model.forward = remembering

    @torch.inference_mode()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens])).logits[0]

    def generate(self, prompt, **fields):
        """A (generated ids without the end token, beam score) pair a sequence, best first."""
        end_ids = [fields.pop("end_id")] if "end_id" in fields else self.end_ids
        end_ids = sorted({*end_ids, *fields.pop("stop_token_ids", ())} - {-1})
        start = fields.pop("decoder_input_ids", None)
        skipped = (len(start) if start else 1) if self.has_encoder else len(prompt)
        counted = CountPenalties(
            fields.pop("presence_penalty", 0),
            fields.pop("frequency_penalty", 0),
            min(fields.pop("prompt_ignore_length", 0), skipped),
        )
        bias = zip(
            fields.pop("logit_bias_ids", ()), fields.pop("logit_bias_values", ()), strict=True
        )
        width = fields.pop("beam_width", 1)
        settings = {
            "max_new_tokens": fields.pop("max_tokens"),
            "min_new_tokens": fields.pop("min_tokens", None),
            "repetition_penalty": float(fields.pop("repetition_penalty", 1)),
            "no_repeat_ngram_size": fields.pop("no_repeat_ngram_size", 0),
            "bad_words_ids": fields.pop("bad_words_list", None),
            "sequence_bias": {(token,): float(value) for token, value in bias} or None,
        }
        if width > 1:
            settings |= {
                "num_beams": width,
                "num_return_sequences": fields.pop("num_return_sequences", width),
                "length_penalty": float(fields.pop("length_penalty", 0)),
                "early_stopping": [False, True, "never"][fields.pop("early_stopping", 1)],
            }
        if items := fields.pop("items", None):
            settings["prefix_allowed_tokens_fn"] = _following(items, end_ids, skipped)
        if start:
            settings["decoder_input_ids"] = torch.tensor([start])
        assert not fields, f"The oracle would ignore {fields}"
        result = self.model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            logits_processor=[counted] if counted.presence or counted.frequency else [],
            eos_token_id=end_ids or None,
            pad_token_id=end_ids[0] if end_ids else 0,
            use_cache=not self.remembers,
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        rows = [_before_end(row[skipped:], end_ids) for row in result.sequences.tolist()]
        scores = result.sequences_scores.tolist() if width > 1 else [None]
        return list(zip(rows, scores, strict=True))


def _following(items, end_ids, skipped):
    allowed = defaultdict(set)
    for item in map(tuple, items):
        allowed[item].update(end_ids)
        for depth, token in enumerate(item):
            allowed[item[:depth]].add(token)
    # transformers also asks for the beams that it has given up.
    return lambda _, tokens: sorted(allowed[tuple(tokens[skipped:].tolist())]) or [0]


def _before_end(tokens, end_ids):
    return tokens[: next((at for at, token in enumerate(tokens) if token in end_ids), len(tokens))]
