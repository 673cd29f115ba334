"""From a request's guide and trigger fields to its `Guide`."""

import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial

from beamwright.constraints.automata.endings import MAX_ENDING_BYTES
from beamwright.constraints.choices.catalogs import Catalogs, CatalogSource
from beamwright.constraints.choices.compiler import ChoiceCompiler
from beamwright.constraints.choices.items import ItemReader
from beamwright.constraints.choices.trie import Choices
from beamwright.constraints.grammars.cache import GrammarCache
from beamwright.constraints.grammars.grammar import Grammar
from beamwright.constraints.grammars.limits import MAX_GUIDE_BYTES
from beamwright.constraints.grammars.watchdog import Watchdog
from beamwright.constraints.matching.choice_matcher import ChoiceMatcher
from beamwright.constraints.matching.guide import Guide
from beamwright.constraints.matching.matcher import GuideMatcher
from beamwright.constraints.token_sets import TokenSets
from beamwright.errors import InvalidRequestError
from beamwright.sampling_config import SamplingConfig
from beamwright.text.tokenizer import Tokenizer
from beamwright.text.trigger import Opener, Trigger, opener_of, trigger_of


class GuideCompiler:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        model_end_ids: Sequence[int],
        catalogs: Mapping[str, CatalogSource] | None = None,
        writes_space: bool = False,
    ) -> None:
        """With `writes_space` the model starts every text with one, so catalogues' items do too."""
        self.catalogs = Catalogs(ItemReader(tokenizer, vocab_size, writes_space), catalogs or {})
        self._choices = ChoiceCompiler(tokenizer, vocab_size, self.catalogs)
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        # A finished grammar needs some token to end on, even with a model that names none.
        self._closing_ids = [token for token in model_end_ids if token < vocab_size] or [0]
        self._vocabularies: dict[bool, tuple[TokenSets, GrammarCache]] = {}
        self._lock = threading.Lock()
        self._vocabulary(spells_special=False)
        self._watchdog = Watchdog()

    def submit(
        self,
        sampling: SamplingConfig,
        end_ids: Sequence[int],
        max_new_tokens: int,
        after_space: bool = False,
    ) -> Future[Guide]:
        """Never blocks. `end_ids` are the request's. Cancelling the future stops the compiling.

        With `after_space` the model writes a space first, as it does at the start of any text.
        """
        tokenizer = self._tokenizer.for_request(sampling)
        trigger = trigger_of(sampling, tokenizer, self._vocab_size)
        opener = opener_of(sampling, tokenizer, self._vocab_size)
        has_grammar = sampling.guided_decoding_guide_type and not sampling.has_choices
        kept = tokenizer.kept_ids(sampling) if has_grammar else frozenset()
        tokens, grammars = self._vocabulary(spells_special=bool(kept))
        barred = tokenizer.special_ids - kept if kept else ()

        def guide_with(grammar: Grammar | None, choices: Choices | None = None) -> Guide:
            budget = room = _reasoning_budget(sampling, trigger, max_new_tokens)
            if grammar and sampling.complete_guide:
                room = _spare_tokens(grammar, opener, trigger, max_new_tokens)
            return Guide(
                tokens=tokens,
                tokenizer=tokenizer,
                barred_ids=frozenset(token for token in barred if token < self._vocab_size),
                grammar=grammar,
                choices=choices,
                matcher_type=ChoiceMatcher if choices else GuideMatcher,
                opener=opener,
                trigger=trigger,
                watchdog=self._watchdog,
                max_new_tokens=max_new_tokens,
                must_complete=sampling.complete_guide,
                max_reasoning_tokens=min(budget, room),
                cuts_reasoning=room < budget,
                end_ids=frozenset(end_ids or (self._closing_ids if grammar or choices else ())),
                ends_early=bool(end_ids),
            )

        if sampling.has_choices:
            return self._choices.request(sampling, after_space, partial(guide_with, None))
        if sampling.guided_decoding_guide_type:
            source = (sampling.guided_decoding_guide_type, _guide_text(sampling), after_space)
            return grammars.request(source, guide_with)
        ready: Future[Guide] = Future()
        ready.set_result(guide_with(None))
        return ready

    def close(self) -> None:
        for _, grammars in list(self._vocabularies.values()):
            grammars.close()
        self._choices.close()
        self.catalogs.close()
        self._watchdog.close()

    def _vocabulary(self, spells_special: bool) -> tuple[TokenSets, GrammarCache]:
        """A grammar is compiled for one vocabulary. Most servers never need the second."""
        with self._lock:
            if spells_special not in self._vocabularies:
                tokens = TokenSets(self._tokenizer, self._vocab_size, spells_special)
                self._vocabularies[spells_special] = tokens, GrammarCache(tokens.pieces)
            return self._vocabularies[spells_special]


def _guide_text(sampling: SamplingConfig) -> str:
    text = (sampling.guided_decoding_guide or "").removeprefix("\ufeff")
    if (size := len(text.encode())) > MAX_GUIDE_BYTES:
        raise InvalidRequestError(
            f"guided_decoding_guide has {size} bytes, but the limit is {MAX_GUIDE_BYTES}."
        )
    if text and sampling.guided_decoding_guide_type == "json":
        raise InvalidRequestError(
            "Guide type json takes no guided_decoding_guide. For a schema, use json_schema."
        )
    return text


def _spare_tokens(
    grammar: Grammar, opener: Opener | None, trigger: Trigger | None, max_new_tokens: int
) -> int:
    if grammar.shortest_answer == math.inf:
        raise InvalidRequestError(
            f"complete_guide needs an answer of at most {MAX_ENDING_BYTES} bytes that the model's "
            "tokens can spell, and this guide's shortest is none."
        )
    needed = int(grammar.shortest_answer) + len(trigger or ())
    if needed + len(opener or ()) > max_new_tokens:
        raise InvalidRequestError(
            f"complete_guide needs {needed + len(opener or ())} tokens for the shortest answer"
            f"{' and the trigger' if trigger else ''}, but max_tokens and the context leave "
            f"{max_new_tokens}."
        )
    return max_new_tokens - needed


def _reasoning_budget(
    sampling: SamplingConfig, trigger: Trigger | None, max_new_tokens: int
) -> int:
    if sampling.max_reasoning_tokens is not None:
        return sampling.max_reasoning_tokens
    # In a short request, the last quarter may not even hold the trigger and one token of answer.
    room = max_new_tokens - len(trigger or ()) - 1
    return max(0, min(max_new_tokens * 3 // 4, room))
