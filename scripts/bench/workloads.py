"""The serving workloads. Importing this needs only the standard library."""

import random
from dataclasses import dataclass
from functools import cache

from scripts.bench.harness import MODEL

PROMPT_LENGTH = 64
TEMPERATURE, TOP_P, REPETITION_PENALTY = 0.8, 0.9, 1.1


@dataclass(frozen=True)
class Workload:
    """Requests that arrive together. The end token is ignored."""

    name: str
    requests: int
    new_tokens: int
    beam_width: int = 1
    is_sampled: bool = False
    prompt_length: int = PROMPT_LENGTH

    @property
    def tokens(self) -> int:
        """A request counts once, however many beams it has. With one new token, its prompt does."""
        return self.requests * (self.new_tokens if self.new_tokens > 1 else self.prompt_length)

    @property
    def fields(self) -> dict[str, float]:
        """In Beamwright's spelling."""
        fields = {"max_tokens": self.new_tokens, "beam_width": self.beam_width, "end_id": -1}
        return fields | self.sampling

    @property
    def sampling(self) -> dict[str, float]:
        if not self.is_sampled:
            return {}
        return {
            "temperature": TEMPERATURE,
            "top_p": TOP_P,
            "repetition_penalty": REPETITION_PENALTY,
        }

    def check_prompt(self, length: int) -> None:
        if length != self.prompt_length:
            raise RuntimeError(f"A prompt of {self.name} came to {length} tokens.")

    def check(self, lengths: list[int]) -> None:
        """A rate means nothing if less work was done than it counts."""
        if lengths != [self.new_tokens] * self.requests:
            raise RuntimeError(f"{self.name} gave outputs of lengths {lengths}.")


WORKLOADS = (
    Workload("single", requests=1, new_tokens=64),
    Workload("batch", requests=32, new_tokens=64, is_sampled=True),
    Workload("beam", requests=8, new_tokens=32, beam_width=4),
    Workload("wide", requests=1, new_tokens=8, beam_width=64),
    Workload("prompt", requests=1, new_tokens=1, prompt_length=1024),
)


def random_texts(workload: Workload) -> list[str]:
    words, length = _whole_words(), workload.prompt_length
    return ["".join(random.choices(words, k=length)) for _ in range(workload.requests)]


@cache
def _whole_words() -> list[str]:
    """Texts of one token each, wherever they stand, so that a prompt's length is known."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(MODEL)
    texts = [tokenizer.decode([token]) for token in range(tokenizer.get_vocab_size())]
    words = [text for text in texts if text[:1] == " " and text[1:].isalpha() and text.isascii()]
    return [word for word in words if len(tokenizer.encode(word)) == 1]
