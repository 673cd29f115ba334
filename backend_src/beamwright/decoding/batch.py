"""What decoding sees of a step. A place is a row of its scores: a draw, or a beam."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamwright.kernels.interface import Kernels
from beamwright.kernels.transfers import upload
from beamwright.scheduling.plan import Masks, RowSettings


@dataclass(frozen=True, eq=False)
class Places:
    """Who stands at each place. It is made again only when that changes."""

    kernels: Kernels
    device: torch.device
    settings: Sequence[RowSettings]
    rows: np.ndarray
    user_processors: Mapping[str, Callable] = field(default_factory=dict)

    def upload(self, values: Any, dtype: type[np.generic] = np.int64) -> Tensor:
        return upload(values, dtype, self.device)

    def spread(self, users: Sequence[int], entries: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Joins a list for each user: the place of every entry, and the entries."""
        places = np.repeat(users, list(map(len, entries)))
        return self.upload(places), self.upload(np.concatenate(entries))


@dataclass(slots=True)
class Contexts:
    """The tokens before each place: `tokens[rows[i], : lengths[i]]`, drafts included.

    Controls read nothing else, so forks, rejected drafts and preemption leave them nothing to mend.
    """

    tokens: Tensor
    rows: Tensor
    lengths: Tensor
    most_lengths: np.ndarray
    """The host's bound on `lengths`, which is exact for a request that does not speculate."""
    errors: dict[int, str]
    masks: Masks | None = None
    nodes: Tensor | None = None
    """Each beam's trie node. None unless some request searches a trie."""

    def of(self, places: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Their tokens, padded with anything, and their lengths as a column."""
        tokens = self.tokens[:, : self.most_lengths.max()].index_select(0, self.rows[places])
        return tokens, self.lengths[places, None]

    def written(self, places: Tensor | slice, picks: Tensor, ends: Tensor) -> Tensor:
        """The tokens that picks write: a try to end while reasoning starts the trigger instead."""
        if self.masks is None or self.masks.replacements.max() < 0:
            return picks.clamp(min=0)
        by_place = np.full(len(self.most_lengths), -1)
        by_place[self.masks.places] = self.masks.replacements
        replacements = upload(by_place, np.int64, picks.device)[places]
        return torch.where(ends & (replacements >= 0), replacements, picks.clamp(min=0))
