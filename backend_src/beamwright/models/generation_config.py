"""Reads a checkpoint's generation_config.json. It needs no torch, so the OpenAI routes can too."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from beamwright.errors import ConfigError, InvalidRequestError
from beamwright.gguf_files import settings_of
from beamwright.sampling_config import SamplingConfig

_FILE = "generation_config.json"
# Each setting with the value at which it does nothing.
_PENALTIES = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0}
_SAMPLING = {"do_sample": False, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
_BEAMS = {"num_beams": 1, "length_penalty": 1, "early_stopping": False}
_UNSERVED = {
    "min_length": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "penalty_alpha": 0,
    "num_beam_groups": 1,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "stop_strings": None,
}
_OUR_NAMES = {"min_new_tokens": "min_tokens", "num_beams": "beam_width"}


@dataclass(frozen=True, kw_only=True)
class SamplingDefaults:
    """Keywords of `SamplingConfig`, grouped by the requests that they suit."""

    penalties: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    beams: Mapping[str, Any] = field(default_factory=dict)

    def for_request(self, request: SamplingConfig) -> dict[str, Any]:
        """Values for its unset fields. A request's own choice of beams or sampling stands."""
        if request.is_beam_search:
            chosen = {
                k: v for k, v in self.beams.items() if k in ("length_penalty", "early_stopping")
            }
        elif "beam_width" in self.beams:
            rules_out_beams = (
                not request.is_greedy
                or request.given & {"beam_width", "beam_width_array"}
                or request.draft_input_ids
                or request.num_draft_tokens
            )
            chosen = {} if rules_out_beams else dict(self.beams)
        else:
            chosen = dict(self.sampling)
        return {k: v for k, v in {**self.penalties, **chosen}.items() if k not in request.given}


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    source: str
    """Names the file in a message."""
    values: Mapping[str, Any]
    end_ids: tuple[int, ...]
    """Includes those of config.json."""
    model_config: Mapping[str, Any]

    @classmethod
    def read(cls, model: str, revision: str | None = None) -> Self:
        """Reads the file itself: transformers would silently skip one that it cannot parse."""
        config = _read_json(model, revision, "config.json") or {}
        values, name = _read_json(model, revision, _FILE), _FILE
        if values is None:  # Older checkpoints keep these settings in the model's config.
            values, name = config, "config.json"
        holders = (
            (name, values),
            ("config.json", config),
            ("config.json", config.get("text_config")),
        )
        end_ids = [
            token_id
            for file, holder in holders
            for token_id in _token_ids(f"{file} of {model}", "eos_token_id", holder or {})
        ]
        values = {key: value for key, value in values.items() if value is not None}
        if config.get("is_encoder_decoder"):
            for key in ("decoder_start_token_id", "bos_token_id"):
                values.setdefault(key, config.get(key))
            if type(least := values.get("min_length")) is int:  # It counts the start token.
                values.setdefault("min_new_tokens", max(least - 1, 0))
                del values["min_length"]
        source = f"{name} of {model}"
        return cls(source=source, values=values, end_ids=tuple(end_ids), model_config=config)

    @property
    def has_encoder(self) -> bool:
        return bool(self.model_config.get("is_encoder_decoder"))

    @property
    def is_whisper(self) -> bool:
        return is_whisper(self.model_config)

    def token_ids(self, name: str) -> tuple[int, ...]:
        return _token_ids(self.source, name, self.values)

    def bad_words(self) -> list[tuple[int, ...]]:
        words = self.values.get("bad_words_ids", [])
        if not isinstance(words, list):
            raise ConfigError(f"In {self.source}, bad_words_ids is {words!r}, but must be a list.")
        bans = [_token_ids(self.source, "bad_words_ids", {"bad_words_ids": word}) for word in words]
        # As in transformers, this list cannot ban an end token.
        return [word for word in bans if len(word) != 1 or word[0] not in self.end_ids]

    def sampling_values(self) -> dict[str, Any]:
        """The checkpoint's sampling values that transformers would apply, which needs
        `do_sample`.
        """
        kind = _SAMPLING if self.values.get("do_sample") else {}
        return self._changed(_PENALTIES | kind | _BEAMS)

    def unserved_values(self) -> dict[str, Any]:
        # Beam search never samples, so the checkpoint's sampling wins over its beams.
        beams = {"num_beams": 1} if self.values.get("do_sample") else {}
        return self._changed(_UNSERVED | beams)

    def sampling_defaults(self) -> SamplingDefaults:
        penalties, sampling, beams = self._changed(_PENALTIES), {}, self._changed(_BEAMS)
        if self.values.get("do_sample"):
            # Only a top_p of 1 makes a temperature of 1 sample.
            sampling = {"top_p": 1.0, **self._changed(_SAMPLING)}
            del sampling["do_sample"]
            beams.pop("num_beams", None)
        if "num_beams" in beams:  # These are transformers' defaults, which differ from ours.
            beams = {"length_penalty": 1, "early_stopping": 0, "num_return_sequences": 1, **beams}
        if "early_stopping" in beams:
            stopping = beams["early_stopping"]
            beams["early_stopping"] = 2 if stopping == "never" else int(bool(stopping))
        return SamplingDefaults(
            penalties=self._keywords(penalties),
            sampling=self._keywords(sampling),
            beams=self._keywords(beams),
        )

    def _changed(self, neutral: Mapping[str, Any]) -> dict[str, Any]:
        return {k: self.values[k] for k, off in neutral.items() if self.values.get(k, off) != off}

    def _keywords(self, values: Mapping[str, Any]) -> dict[str, Any]:
        keywords = {_OUR_NAMES.get(name, name): value for name, value in values.items()}
        try:
            SamplingConfig(max_tokens=1, **keywords)
        except InvalidRequestError as error:
            raise ConfigError(f"In {self.source}, {error}") from None
        return keywords


def is_whisper(config: Mapping[str, Any]) -> bool:
    """A checkpoint of its decoder alone is a plain language model."""
    return config.get("model_type") == "whisper" and bool(config.get("is_encoder_decoder"))


def _read_json(model: str, revision: str | None, name: str) -> dict[str, Any] | None:
    from transformers.utils import cached_file

    source, revision = settings_of(model, revision)
    path = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    if path is None:
        return None
    try:
        document = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ConfigError(f"{name} of {model} is not JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{name} of {model} must hold a JSON object.")
    return document


def _token_ids(source: str, name: str, holder: Mapping[str, Any]) -> tuple[int, ...]:
    """One id counts as a list of one. Some checkpoints write -1 for none."""
    value = holder.get(name)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token_id) is int for token_id in ids):
        raise ConfigError(f"In {source}, {name} holds {value!r}, but must hold token ids.")
    return tuple(token_id for token_id in ids if token_id >= 0)
