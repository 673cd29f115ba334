"""What passes between the scheduler and a worker: arrays and plain values, and nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from beamwright.engine_config import ANCESTOR_SPAN, BLOCK_SIZE, WIDE_BEAM_WIDTH
from beamwright.sampling_config import SamplingConfig

if TYPE_CHECKING:
    from beamwright.constraints.choices.trie import Choices

Array = Any
"""A tensor while the worker fills a result in, and a NumPy array once it has come back."""


class TimestampRules(NamedTuple):
    """Whisper's ids: text comes before `end_id`, and timestamps from `first_id` on."""

    end_id: int
    first_id: int
    last_opening_id: int
    """The latest timestamp that a transcript may start with."""


@dataclass(frozen=True, eq=False)
class Source:
    """What an encoder reads, once a request: token ids, or audio features `[frames, mels]`."""

    inputs: np.ndarray
    length: int
    """Positions of the encoder's output."""


@dataclass(frozen=True, kw_only=True, eq=False)
class RowSettings:
    """A request's fields, resolved against the model."""

    sampling: SamplingConfig
    prompt: np.ndarray
    """With an encoder, this is the decoder's."""
    source: Source | None = None
    drops_first_space: bool = False
    """The output starts a text, where the model writes a space that is no part of it."""
    timestamps: TimestampRules | None = None
    vocab_size: int
    max_new_tokens: int
    """0 for a request whose prompt is computed for another engine."""
    seed: int
    end_ids: frozenset[int]
    position_rules: Sequence[tuple[int, tuple[int, ...], bool]] = ()
    """The checkpoint's: a position, tokens, and whether they are forced there, or else banned."""
    most_drafts: int = 0
    given_drafts: Sequence[int] = ()
    """The caller's own, as far as they leave room for one token more."""
    short_rope_until: int = 0
    """A longer sequence has LongRoPE's long positions from its start, so is computed again."""
    adapter_id: int = 0
    has_table: bool = False
    choices: "Choices | None" = None
    """The items of its guide, as they were when the request started."""
    renormalizes: bool = False
    """Whether probabilities are taken only among the tokens that the guide allows."""
    controls: tuple[Any, ...] = ()
    """What each processor prepared for the request, or None for one that it does not use."""

    def with_choices(self, choices: "Choices") -> Self:
        """A search ends with its longest item, so it need plan for no more."""
        most = self.max_new_tokens
        if self.sampling.searches_trie:
            most = min(most, choices.trie.depth + 1)
        return replace(self, choices=choices, max_new_tokens=most)

    @property
    def is_wide(self) -> bool:
        return self.sampling.widest_beam >= WIDE_BEAM_WIDTH

    @property
    def traces_ancestors(self) -> bool:
        """Whether its forks copy nothing. Longer beams are faster to read in whole blocks."""
        return self.is_wide and self.max_new_tokens <= ANCESTOR_SPAN - BLOCK_SIZE

    @property
    def trie_on_device(self) -> int:
        """Tells apart the tries that the device searches, or is 0."""
        return id(self.choices.trie) if self.choices and self.sampling.searches_trie else 0

    @property
    def ring_size(self) -> int:
        """State slots for each sequence. An export needs the state before the last token."""
        return 1 + self.most_drafts + (not self.max_new_tokens)


class Context(NamedTuple):
    """Where a row keeps a prompt but for its last token: the part that moves between engines."""

    row: int
    blocks: np.ndarray
    slots: np.ndarray


class Join(NamedTuple):
    """A request takes rows. Beam rows past its live beams start empty."""

    rows: np.ndarray
    settings: RowSettings
    state_slots: np.ndarray | None
    has_long_rope: bool
    source_blocks: np.ndarray
    """Where the encoder's keys and values are, for all the rows."""
    must_encode: bool
    generated: Sequence[Sequence[int]]
    """For each live sequence, what it wrote before a preemption."""
    indices: Sequence[int]
    """The number of each, which is added to the seed."""
    beam_scores: Sequence[float] = ()


class Children(NamedTuple):
    """`[searches, widest]`: what each row of a search holds next. An empty one scores -inf."""

    parents: Array
    tokens: Array
    scores: Array
    nodes: Array | None = None


