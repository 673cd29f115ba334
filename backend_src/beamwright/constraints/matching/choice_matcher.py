"""Follows one sequence through a trie on the host. Plain searches do that on the device."""

import numpy as np

from beamwright.constraints.choices.trie import HAS_CHILDREN, IS_ITEM, Choices
from beamwright.constraints.matching.matcher import GuideMatcher
from beamwright.constraints.matching.state import MatcherState


class ChoiceMatcher(GuideMatcher):
    """Only an item's own tokens spell it. Reasoning goes before it as before a grammar."""

    @property
    def choice_index(self) -> int:
        return self._choices.index_at(self._state.node) if self._is_answering else -1

    @property
    def is_whole_without_end(self) -> bool:
        return not self.guide.ends_early and self._is_answering and self._is_completed()

    @property
    def is_exhausted(self) -> bool:
        return self.is_whole_without_end and not self._flags & HAS_CHILDREN

    @property
    def _choices(self) -> Choices:
        assert self.guide.choices
        return self.guide.choices

    @property
    def _flags(self) -> int:
        return self._choices.flags_of(self._state.node)

    @property
    def _is_answering(self) -> bool:
        return not (self.is_reasoning or self._must_open)

    def _is_completed(self) -> bool:
        return bool(self._flags & IS_ITEM)

    def _start_answer_mask(self, mask: np.ndarray, may_end: bool) -> None:
        guide = self.guide
        mask[:] = guide.tokens.mask_of(self._choices.next_tokens(self._state.node))
        self._allow_ending(mask, may_end, self._is_completed())

    def _advance_answer(self, token: int) -> tuple[bytes, bytes] | None:
        state, choices = self._state, self._choices
        node = choices.trie.child(state.node, token)
        if node is None or not choices.flags_of(node):
            return None
        self._state = MatcherState(state, None, state.tokens_left - 1, node=node)
        return b"", self.guide.tokenizer.text_bytes(token)

    def _may_start_with(self, text: bytes, tokens_left: int) -> bool:
        return False
