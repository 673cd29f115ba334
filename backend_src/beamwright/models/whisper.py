"""The special tokens with which Whisper is told what to do. It needs no torch."""

import re
from dataclasses import dataclass
from typing import Self

from beamwright import field_checks
from beamwright.errors import InvalidRequestError
from beamwright.models.generation_config import GenerationSettings
from beamwright.scheduling.plan import TimestampRules
from beamwright.text.tokenizer import Tokenizer

TASKS = ("transcribe", "translate")
_MULTILINGUAL_VOCABULARY = 51865

_refusal = InvalidRequestError.for_field


@dataclass(frozen=True, kw_only=True)
class Whisper:
    tokenizer: Tokenizer
    num_mels: int
    longest: int
    """Tokens of a window's prompt and output together."""
    languages: dict[str, str]
    """Names by code. Empty for a model that knows only English."""
    timestamps: TimestampRules

    @classmethod
    def of(cls, settings: GenerationSettings, tokenizer: Tokenizer) -> Self | None:
        """None for another kind of model."""
        config, special = settings.model_config, tokenizer.special_tokens
        if not settings.is_whisper:
            return None
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        first_id, vocab_size = special["<|notimestamps|>"] + 1, config["vocab_size"]
        last_opening_id = first_id + settings.values.get("max_initial_timestamp_index", vocab_size)
        known = LANGUAGES.items() if vocab_size >= _MULTILINGUAL_VOCABULARY else ()
        return cls(
            tokenizer=tokenizer,
            num_mels=config["num_mel_bins"],
            longest=config["max_target_positions"],
            languages={code: name for code, name in known if f"<|{code}|>" in special},
            timestamps=TimestampRules(special["<|endoftext|>"], first_id, last_opening_id),
        )

    def token(self, *names: str) -> int:
        """The id of the first of these names that the tokenizer has."""
        found = map(self.tokenizer.special_tokens.get, (f"<|{name}|>" for name in names))
        return next(each for each in found if each is not None)

    def asks_for_timestamps(self, prompt: list[int]) -> bool:
        return prompt[-1] in map(self.token, TASKS if self.languages else ["startoftranscript"])

    def language_code(self, language: str) -> str:
        """Takes a code or an English name."""
        for code, name in (self.languages or {"en": "english"}).items():
            if field_checks.text("language", language).lower() in (code, name):
                return code
        known = ", ".join(sorted(self.languages))
        raise _refusal("language", language, f"one of {known}" if known else "en for this model")

    def check_task(self, task: str) -> None:
        if task not in (tasks := TASKS if self.languages else TASKS[:1]):
            raise _refusal("task", task, f"{' or '.join(tasks)} for this model")

    def check_prefix(self, prefix: list[int], is_long: bool) -> None:
        """Whisper writes nonsense after anything but its instruction."""
        text = self.tokenizer.spell(prefix).decode(errors="replace")
        languages = "|".join(self.languages)
        task = rf"<\|({languages})\|><\|({'|'.join(TASKS)})\|>" if languages else ""
        if not re.search(rf"<\|startoftranscript\|>{task}", text):
            example = self.tokenizer.spell(self.instruction("en", TASKS[0])).decode()
            raise _refusal("TEXT_PREFIX", text, f"empty, or hold an instruction like {example}")
        if is_long and prefix[-1] < self.timestamps.end_id:
            raise _refusal("TEXT_PREFIX", text, "without the transcript's start, past 30 s")

    def earlier_text(self, text: str) -> list[int]:
        """The tokens of a prompt.

        As in OpenAI's API, only its end counts: at most half a window.
        """
        if not (text := field_checks.text("prompt", text).strip()):
            return []
        token_ids = self.tokenizer.encode(f" {text}", add_special_tokens=False)
        if max(token_ids) >= self.timestamps.end_id:
            raise _refusal("prompt", text, "plain text, with none of Whisper's special tokens")
        return [self.token("startofprev"), *token_ids[1 - self.longest // 2 :]]

    def instruction(self, language: str, task: str) -> list[int]:
        """The tokens that set the language and the task, and ask for timestamps."""
        names = "startoftranscript", *((language, task) if self.languages else ())
        return list(map(self.token, names))