class Search(NamedTuple):
    """A beam search's part in a step: the beams that it has, and how many it keeps."""

    num_beams: int
    width: int
    worker_forks: bool

    def shape(self, settings: RowSettings) -> tuple[int, ...]:
        """Searches of one shape are ranked together. Those in a trie sort last."""
        sizes = self.width, settings.sampling.widest_beam, len(settings.end_ids)
        return settings.trie_on_device, *sizes, settings.traces_ancestors, self.worker_forks


@dataclass(slots=True, kw_only=True)
class StepPlan:
    """Entry i computes `counts[i]` tokens of row `rows[i]`.

    First come the sequences that draw a token, then each search's beams, then chunks of prompts.
    """

    rows: np.ndarray
    starts: np.ndarray
    """An upper bound while drafts are being checked: the worker knows how many were accepted."""
    counts: np.ndarray
    num_draws: np.ndarray
    """For each sequence that draws: 1, and one more for each draft."""
    searches: tuple[Search, ...] = ()
    next_drafts: np.ndarray | None = None
    """For each sequence that draws: the drafts to make for the step after this."""
    prompt_scores: Sequence[tuple[int, int, int]] = ()
    """An entry, and the first and the end position of the prompt whose scores are wanted."""
    exports: Sequence[Context] = ()
    """Their bytes come back with the result."""

    leaves: Sequence[int] = ()
    joins: Sequence[Join] = ()
    forks: Sequence[tuple[int, Children]] = ()
    """The beams that the host chose, for the search that starts at a row."""
    grants: Sequence[np.ndarray] = ()
    """Each `[2 + tables, n]`: rows, columns, and the block that goes there in each table."""
    imports: Sequence[tuple[Context, Array]] = ()
    """Contexts to load, each with the bytes that another engine computed."""
    block_copies: Sequence[tuple[int, int]] = ()
    state_copies: Sequence[tuple[int, int]] = ()

    def count_places(self) -> np.ndarray:
        """The places of each entry that picks.

        A place is a row of the step's scores: a draw, or a beam.
        """
        num_beams = sum(search.num_beams for search in self.searches)
        return np.concatenate([self.num_draws, np.ones(num_beams, np.int64)])

    def places_by_row(self) -> dict[int, range]:
        stops = self.count_places().cumsum().tolist()
        return dict(zip(self.rows.tolist(), map(range, [0, *stops], stops), strict=False))


class Masks(NamedTuple):
    """What grammars allow, by place."""

    places: np.ndarray
    bits: np.ndarray
    replacements: np.ndarray
    """What to write in place of an end token, which starts the reasoning trigger; or -1."""


class Candidates(NamedTuple):
    """`[searches, count]`, best first. A sum of -inf is a gap; +inf means broken logits."""

    parents: Array
    tokens: Array
    sums: Array
    ends: Array
    """Whether the token is an end token, which is not written."""
    goes_on: Array
    finishes: Array
    """Both hold for an item that starts another, where no end token tells them apart."""
    log_probs: Array | None
    nodes: Array | None = None


@dataclass(slots=True)
class StepResult:
    tokens: Array = None
    """For each draw: its pick, or a fault code of `Kernels.draw`."""
    ends: Array = None
    """For each draw: whether that is an end token or a fault."""
    log_probs: Array | None = None
    num_new: Array | None = None
    """For each sequence that drew: its accepted drafts and one. None in a step without drafts."""
    drafts: Array | None = None
    num_likely_drafts: Array | None = None
    candidates: Sequence[Candidates] = ()
    top: Sequence[Array] = ()
    """By place: the likeliest tokens' log-probabilities, and their ids."""
    logits: Mapping[int, Array] = field(default_factory=dict)
    searches: Mapping[int, tuple[int, int, int]] = field(default_factory=dict)
    """By a request's first row, like the rest: its candidates' two indices, and its first place."""
    beam_blocks: dict[int, Array] = field(default_factory=dict)
    """When a search starts a block: the earlier ones that its beams still read."""
    prompt_scores: dict[int, tuple[int, Mapping[str, Array]]] = field(default_factory=dict)
    """The position up to which they reach, and parts of a `PromptOutput`."""
    exports: dict[int, Array] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    """How a user's processor failed."""

    def search_at(self, row: int) -> tuple[Candidates, int]:
        ranking, index, place = self.searches[row]
        parts = self.candidates[ranking]
        return Candidates._make(None if each is None else each[index] for each in parts), place
