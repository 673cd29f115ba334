"""What a checkpoint says about generating: its end ids, its rules and its sampling values."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from beamwright.engine_config import EngineConfig
from beamwright.models.generation_config import GenerationSettings, SamplingDefaults
from beamwright.models.whisper import Whisper
from beamwright.sampling_config import SamplingConfig
from beamwright.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CheckpointDefaults:
    end_ids: tuple[int, ...]
    """Those of the generation config, the config and the tokenizer."""
    bans: tuple[tuple[int, ...], ...]
    first_step_bans: tuple[int, ...]
    forced_bos_ids: tuple[int, ...]
    forced_eos_ids: tuple[int, ...]
    sampling: SamplingDefaults
    start_ids: tuple[int, ...] = ()
    """What an encoder-decoder's output starts with."""
    whisper: Whisper | None = None

    @classmethod
    def load(cls, config: EngineConfig, tokenizer: Tokenizer, vocab_size: int) -> Self:
        settings = GenerationSettings.read(config.model, config.revision)

        def known(ids: Iterable[int | None]) -> tuple[int, ...]:
            """An id past the vocabulary cannot be generated, so no rule needs it."""
            return tuple(dict.fromkeys(i for i in ids if i is not None and i < vocab_size))

        bans = [*zip(settings.token_ids("suppress_tokens")), *settings.bad_words()]
        if config.generation_config == "auto":
            sampling = settings.sampling_defaults()
            _name_unused(settings, settings.unserved_values(), "Beamwright has no such control")
        else:
            sampling = SamplingDefaults()
            written = {**settings.sampling_values(), **settings.unserved_values()}
            _name_unused(settings, written, "--generation-config auto takes the model's defaults")
        start_ids = settings.token_ids("decoder_start_token_id")
        start_ids = known(start_ids or settings.token_ids("bos_token_id"))[:1]
        return cls(
            start_ids=start_ids,
            whisper=Whisper.of(settings, tokenizer),
            end_ids=known([*settings.end_ids, tokenizer.eos_token_id]),
            bans=tuple(word for word in bans if word and max(word) < vocab_size),
            first_step_bans=known(settings.token_ids("begin_suppress_tokens")),
            forced_bos_ids=known(settings.token_ids("forced_bos_token_id")),
            forced_eos_ids=known(settings.token_ids("forced_eos_token_id")),
            sampling=sampling,
        )

    def fill(self, sampling: SamplingConfig) -> SamplingConfig:
        """The request as the checkpoint completes it. Filling it again changes nothing."""
        if added := self.sampling.for_request(sampling):
            own = {name: getattr(sampling, name) for name in sampling.given}
            sampling = SamplingConfig(**own, **added)
        return sampling.with_bans(self.bans) if self.bans else sampling

    def position_rules(
        self, sampling: SamplingConfig, prompt_length: int, max_new_tokens: int
    ) -> list[tuple[int, tuple[int, ...], bool]]:
        """What holds at one position only, which no request field can express."""
        if sampling.is_guided:  # A guide says how its text starts and ends.
            return []
        # As in transformers, the forced first token follows only a prompt of one token.
        first_ids = self.forced_bos_ids[:1] if prompt_length == 1 else ()
        last_ids = self.forced_eos_ids if sampling.end_id is None else ()
        rules = [
            (1, first_ids, True),
            (prompt_length + max_new_tokens - 1, last_ids, True),
            (prompt_length + len(first_ids), self.first_step_bans, False),
        ]
        return [rule for rule in rules if rule[1]]


def _name_unused(settings: GenerationSettings, values: Mapping[str, Any], remark: str) -> None:
    if values:
        listed = ", ".join(f"{name} {value}" for name, value in values.items())
        logger.warning("%s sets %s. Requests do not use that: %s.", settings.source, listed, remark)
