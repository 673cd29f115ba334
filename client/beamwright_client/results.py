"""Typed results, read from a response's tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from beamwright_client.transport import Tensors

FinishReason = Literal["end_id", "stop_words", "length", "cancelled"]

_PROMPT_OUTPUTS = ("prompt_log_probs", "prompt_top_log_prob_ids", "prompt_top_log_probs")


@dataclass(frozen=True, kw_only=True)
class Sequence:
    """One sequence or beam. What was not asked for is `None`.

    In a stream without beams, the texts and the lists hold only what is new.
    """

    index: int
    """The sequence's number, or the beam's rank."""
    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: str | None = None
    """The stop string that ended it, or the id of the stop token."""
    choice_index: int | None = None
    """Its item's place in a choice or a catalogue, or -1 if it is unfinished or was cut short."""
    log_probs: list[float] | None = None
    """One for each generated token among `token_ids`."""
    cum_log_prob: float | None = None
    """Over the whole sequence so far."""
    beam_score: float | None = None
    top_log_prob_ids: list[list[int]] | None = None
    top_log_probs: list[list[float]] | None = None
    generation_logits: np.ndarray | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True)
class Result:
    """A request's result, or one piece of its stream."""

    sequences: list[Sequence]
    num_input_tokens: int
    prompt_log_probs: list[float] | None = None
    """From the prompt's second token on. In a stream, only the first piece has these three."""
    prompt_top_log_prob_ids: list[list[int]] | None = None
    prompt_top_log_probs: list[list[float]] | None = None
    catalog_version: str | None = None
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    """Every other output, by its name and in its shape on the wire."""

    @property
    def text(self) -> str:
        """The text of the first sequence, or of the best beam."""
        return self.sequences[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.sequences[0].token_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.sequences[0].finish_reason


def read_result(response: Tensors) -> Result:
    rest = dict(response)
    sequences = _take_sequences(rest)
    others = {name: rest.pop(name)[0].tolist() for name in _PROMPT_OUTPUTS if name in rest}
    if "catalog_version" in rest:
        others["catalog_version"] = rest.pop("catalog_version").item().decode()
    num_input_tokens = rest.pop("num_input_tokens").item()
    return Result(sequences=sequences, num_input_tokens=num_input_tokens, tensors=rest, **others)


def join_results(results: list[Result]) -> Result:
    """A decoupled model answers each of a request's sequences in a response of its own."""
    if len(results) == 1:
        return results[0]
    sequences = [sequence for result in results for sequence in result.sequences]
    tensors = {name: array for result in results for name, array in result.tensors.items()}
    tensors["num_output_tokens"] = np.sum([r.tensors["num_output_tokens"] for r in results], axis=0)
    return replace(results[0], sequences=sorted(sequences, key=lambda s: s.index), tensors=tensors)


def _take_sequences(tensors: Tensors) -> list[Sequence]:
    """Removes what it reads from `tensors`."""
    lengths = tensors.pop("sequence_length")[0].tolist()
    # Rows hold the prompt or not as the server is set, and the count of new tokens tells which.
    echoed = (sum(lengths) - tensors["num_output_tokens"].item()) // len(lengths)
    generated = [length - echoed for length in lengths]
    first_index = tensors.pop("sequence_index").item()
    texts, reasonings, reasons = (
        [text.decode() for text in tensors.pop(name).ravel()]
        for name in ("text_output", "reasoning_output", "finish_reason")
    )
    columns: dict[str, Any] = {
        "index": range(first_index, first_index + len(lengths)),
        "text": texts,
        "reasoning": reasonings,
        "finish_reason": [reason or None for reason in reasons],
        "token_ids": [row.tolist() for row in _unpadded(tensors.pop("output_ids")[0], lengths)],
    }
    if "stop_reason" in tensors:
        columns["stop_reason"] = [text.decode() or None for text in tensors.pop("stop_reason").flat]
    # The gpt pipeline's ensemble has the second name, since an input there has the first.
    if (log_probs := tensors.pop("output_log_probs", tensors.pop("log_probs", None))) is not None:
        # A stream repeats all earlier ones.
        newest = log_probs[0, :, log_probs.shape[2] - max(generated) :]
        columns["log_probs"] = [row.tolist() for row in _unpadded(newest, generated)]
    for name in ("top_log_prob_ids", "top_log_probs"):
        if name in tensors:
            columns[name] = [row.tolist() for row in _unpadded(tensors.pop(name)[0], generated)]
    for name in ("cum_log_probs", "beam_scores", "choice_index"):
        if name in tensors:
            columns[name.removesuffix("s")] = tensors.pop(name)[0].tolist()
    if "generation_logits" in tensors:
        columns["generation_logits"] = _unpadded(tensors.pop("generation_logits")[0], generated)
    return [
        Sequence(**{name: column[row] for name, column in columns.items()})
        for row in range(len(lengths))
    ]


def _unpadded(rows: np.ndarray, lengths: list[int]) -> list[np.ndarray]:
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]
