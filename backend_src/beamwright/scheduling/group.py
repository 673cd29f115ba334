"""The scheduler's view of a request: sequences that are admitted, and preempted, together."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beamwright.engine_config import BLOCK_SIZE
from beamwright.outputs import RequestMetrics
from beamwright.scheduling.block_pool import blocks_for, extend_hashes
from beamwright.scheduling.plan import Array, Children, RowSettings
from beamwright.scheduling.source_blocks import SourceBlocks

LiveSequences = tuple[Array, Sequence[int], Array]
"""The last three fields of a `Join`."""


def shared_length(settings: RowSettings) -> int:
    """Sequences that draw each compute the prompt's last token, while beams fork after it."""
    return len(settings.prompt) - (not settings.sampling.is_beam_search)


def count_blocks(settings: RowSettings, lengths: Sequence[int]) -> tuple[int, list[int]]:
    """The prompt's blocks that sequences this long share, and how many more each has."""
    shared = shared_length(settings) // BLOCK_SIZE
    return shared, [blocks_for(length) - shared for length in lengths]


@dataclass(eq=False, kw_only=True)
class Group(ABC):
    settings: RowSettings
    cache_salt: bytes | None
    """Groups share cached prefixes when their salts are equal. `None` shares nothing."""
    imported: Array | None = None
    """The prompt's cache from another engine, until a plan has taken it."""

    def __post_init__(self) -> None:
        settings, sampling = self.settings, self.settings.sampling
        self.prompt_length = len(settings.prompt)
        self.metrics = RequestMetrics(arrival_time_ns=time.monotonic_ns())
        self.order = (sampling.priority, self.metrics.arrival_time_ns)
        is_scored = sampling.return_context_logits or sampling.return_prompt_log_probs
        self.scored_until = 0 if is_scored else self.prompt_length
        """The first position of the prompt whose scores are still to come."""
        self.imported = None if is_scored else self.imported
        # A caller's keys and values cannot be verified, so no other request may come to use them.
        self.cache_salt = self.cache_salt if self.imported is None else None
        self.source_blocks = SourceBlocks(settings.source, self.cache_salt)
        self.num_input_tokens = settings.source.length if settings.source else self.prompt_length
        self.has_long_rope = False
        self.hash_prompt(self.prompt_length)
        self.is_search = sampling.is_beam_search and settings.max_new_tokens > 0
        self.num_rows = sampling.num_rows if settings.max_new_tokens else 1
        self.rows = np.empty(0, np.int64)
        self.num_live = 1
        """The first rows, which hold a sequence. Only a search has others."""
        self.pauses: list[int] = []
        """Lengths up to which the first row goes alone, to save its state or to branch."""
        self.has_branched = False
        self.admitted_at = self.passed_since = 0.0
        self.host_forks = False
        """The host must read a search's candidates to choose among them, and then sets `fork`."""
        self.fork: Children | None = None

    def hash_prompt(self, length: int) -> None:
        """Hashes the prompt's blocks for a sequence of this length, on which positions
        may depend.
        """
        self.has_long_rope = 0 < self.settings.short_rope_until < length
        self.block_hashes: list[bytes] = []
        if self.cache_salt is not None:
            self.cache_salt += b"long" * self.has_long_rope
            extend_hashes(self.block_hashes, self.settings.prompt, self.cache_salt)

    @abstractmethod
    def live_sequences(self) -> LiveSequences: ...

    def collect(self) -> None:  # noqa: B027
        """Takes what its rows have gathered, which they must not hold when they are given up."""
