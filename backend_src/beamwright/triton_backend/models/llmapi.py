"""`tensorrt_llm` of the llmapi pipeline: the tensors of TensorRT-LLM's LLM API model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from beamwright import fields
from beamwright.engine_config import BLOCK_SIZE
from beamwright.errors import InvalidRequestError
from beamwright.sampling_config import SamplingConfig
from beamwright.triton_backend.models import bls
from beamwright.triton_backend.pipelines.other_wires.configs import SAMPLING_PARAM
from beamwright.triton_backend.pipelines.other_wires.translation import (
    FINISH_REASONS,
    Translation,
    inputs_of,
    is_set,
)
from beamwright.triton_backend.relay.relay import RelayedRequest, Tensors
from beamwright.triton_backend.wire import arrays, request_decoding
from beamwright.triton_backend.wire.response_encoding import Response
from beamwright.triton_backend.wire.return_path import CalleeError
from beamwright_client import Result

_DEFAULTS = {"max_tokens": 32, "include_stop_words": False}
_OUR_NAMES = {"stop": "stop_words", "exclude_input_from_output": "exclude_input_in_output"}


class TritonPythonModel(bls.TritonPythonModel):
    def _route(self, relayed: RelayedRequest) -> Iterator[Tensors]:
        inputs = inputs_of(relayed)
        best_of = inputs.pop(f"{SAMPLING_PARAM}best_of", np.array(None)).item()
        needs = {"return_log_probs": True} if is_set(inputs, "return_cumulative_logprob") else {}
        translation = Translation(relayed, _keywords(inputs), best_of, needs)
        encoder = _Encoder(inputs, translation)
        for tensors in translation.responses(
            self._core, self._core_inputs(relayed), encoder.encode
        ):
            if translation.sampling.stream or not encoder.is_cancelled:
                yield tensors
        if encoder.is_cancelled:
            raise CalleeError("CANCELLED", "Request cancelled by client")


def _keywords(inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    keywords = fields.keywords_from(request_decoding.fields_in(inputs))
    for name, tensor in inputs.items():
        if (short := name.removeprefix(SAMPLING_PARAM)) != name:
            ((keyword, value),) = request_decoding.fields_in(
                {_OUR_NAMES.get(short, short): tensor}
            ).items()
            if not np.array_equal(keywords.setdefault(keyword, value), value):
                raise InvalidRequestError(f"{name} and {keyword} are one field and must agree.")
    # Here a temperature of 1 samples, unless beams make it the neutral value.
    if keywords.get("temperature") == 1 and not keywords.get("top_p"):
        keywords["top_p"] = 1
    return _DEFAULTS | keywords


class _Encoder:
    def __init__(self, inputs: Mapping[str, np.ndarray], translation: Translation) -> None:
        self._wanted = {
            name for name in inputs if name.startswith("return_") and is_set(inputs, name)
        }
        self._sampling: SamplingConfig = translation.sampling
        self._echo = translation.echo
        self._texts: defaultdict[int, str] = defaultdict(str)
        self.is_cancelled = False

    def encode(self, result: Result) -> Response:
        row = result.sequences
        self.is_cancelled |= any(one.finish_reason == "cancelled" for one in row)
        if self._sampling.is_beam_search:
            self._texts.clear()
        for place, sequence in enumerate(row):
            self._texts[place] += sequence.text
        response = {
            "text_output": arrays.encode_texts([self._echo + t for t in self._texts.values()])
        }
        if "return_finish_reason" in self._wanted:
            reasons = [FINISH_REASONS.get(one.finish_reason, "cancelled") for one in row]
            response["finish_reason"] = arrays.encode_texts(reasons)
        if "return_stop_reason" in self._wanted:
            response["stop_reason"] = arrays.encode_texts([str(one.stop_reason) for one in row])
        if "return_cumulative_logprob" in self._wanted:
            sums = [one.cum_log_prob or 0 for one in row]
            response["cumulative_logprob"] = np.array(sums, np.float32)
        if self._sampling.return_perf_metrics:
            reused = result.tensors["kv_cache_reused_blocks"][0]
            of_prompt = np.int32(-(-result.num_input_tokens // BLOCK_SIZE))
            response["kv_cache_reused_block"] = reused
            response["kv_cache_missed_block"] = of_prompt - reused
            response["kv_cache_hit_rate"] = (reused / of_prompt).astype(np.float32)
        return response
