"""What the host knows of one sequence or beam, and how that becomes an output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from beamwright.errors import BeamwrightError, GenerationError, InvalidRequestError
from beamwright.kernels.interface import NO_LEGAL_TOKEN
from beamwright.outputs import FinishReason, SequenceOutput
from beamwright.sampling_config import SamplingConfig
from beamwright.scheduling.plan import RowSettings, StepResult
from beamwright.text.transcript import Transcript


class Alternatives(NamedTuple):
    """What the model made of one position, before any control."""

    top_log_probs: list[float]
    top_ids: list[int]
    logits: Any

    @classmethod
    def at(cls, places: range, result: StepResult, sampling: SamplingConfig) -> list[Self]:
        count, has_logits = sampling.num_top_log_probs, sampling.return_generation_logits
        top = [part[places, :count].tolist() for part in result.top] or [[[]] * len(places)] * 2
        logits = [result.logits[place].copy() if has_logits else None for place in places]
        return list(map(cls, *top, logits))


@dataclass(eq=False, slots=True)
class Hypothesis:
    transcript: Transcript
    index: int = 0
    tokens: list[int] = field(default_factory=list)
    cum_log_prob: float = 0.0
    score: float = 0.0
    log_probs: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    drafts: Sequence[int] = ()
    num_reported: int = 0
    choice_index: int = -1

    def finish(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        if self.transcript.matcher and reason in ("end_id", "stop_words"):
            self.choice_index = self.transcript.matcher.choice_index
        self.transcript.close()

    def output(
        self, settings: RowSettings, prompt_text: str | None, rank: int | None = None
    ) -> SequenceOutput:
        """What is new since the last call; for a beam, which has a rank, all of it."""
        start, self.num_reported = self.num_reported if rank is None else 0, len(self.tokens)
        reasoning, text = self.transcript.take() if rank is None else self.transcript.whole()
        asked, others = settings.sampling, self.alternatives[start:]
        prompt = [] if prompt_text is None else settings.prompt.tolist()
        scored, with_top = asked.return_log_probs, asked.num_top_log_probs
        return SequenceOutput(
            index=self.index if rank is None else rank,
            token_ids=prompt + self.tokens[start:],
            num_generated=len(self.tokens) - start,
            text=(prompt_text or "") + text,
            reasoning=reasoning,
            finish_reason=self.finish_reason,
            stop_reason=self.transcript.stop_reason,
            choice_index=self.choice_index if asked.has_choices else None,
            log_probs=self.log_probs[start:] if scored else None,
            cum_log_prob=self.cum_log_prob if scored else None,
            beam_score=self.score if scored and rank is not None else None,
            top_log_prob_ids=[each.top_ids for each in others] if with_top else None,
            top_log_probs=[each.top_log_probs for each in others] if with_top else None,
            generation_logits=[o.logits for o in others]
            if asked.return_generation_logits
            else None,
        )


def fault_error(settings: RowSettings, code: int) -> BeamwrightError:
    """The error that a fault code of `Kernels.draw` stands for."""
    if code == NO_LEGAL_TOKEN:
        return InvalidRequestError(
            "No legal token is left: the request's bans, min_tokens and grammar rule out every one."
        )
    if settings.sampling.risks_overflow:
        return InvalidRequestError("The bias and penalties take a logit past float32's range.")
    culprits = " or its logits_processors" * bool(settings.sampling.logits_processors)
    return GenerationError(f"The model{culprits} gave NaN or infinite logits for this request.")
