"""A body's fields as keywords of `SamplingConfig`, and the defaults that all routes have."""

import reprlib
from typing import Any, Self

from beamwright.errors import InvalidRequestError
from beamwright.field_checks import INT32_MAX
from beamwright.fields import keywords_from
from beamwright.http_api.bodies import GeneratingBody
from beamwright.models.generation_config import SamplingDefaults
from beamwright.sampling_config import SamplingConfig
from beamwright.vllm_fields import GUIDE_NAMES, guide_keywords

DEFAULTS = {
    "include_stop_words": False,
    "length_penalty": 1.0,
    "num_return_sequences": 1,
    "prompt_ignore_length": INT32_MAX,
}


class Keywords(dict[str, Any]):
    @classmethod
    def of(cls, body: GeneratingBody, adapter: str | None) -> Self:
        given = body.model_extra or {}
        keywords = cls(keywords_from({k: v for k, v in given.items() if k not in GUIDE_NAMES}))
        if guide := guide_keywords(given):
            keywords.set_from(next(name for name in GUIDE_NAMES if name in given), **guide)
        keywords.set_from("model", lora_name=adapter)
        return keywords

    def set_from(self, name: str, **values: Any) -> None:
        """Sets what the body's `name` stands for. It must agree with what is already set."""
        for keyword, value in values.items():
            if value is not None and self.setdefault(keyword, value) != value:
                raise InvalidRequestError(
                    f"{name} makes {keyword} {reprlib.repr(value)}, but the request also "
                    f"sets it to {reprlib.repr(self[keyword])}. They must agree."
                )

    def completed(self, checkpoint: SamplingDefaults, may_sample: bool = True) -> dict[str, Any]:
        """What is unset comes from the checkpoint, and then from the routes' defaults."""
        # Only a top_p of 1 makes a temperature of 1 sample, and beam search takes it as neutral.
        sampled = {"top_p": 1.0} if may_sample else {}
        own = dict(self)
        if checkpoint.beams and own.get("temperature") == 1:
            own.setdefault("beam_width", 1)
        added = checkpoint.for_request(asked := SamplingConfig(**{"max_tokens": 1, **own}))
        # Items are ranked by their probability, as on every other entry point.
        ranked = {"length_penalty": 0.0} if asked.has_choices else {}
        return {**DEFAULTS, **sampled, **ranked, **added, **own}
