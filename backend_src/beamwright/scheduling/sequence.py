"""The scheduler's view of a request: token sequences that are run, and preempted, together."""

import copy
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

from beamwright.engine_config import BLOCK_SIZE
from beamwright.outputs import RequestMetrics


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def most_blocks_needed(prompt_length: int, new_tokens: int, width: int) -> int:
    """What a group holds at worst: the prompt's full blocks once, the rest once a sequence."""
    shared = prompt_length // BLOCK_SIZE
    # The last token is never fed back, so it has no cache entry.
    return shared + width * (blocks_for(prompt_length + new_tokens - 1) - shared)


class TokenSequence:
    """Tokens known so far, and the cache blocks of the first `num_computed` of them."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self.tokens = array("i", tokens)
        self.drafts: list[int] = []
        """Guesses at the next tokens, to be computed along with the last known one."""
        self.forget_cache()

    def forget_cache(self) -> None:
        self.blocks = array("i")
        self.num_computed = 0
        self.num_hashed_blocks = 0
        self.prefix_hash = b""

    def fork(self) -> Self:
        """The fork names the same blocks; `Scheduler.replace_sequences` makes it a holder."""
        fork = copy.copy(self)
        fork.tokens, fork.blocks = self.tokens[:], self.blocks[:]
        return fork


SequenceT = TypeVar("SequenceT", bound=TokenSequence)


@dataclass(kw_only=True, eq=False)
class SequenceGroup(Generic[SequenceT]):
    """A request's live sequences. It starts as one, which forks once the prompt is computed."""

    sequences: list[SequenceT]
    prompt_length: int
    seats: int = 1
    """The most sequences it will ever hold."""
    variant: Any = None
    cache_salt: bytes | None = b""
    """Groups share cached prefixes when their salts are equal. `None` shares nothing."""
    prompt_logits_from: int | None = None
    """The first prompt position whose logits are wanted and not yet collected."""
    num_imported: int = 0
    """Prompt tokens whose keys and values the caller will write, in place of computing them."""
    drafts_are_required: bool = False
    metrics: RequestMetrics = field(default_factory=lambda: RequestMetrics(arrival_time_ns=0))

    def required_length(self, sequence: SequenceT) -> int:
        return len(sequence.tokens) + (len(sequence.drafts) if self.drafts_are_required else 0)

    @property
    def num_shared_blocks(self) -> int:
        """Blocks that the first sequence computes for the others after a preemption."""
        return self.prompt_length // BLOCK_SIZE if len(self.sequences) > 1 else 0
