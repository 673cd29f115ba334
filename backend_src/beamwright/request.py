"""What a caller hands the engine."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from beamwright.sampling_config import SamplingConfig


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    prompt_token_ids: Sequence[int]
    """An encoder-decoder's encoder reads these. Beside `features`, its decoder does."""
    sampling: SamplingConfig
    decoder_token_ids: Sequence[int] = ()
    """The start of an encoder-decoder's output. Other models take it as a client's placeholder."""
    features: np.ndarray | None = None
    """Whisper's input: a log-mel spectrogram, `[frames, mels]`."""
    timeout_seconds: float | None = None
    """Counted from `made_at`. Past it the request fails with `RequestTimeoutError`."""
    made_at: float = field(default_factory=time.monotonic)
    is_cancelled: bool = False
    """Cancelled on its way to the engine: it is answered as such, and nothing is computed."""
    context_only: bool = False
    """Compute the prompt, generate nothing, and return `context_phase_params`."""
    context_phase_params: bytes | None = None
    """What a `context_only` request for the same prompt returned; spares computing it again."""

    @property
    def deadline(self) -> float:
        return math.inf if self.timeout_seconds is None else self.made_at + self.timeout_seconds
