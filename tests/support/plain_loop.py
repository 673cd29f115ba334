"""What the manual says a request gives, as plain loops: no cache, no batch and no kernel.

Only the noise is the product's, since a seed means nothing else. The tokenizer must spell a trigger
in one way only, and no item of a choice may start another.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass, replace

import regex
import torch

from beamwright.kernels.reference.noise import draw_key, gumbel_noise

BANNED = -math.inf


class NoLegalTokenError(Exception):
    pass


@dataclass(frozen=True)
class Sequence:
    tokens: tuple = ()
    answer_from: int | None = 0
    """Where the answer starts among the tokens. None while it reasons."""
    forced_from: int = 0
    """From this many tokens on, the trigger is forced."""
    reasoning: str = ""
    text: str = ""
    is_steered: bool = False
    reason: str | None = None
    logits: tuple = ()
    """The model's own, for each token."""
    total: float = 0.0
    score: float | None = None

    @property
    def answer(self):
        return () if self.answer_from is None else self.tokens[self.answer_from :]


class PlainLoop:
    """`next_logits` takes contexts of one length. `language` is a pattern, or a list of items."""

    def __init__(self, next_logits, tokenizer, prompt, fields, language=None):
        self._next_logits, self._tokenizer, self._prompt = next_logits, tokenizer, tuple(prompt)
        self._get, self._language = fields.get, language
        self._encode = functools.cache(
            lambda text: tuple(tokenizer.encode(text, add_special_tokens=False))
        )
        self._pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
        self._special = set(tokenizer.all_special_ids)
        kept = set(tokenizer.convert_tokens_to_ids(fields.get("keep_special_tokens", [])))
        self._hidden = self._special - kept if fields.get("skip_special_tokens", True) else set()
        own_ends = (
            () if fields.get("ignore_eos") else [fields.get("end_id", tokenizer.eos_token_id)]
        )
        self._ends = {*own_ends, *fields.get("stop_token_ids", ())} - {-1}
        self._trigger = self._encode(fields.get("guidance_start_text", ""))
        if "guidance_start_token_id" in fields:
            self._trigger = (fields["guidance_start_token_id"],)
        self._opener = self._encode(fields.get("reasoning_start_text", ""))
        self._limit = fields["max_tokens"]
        if drafts := fields.get("draft_input_ids"):
            self._limit = min(self._limit, len(drafts) + 1)

    def run(self):
        """Its sequences, or its beams from the best on."""
        if widths := self._get("beam_width_array") or [self._get("beam_width")] * bool(
            self._get("beam_width")
        ):
            return self._search(widths)[: self._get("num_return_sequences")]
        count = self._get("num_return_sequences", 1)
        return [self._draw_sequence((self._get("seed") + at) % 2**64) for at in range(count)]

    def shown(self, tokens):
        return "".join(self._pieces[token] for token in tokens if token not in self._hidden)

    def _draw_sequence(self, seed):
        sequence, top_p = self._start(), self._get("top_p", 1)
        drafts = self._get("draft_input_ids")
        while not sequence.reason:
            context, step = self._prompt + sequence.tokens, len(sequence.tokens)
            (logits,) = self._next_logits([context])
            scores = self._controlled(logits, sequence)
            if max(scores) == BANNED:
                raise NoLegalTokenError
            pick = self._draw(torch.tensor(scores).double(), top_p, seed, step)
            sequence = self._extend(sequence, pick, logits)
            is_rejected = drafts and drafts[step : step + 1] != [pick]
            if not sequence.reason and (is_rejected or step + 1 == self._limit):
                sequence = replace(sequence, reason="length")
            top_p = max(top_p * self._get("top_p_decay", 1), self._get("top_p_min", 1e-6))
            if sequence.tokens[-1:] == (self._get("top_p_reset_ids"),):
                top_p = self._get("top_p")
        return sequence

    def _draw(self, scores, top_p, seed, step):
        if not any(map(self._get, ("temperature", "top_k", "top_p", "min_p"))):
            return int(scores.argmax())
        odds, order = (scores / self._get("temperature", 1)).softmax(0).sort(descending=True)
        # Tokens that tie with the last one kept are kept too.
        odds[odds < odds[: self._get("top_k", len(odds))].min()] = 0
        odds[odds < odds[odds.cumsum(0) - odds < top_p * odds.sum()].min()] = 0
        odds[odds < self._get("min_p", 0) * odds[0]] = 0
        odds, position = odds[order.argsort()] / odds.sum(), len(self._prompt) + step
        if step < len(self._get("draft_logits", ())):
            draft = self._get("draft_input_ids")[step]
            theirs = torch.tensor(self._get("draft_logits")[step]).softmax(0)
            uniform = draw_key(seed, -position) % 2**53 / 2**53
            if odds[draft] > self._get("draft_acceptance_threshold", uniform) * theirs[draft]:
                return draft
            odds = (odds - theirs).clamp(min=0)
        noise = gumbel_noise(torch.tensor([draw_key(seed, position)]), len(odds))[0]
        return int((odds.log() + noise).argmax())

    def _search(self, widths):
        live, finished, widest = [self._start()], [], max(widths)
        penalty, stopping = self._get("length_penalty", 0), self._get("early_stopping", 1)
        for length in range(1, self._limit + 1):
            width = widths[min(length, len(widths)) - 1]
            children, live = self._ranked_children(live, width), []
            for rank, child in children:
                if len(live) == width:
                    break
                if not child.reason:
                    live.append(child)
                reason = child.reason or ("length" if length == self._limit else None)
                if reason and rank < width:
                    score = child.total / length**penalty
                    finished.append(replace(child, reason=reason, score=score))
            finished = self._distinct(sorted(finished, key=lambda beam: -beam.score))[:widest]
            if not live:
                break
            if len(finished) == widest:
                longest = self._limit if stopping == 2 and penalty > 0 else length
                best = max(beam.total for beam in live) / longest**penalty
                if stopping == 1 or best <= finished[-1].score:
                    break
        if not finished:
            raise NoLegalTokenError
        return finished

    def _ranked_children(self, beams, width):
        """Of as many candidates as transformers looks at. Picks that write the same count once."""
        rate, candidates = self._get("beam_search_diversity_rate", 0), []
        rows = self._next_logits([self._prompt + beam.tokens for beam in beams])
        for at, (beam, logits) in enumerate(zip(beams, rows, strict=True)):
            for pick, score in enumerate(self._controlled(logits.log_softmax(0), beam)):
                if score > BANNED:
                    candidates.append((beam.total + score + rate * at, at, pick, score))
        best = sorted(candidates, reverse=True)[: max(2, 1 + len(self._ends)) * width]
        children, has_items = {}, isinstance(self._language, list)
        for rank, (_, at, pick, score) in enumerate(best):
            child = replace(self._extend(beams[at], pick, rows[at]), total=beams[at].total + score)
            is_end = child.tokens == beams[at].tokens
            key = child.tokens, pick if is_end and not has_items else is_end
            children.setdefault(key, (len(children) if has_items else rank, child))
        return children.values()

    def _distinct(self, beams):
        if self._language is None:
            return beams
        best = {}
        for beam in beams:
            if isinstance(self._language, str):
                best.setdefault((beam.reasoning, beam.text), beam)
            else:
                best.setdefault(beam.answer if self.choice_index(beam) >= 0 else beam.tokens, beam)
        return list(best.values())

    def choice_index(self, sequence):
        is_whole = sequence.reason != "length" and list(sequence.answer) in self._language
        return self._language.index(list(sequence.answer)) if is_whole else -1

    def _controlled(self, logits, sequence):
        get, scores, context = self._get, logits.tolist(), self._prompt + sequence.tokens
        biases = [*enumerate(get("embedding_bias", ()))]
        biases += zip(get("logit_bias_ids", ()), get("logit_bias_values", ()), strict=True)
        words = get("embedding_bias_words", ()), get("embedding_bias_weights", ())
        for word, weight in zip(*words, strict=True):
            biases += [(token, weight) for token in set(self._encode(word))]
        for token, bias in biases:
            scores[token] += bias
        counts = Counter(self._prompt[get("prompt_ignore_length", 0) :] + sequence.tokens)
        for token, score in enumerate(scores):
            if token in context:
                scores[token] *= get("repetition_penalty", 1) ** (-1 if score > 0 else 1)
            if counts[token]:
                frequency = get("frequency_penalty", 0) * counts[token]
                scores[token] -= get("presence_penalty", 0) + frequency
        for processor in get("logits_processors", ()):
            scores = processor(torch.tensor([context]), torch.tensor([scores]))[0].tolist()
        words = [*map(tuple, get("bad_words_list", ())), *map(self._encode, get("bad_words", ()))]
        if size := get("no_repeat_ngram_size"):
            words += [context[at : at + size] for at in range(len(context) - size + 1)]
        banned = {word[-1] for word in words if (*context, word[-1])[-len(word) :] == word}
        legal = self._legal(sequence).intersection(get("allowed_token_ids", range(len(scores))))
        return [score if token in legal - banned else BANNED for token, score in enumerate(scores)]

    def _start(self):
        if not self._trigger:
            return Sequence()
        spare = self._limit - len(self._trigger)
        budget = self._get("max_reasoning_tokens", max(0, min(self._limit * 3 // 4, spare - 1)))
        room = spare - _shortest_ending(self._language, "") if self._get("complete_guide") else 99
        self._cuts_reasoning = room < budget
        return Sequence(answer_from=0 if self._opener else None, forced_from=min(budget, room))

    def _legal(self, sequence):
        """What `min_tokens`, the trigger and the guide leave."""
        length = len(sequence.tokens)
        ends = self._ends if length >= self._get("min_tokens", 0) else set()
        free = set(range(len(self._pieces))) - self._ends | ends
        if sequence.answer_from is None:
            return {self._next_of_trigger(sequence)} | (
                free if length < sequence.forced_from else set()
            )
        if self._language is None:
            return free
        legal = self._continuations(sequence, is_limited=self._get("complete_guide"))
        if self._is_whole(sequence):
            legal = (legal - self._ends | ends) or self._ends or {self._tokenizer.eos_token_id}
        return legal if length else legal.union(self._opener)

    def _continuations(self, sequence, is_limited):
        answer = sequence.answer
        if isinstance(self._language, list):
            excluded = self._get("exclude_choices", ())
            items = (tuple(item) for at, item in enumerate(self._language) if at not in excluded)
            return {item[len(answer)] for item in items if item[:-1][: len(answer)] == answer}
        left = self._limit - len(sequence.tokens) - 1
        texts = {token: self.shown(answer) + piece for token, piece in enumerate(self._pieces)}
        return {
            token
            for token, text in texts.items()
            if regex.fullmatch(self._language, text, partial=True)
            and not (is_limited and _shortest_ending(self._language, text) > left)
        }

    def _is_whole(self, sequence):
        if isinstance(self._language, str):
            return bool(regex.fullmatch(self._language, self.shown(sequence.answer)))
        return self._language is None or list(sequence.answer) in self._language

    def _next_of_trigger(self, sequence):
        return self._trigger[self._count_begun(sequence.tokens)]

    def _count_begun(self, tokens):
        """How many of the trigger's tokens end these."""
        sizes = range(1, len(self._trigger) + 1)
        return max((size for size in sizes if tokens[-size:] == self._trigger[:size]), default=0)

    def _extend(self, before, pick, logits):
        if self._get("complete_guide"):
            before = replace(before, is_steered=before.is_steered or self._steers(before))
        if before.answer_from is None:
            return self._extend_reasoning(before, pick, logits)
        closes = self._language and not self._ends and pick == self._tokenizer.eos_token_id
        if (pick in self._ends or closes) and self._is_whole(before):
            return replace(before, reason="length" if before.is_steered else "end_id")
        after = replace(before, tokens=(*before.tokens, pick), logits=(*before.logits, logits))
        if after.tokens == self._opener:
            return replace(after, answer_from=None)
        after = replace(after, text=self.shown(after.answer))
        if len(after.tokens) >= self._get("min_tokens", 0) and (span := self._stop(before, after)):
            cut = span[self._get("include_stop_words", True)]
            return replace(after, text=after.text[:cut], reason="stop_words")
        is_last = isinstance(self._language, list) and not self._ends and self._is_whole(after)
        return replace(after, reason="end_id" if is_last else None)

    def _extend_reasoning(self, before, pick, logits):
        if pick in self._ends:
            pick, before = self._next_of_trigger(before), replace(before, forced_from=0)
        tokens = (*before.tokens, pick)
        begun = self._count_begun(tokens)
        is_over = begun == len(self._trigger)
        left_out = begun if is_over or len(tokens) >= before.forced_from else 0
        return replace(
            before,
            tokens=tokens,
            logits=(*before.logits, logits),
            reasoning=self.shown(tokens[len(self._opener) : len(tokens) - left_out]),
            answer_from=len(tokens) if is_over else None,
        )

    def _steers(self, sequence):
        if sequence.answer_from is None:
            return self._cuts_reasoning and 0 < sequence.forced_from <= len(sequence.tokens)
        return self._continuations(sequence, True) != self._continuations(sequence, False)

    def _stop(self, before, after):
        """The start and the end, in the text, of the stop word that the latest token ends first."""
        spans = [
            (end - len(word), end)
            for end in range(len(before.text) + 1, len(after.text) + 1)
            for word in self._get("stop_words", ())
            if after.text[:end].endswith(word)
        ]
        spans += [
            (len(after.text) - len(self.shown(word)), len(after.text))
            for word in self._get("stop_words_list", ())
            if after.answer[-len(word) :] == tuple(word)
        ]
        return next(iter(spans), None)


@functools.cache
def _shortest_ending(pattern, text):
    """In characters, for a JSON list of digits."""
    endings = (f"{start}{',0' * count}]" for count in range(9) for start in ("", "0", "[0"))
    return min(len(each) for each in ("", *endings) if regex.fullmatch(pattern, text + each))
