"""`vllm_model`: the tensors of Triton's vLLM backend."""

import json
import threading
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from beamwright.errors import InvalidRequestError
from beamwright.limits import MAX_TOP_LOG_PROBS
from beamwright.text.tokenizer import Tokenizer, keep_torch_out
from beamwright.triton_backend.models import bls
from beamwright.triton_backend.pipelines.other_wires import vllm_parameters
from beamwright.triton_backend.pipelines.other_wires.translation import (
    FINISH_REASONS,
    Translation,
    inputs_of,
    is_set,
)
from beamwright.triton_backend.relay.relay import RelayedRequest, Tensors
from beamwright.triton_backend.wire import arrays
from beamwright.triton_backend.wire.response_encoding import Response
from beamwright.vllm_fields import ranked_log_probs
from beamwright_client import Result, Sequence


class TritonPythonModel(bls.TritonPythonModel):
    own_parameters: Mapping[str, type] = {
        "tokenizer_dir": str,
        "revision": str,
        "trust_remote_code": bool,
    }
    reads_request_parameters = True
    _loading = threading.Lock()
    _tokenizer: Tokenizer | None = None

    def _route(self, relayed: RelayedRequest) -> Iterator[Tensors]:
        inputs = inputs_of(relayed)
        keywords, best_of, logprobs = vllm_parameters.read(inputs, relayed.reply.parameters)
        needs: dict[str, bool | int] = {}
        if is_set(inputs, "return_cumulative_logprob"):
            needs["return_log_probs"] = True
        if logprobs is not None and is_set(inputs, "return_logprobs"):
            # All that the core has, to find the rank of the token that was picked.
            needs |= {"return_log_probs": True, "num_top_log_probs": MAX_TOP_LOG_PROBS}
            if keywords.get("num_top_log_probs"):
                raise InvalidRequestError("Give logprobs or num_top_log_probs, not both.")
        translation = Translation(relayed, keywords, best_of, needs)
        if np.size(inputs.get("image", ())):
            self._add_images(relayed, inputs["image"])
        encode = partial(self._encode, inputs, translation, logprobs)
        yield from translation.responses(self._core, self._core_inputs(relayed), encode)

    def _add_images(self, relayed: RelayedRequest, images: np.ndarray) -> None:
        raise InvalidRequestError(
            "image needs a vision model and --pipeline multimodal, which has vllm_model too."
        )

    def _encode(
        self,
        inputs: Mapping[str, np.ndarray],
        translation: Translation,
        logprobs: int | None,
        result: Result,
    ) -> Response:
        if "settled_lengths" in result.tensors:
            return {}  # A stream here cannot take text back, so beams come at their end.
        row, sampling = result.sequences, translation.sampling
        response = {"text_output": arrays.encode_texts([translation.echo + s.text for s in row])}
        if is_set(inputs, "return_finish_reason"):
            reasons = [FINISH_REASONS.get(one.finish_reason, "abort") for one in row]
            response["finish_reason"] = arrays.encode_texts(reasons)
        if is_set(inputs, "return_cumulative_logprob"):
            sums = [one.cum_log_prob or 0 for one in row]
            response["cumulative_logprob"] = np.array(sums, np.float32)
        if is_set(inputs, "return_logprobs"):
            scores = [None if logprobs is None else self._scores(one, logprobs) for one in row]
            response["logprobs"] = arrays.encode_texts(list(map(json.dumps, scores)))
        if sampling.return_num_input_tokens:
            response["num_input_tokens"] = np.array([result.num_input_tokens], np.uint32)
        if sampling.return_num_output_tokens:
            response["num_output_tokens"] = np.array([len(s.token_ids) for s in row], np.uint32)
        return response

    def _scores(self, sequence: Sequence, count: int) -> list[dict]:
        spell = self._load_tokenizer().token_bytes
        tops = zip(sequence.top_log_prob_ids or (), sequence.top_log_probs or (), strict=True)
        return [
            ranked_log_probs(token, value, list(zip(*top, strict=True)), count, spell)
            for token, value, top in zip(
                sequence.token_ids, sequence.log_probs or (), tops, strict=False
            )
        ]

    def _load_tokenizer(self) -> Tokenizer:
        """Loads on first use: only `logprobs` needs it, and it would slow every start."""
        with self._loading:
            if self._tokenizer is None:
                keep_torch_out()
                given = self._parameters
                self._tokenizer = Tokenizer.load(
                    given["tokenizer_dir"],
                    given.get("trust_remote_code", False),
                    given.get("revision"),
                )
            return self._tokenizer
