"""Turns the engine's outputs into response tensors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from beamwright.engine_config import BLOCK_SIZE
from beamwright.outputs import PromptOutput, RequestOutput, SequenceOutput
from beamwright.sampling_config import SamplingConfig
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.wire import arrays, phases

Response = dict[str, np.ndarray]

_DTYPES = {"INT32": np.int32, "INT64": np.int64, "FP32": np.float32}
_TEXT_NAMES = frozenset(spec.name for spec in tensors.TEXT_OUTPUTS)


class RowEncoder:
    """Encodes the outputs of one row of a request, in the order they came."""

    def __init__(self, index: int, sampling: SamplingConfig, vocab_size: int, unary: bool) -> None:
        self._index = index
        self._sampling = sampling
        self._vocab_size = vocab_size
        self._unary = unary
        self._is_first = True
        self._log_probs_so_far: defaultdict[int, list[float]] = defaultdict(list)

    def encode(self, output: RequestOutput) -> Iterator[Response]:
        together = self._unary or output.is_beam_search
        groups = [output.sequences] if together else [[one] for one in output.sequences]
        for position, sequences in enumerate(filter(None, groups)):
            response = self._sequences(sequences) | self._numbers(output, sequences)
            if self._sampling.return_log_probs:
                response |= self._log_probs(sequences, output.is_beam_search)
            if output.catalog_version is not None:
                response["catalog_version"] = arrays.encode_texts([output.catalog_version])[None]
            if output.settled is not None:
                response["settled_lengths"] = np.array([output.settled], np.int32)
            if output.prompt is not None and position == 0:
                response |= _prompt_tensors(output.prompt)
            if output.context_phase_params is not None and position == 0:
                response[phases.PAYLOAD] = phases.encode(output.context_phase_params)
            self._is_first = False
            yield response

    def _sequences(self, sequences: Sequence[SequenceOutput]) -> Response:
        response = {
            "text_output": arrays.encode_texts([one.text for one in sequences]),
            "reasoning_output": arrays.encode_texts([one.reasoning for one in sequences]),
            "finish_reason": arrays.encode_texts([one.finish_reason or "" for one in sequences]),
            "output_ids": _padded([one.token_ids for one in sequences], np.int32),
            "sequence_length": np.array([[len(one.token_ids) for one in sequences]], np.int32),
        }
        if any(one.stop_reason for one in sequences):
            reasons = [one.stop_reason or "" for one in sequences]
            response["stop_reason"] = arrays.encode_texts(reasons)
        if self._sampling.has_choices:
            response["choice_index"] = np.array([[one.choice_index for one in sequences]], np.int32)
        if count := self._sampling.num_top_log_probs:
            ids = [one.top_log_prob_ids for one in sequences]
            values = [one.top_log_probs for one in sequences]
            response["top_log_prob_ids"] = _padded(ids, np.int32, count)
            response["top_log_probs"] = _padded(values, np.float32, count)
        if self._sampling.return_generation_logits:
            logits = [one.generation_logits for one in sequences]
            response["generation_logits"] = _padded(logits, np.float32, self._vocab_size)
        return response

    def _numbers(self, output: RequestOutput, sequences: Sequence[SequenceOutput]) -> Response:
        counts = {"batch_index": self._index, "sequence_index": sequences[0].index}
        if self._sampling.return_num_input_tokens:
            counts["num_input_tokens"] = output.num_input_tokens
            if self._is_first:
                counts["num_cached_tokens"] = output.metrics.kv_cache_reused_blocks * BLOCK_SIZE
        if self._sampling.return_num_output_tokens:
            counts["num_output_tokens"] = sum(one.num_generated for one in sequences)
        response = {name: np.array([[count]], np.int32) for name, count in counts.items()}
        if self._sampling.return_perf_metrics:
            for spec in tensors.PERF_OUTPUTS:
                value = getattr(output.metrics, spec.name)
                response[spec.name] = np.array([[value]], _DTYPES[spec.wire_type])
        return response

    def _log_probs(self, sequences: Sequence[SequenceOutput], is_beam_search: bool) -> Response:
        sums = [one.cum_log_prob or 0 for one in sequences]
        response = {"cum_log_probs": np.array([sums], np.float32)}
        if is_beam_search:
            rows = [one.log_probs for one in sequences]
            scores = [one.beam_score or 0 for one in sequences]
            response["beam_scores"] = np.array([scores], np.float32)
        else:
            # Unlike the tokens, these cover the whole stream so far, as in TensorRT-LLM.
            for one in sequences:
                self._log_probs_so_far[one.index] += one.log_probs or ()
            rows = [self._log_probs_so_far[one.index] for one in sequences]
        response["output_log_probs"] = _padded(rows, np.float32)
        return response


def join_rows(responses: Sequence[Response]) -> Response:
    """One response for a whole batch. Here the texts get a batch axis too."""
    joined = {}
    for name, sample in {name: t for response in responses for name, t in response.items()}.items():
        # A row that did not ask for this output is all padding.
        absent = np.zeros((0,) * (sample.ndim - (name not in _TEXT_NAMES)), sample.dtype)
        rows = [_row_of(response, name) if name in response else absent for response in responses]
        padding = 0 if name == "sequence_length" else _padding_for(sample.dtype)
        joined[name] = arrays.stack_padded(rows, padding)
    return joined


def _row_of(response: Response, name: str) -> np.ndarray:
    return response[name] if name in _TEXT_NAMES else response[name][0]


def _padding_for(dtype: np.dtype) -> Any:
    return {"O": b"", "i": -1, "u": 0, "f": 0}[dtype.kind]


def _padded(rows: Sequence[Any], dtype: type[np.generic], *entry_shape: int) -> np.ndarray:
    """`[1, rows, longest, *entry_shape]` from one list, maybe empty, for each sequence."""
    each = [np.array(row or (), dtype).reshape(-1, *entry_shape) for row in rows]
    return arrays.stack_padded(each, _padding_for(each[0].dtype))[np.newaxis]


def _prompt_tensors(prompt: PromptOutput) -> Response:
    parts = (
        ("context_logits", prompt.logits, np.float32),
        ("prompt_log_probs", prompt.log_probs, np.float32),
        ("prompt_top_log_prob_ids", prompt.top_log_prob_ids, np.int32),
        ("prompt_top_log_probs", prompt.top_log_probs, np.float32),
    )
    return {
        name: np.ascontiguousarray(value, dtype)[np.newaxis]
        for name, value, dtype in parts
        if value is not None
    }
