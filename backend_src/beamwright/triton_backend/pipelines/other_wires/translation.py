"""What both wires do: fields to the core's tensors, and its responses to a row of sequences."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from tritonclient.utils import triton_to_np_dtype

from beamwright.errors import InvalidRequestError
from beamwright.fields import FIELDS_BY_SPELLING, WORD_LIST
from beamwright.sampling_config import SamplingConfig
from beamwright.triton_backend.config import tensors
from beamwright.triton_backend.relay.relay import RelayedRequest
from beamwright.triton_backend.wire import arrays
from beamwright.triton_backend.wire.request_decoding import CALLER_IS_UNARY
from beamwright.triton_backend.wire.response_encoding import Response
from beamwright_client import Result, Sequence
from beamwright_client.results import read_result

FINISH_REASONS = {None: "None", "end_id": "stop", "stop_words": "stop", "length": "length"}
_NOTHING_NEW = Sequence(index=0, text="", reasoning="", token_ids=[], finish_reason=None)
_OUTPUTS_BY_FIELD = {
    "return_log_probs": ("output_log_probs", "cum_log_probs", "beam_scores"),
    "return_prompt_log_probs": (
        "prompt_log_probs",
        "prompt_top_log_prob_ids",
        "prompt_top_log_probs",
    ),
    "num_top_log_probs": ("top_log_prob_ids", "top_log_probs"),
    "return_context_logits": ("context_logits",),
    "return_generation_logits": ("generation_logits",),
    "return_perf_metrics": tuple(spec.name for spec in tensors.PERF_OUTPUTS),
    "return_num_input_tokens": ("num_input_tokens", "num_cached_tokens"),
    "return_num_output_tokens": ("num_output_tokens",),
    "has_choices": ("choice_index", "catalog_version"),
}
_BY_SEQUENCE = (
    *_OUTPUTS_BY_FIELD["return_log_probs"],
    *_OUTPUTS_BY_FIELD["num_top_log_probs"],
    *("generation_logits", "choice_index"),
)


class Translation:
    """One request, whose inputs it replaces. `needs` are fields that the wire's outputs need."""

    def __init__(
        self,
        relayed: RelayedRequest,
        keywords: Mapping[str, Any],
        best_of: int | None,
        needs: Mapping[str, Any],
    ) -> None:
        self._relayed = relayed
        self.sampling = sampling = SamplingConfig(**keywords)
        self._drawn = _count_draws(sampling, best_of)
        added = {
            **needs,
            "exclude_input_in_output": True,
            "num_return_sequences": self._drawn,
            "return_num_input_tokens": True,
            "return_num_output_tokens": True,
        }
        if self._drawn > sampling.num_sequences:
            added["return_log_probs"] = True
        values = {name: getattr(sampling, name) for name in sampling.given} | added
        if "text_input" not in relayed.inputs:
            raise InvalidRequestError("text_input is required.")
        if (prompts := relayed.inputs["text_input"].as_numpy()).size != 1:
            raise InvalidRequestError(f"text_input has {prompts.size} texts, but must have 1.")
        is_shown = not (sampling.stream or sampling.exclude_input_in_output)
        self.echo = arrays.decode_text("text_input", prompts.item()) if is_shown else ""
        inputs = {name: _tensor(name, value) for name, value in values.items() if value is not None}
        inputs["text_input"] = prompts.reshape(1, 1)
        relayed.inputs = {name: pb_utils.Tensor(name, array) for name, array in inputs.items()}

    def responses(
        self, core: str, inputs: Mapping[str, Any], encode: Callable[[Result], Response]
    ) -> Iterator[list[Any]]:
        """`encode` gets a result with a place for each sequence, also one that has not changed."""
        relayed, sampling = self._relayed, self.sampling
        relayed.parameters[CALLER_IS_UNARY] |= not sampling.stream  # All sequences come as one.
        names = [spec.name for spec in tensors.OUTPUTS]
        row = [_NOTHING_NEW] * sampling.num_sequences
        for tensors_of_core in relayed.generate(core, list(inputs.values()), names):
            given = {tensor.name(): tensor.as_numpy() for tensor in tensors_of_core}
            result = read_result(given)
            places = self._ranking(result.sequences)
            ours = self._own_outputs(given, places)
            if sampling.stream and not sampling.is_beam_search:
                row = [_without_new_tokens(sequence) for sequence in row]
                row[result.sequences[0].index] = result.sequences[0]
            else:
                row = [result.sequences[place] for place in places]
            if theirs := encode(replace(result, sequences=row)):
                if sampling.has_reasoning_trigger:
                    ours["reasoning_output"] = arrays.encode_texts([one.reasoning for one in row])
                yield [pb_utils.Tensor(name, array) for name, array in (ours | theirs).items()]

    def _ranking(self, sequences: list[Sequence]) -> list[int]:
        places = list(range(len(sequences)))
        if self._drawn > self.sampling.num_sequences:
            places.sort(key=lambda place: -(sequences[place].cum_log_prob or 0))
        return places[: self.sampling.num_sequences]

    def _own_outputs(self, given: Response, places: list[int]) -> Response:
        """What Beamwright's own fields asked for, as the core has it but for the batch axis."""
        outputs = {}
        for keyword, names in _OUTPUTS_BY_FIELD.items():
            for name in given.keys() & names if getattr(self.sampling, keyword) else ():
                outputs[name] = given[name][0][places] if name in _BY_SEQUENCE else given[name][0]
        if outputs and self.sampling.stream and self.sampling.num_sequences > 1:
            outputs["sequence_index"] = given["sequence_index"][0]
        return outputs


def inputs_of(relayed: RelayedRequest) -> dict[str, np.ndarray]:
    return {name: tensor.as_numpy() for name, tensor in relayed.inputs.items()}


def is_set(inputs: Mapping[str, np.ndarray], name: str) -> bool:
    return name in inputs and bool(inputs[name].item())


def _count_draws(sampling: SamplingConfig, best_of: int | None) -> int:
    wanted = sampling.num_sequences
    if best_of in (None, 1, sampling.num_rows):
        return wanted
    assert best_of is not None
    if best_of < wanted or sampling.is_beam_search or sampling.stream or sampling.is_greedy:
        allowed = f"{sampling.num_rows}, or more when sampling without a stream"
        raise InvalidRequestError.for_field("best_of", best_of, allowed)
    return best_of


def _without_new_tokens(sequence: Sequence) -> Sequence:
    return replace(sequence, text="", reasoning="", token_ids=[], log_probs=None)


def _tensor(keyword: str, value: Any) -> np.ndarray:
    field = FIELDS_BY_SPELLING[keyword]
    if field.dims == WORD_LIST:
        return arrays.encode_word_lists([value])
    if field.wire_type == "STRING":
        return arrays.encode_texts([value] if isinstance(value, str) else value)[np.newaxis]
    dtype = triton_to_np_dtype(field.wire_type)
    return np.array(value, dtype, ndmin=len(field.dims))[np.newaxis]
