"""The four serving workloads. Importing this needs only the standard library."""

from dataclasses import dataclass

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

    @property
    def tokens(self) -> int:
        """A request counts once, however many beams it has."""
        return self.requests * self.new_tokens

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

    def check(self, lengths: list[int]) -> None:
        """A rate means nothing if less work was done than it counts."""
        if lengths != [self.new_tokens] * self.requests:
            raise RuntimeError(f"{self.name} gave outputs of lengths {lengths}.")


WORKLOADS = (
    Workload("single", requests=1, new_tokens=64),
    Workload("batch", requests=32, new_tokens=64, is_sampled=True),
    Workload("beam", requests=8, new_tokens=32, beam_width=4),
    Workload("wide", requests=1, new_tokens=8, beam_width=64),
)
