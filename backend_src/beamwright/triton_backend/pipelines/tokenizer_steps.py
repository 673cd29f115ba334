"""What `preprocessing` and `postprocessing` compute, with TensorRT-LLM's tensor names."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from beamwright import field_checks as checks
from beamwright.engine_config import DEFAULT_MODEL
from beamwright.errors import InvalidRequestError
from beamwright.text.tokenizer import Tokenizer, keep_torch_out
from beamwright.triton_backend.config.parameters import read_parameters
from beamwright.triton_backend.wire import arrays
from beamwright.triton_backend.wire.request_decoding import Inputs, naming_row
from beamwright.triton_backend.wire.response_encoding import Response

TOKENIZER_PARAMETERS: dict[str, type] = {
    "tokenizer_dir": str,
    "revision": str,
    "trust_remote_code": bool,
}
_WEIGHTS = checks.array(np.float32, 1, may_ban=True)


def load_tokenizer(model_config: Mapping[str, Any], switch: str) -> tuple[Tokenizer, bool]:
    """Also reads the model's one switch for special tokens, which is on by default."""
    parameters = read_parameters(model_config, TOKENIZER_PARAMETERS | {switch: bool})
    return tokenizer_from(parameters), parameters.get(switch, True)


def tokenizer_from(parameters: Mapping[str, Any]) -> Tokenizer:
    keep_torch_out()
    return Tokenizer.load(
        parameters.get("tokenizer_dir", DEFAULT_MODEL),
        parameters.get("trust_remote_code", False),
        parameters.get("revision"),
    )


class Preprocessor:
    """One request's tensors. Only the outputs that were asked for are computed."""

    def __init__(self, tokenizer: Tokenizer, add_special_tokens: bool, inputs: Inputs) -> None:
        if "QUERY" not in inputs:
            raise InvalidRequestError("text_input (QUERY on preprocessing) is required.")
        self._tokenizer = tokenizer
        self._add_special_tokens = add_special_tokens
        self._inputs = inputs
        self._num_rows = len(inputs["QUERY"])
        self._end_id = -1 if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        self._pad_id = self._end_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def compute(self, wanted: Collection[str]) -> Response:
        # Not a cached_property: before Python 3.12, all requests would wait for its one lock.
        tokenizer, prompts = self._tokenizer, cache(self._encode_prompts)
        makers: dict[str, Callable[[], np.ndarray]] = {
            "INPUT_ID": lambda: arrays.stack_padded(prompts(), self._pad_id),
            "REQUEST_INPUT_LEN": lambda: np.array([[len(p)] for p in prompts()], np.int32),
            "DECODER_INPUT_ID": lambda: self._given_or("PAD_ID", self._pad_id),
            "REQUEST_DECODER_INPUT_LEN": lambda: np.ones((self._num_rows, 1), np.int32),
            "BAD_WORDS_IDS": lambda: self._word_lists("BAD_WORDS_DICT", tokenizer.word_spellings),
            "STOP_WORDS_IDS": lambda: self._word_lists("STOP_WORDS_DICT", tokenizer.encode_words),
            "EMBEDDING_BIAS": self._embedding_bias,
            "OUT_END_ID": lambda: self._given_or("END_ID", self._end_id),
            "OUT_PAD_ID": lambda: self._given_or("PAD_ID", self._pad_id),
        }
        outputs = {name: make() for name, make in makers.items() if name in wanted}
        if "REQUEST_OUTPUT_LEN" in self._inputs:
            outputs["REQUEST_OUTPUT_LEN"] = self._inputs["REQUEST_OUTPUT_LEN"]
        return outputs

    def _encode_prompts(self) -> list[np.ndarray]:
        prompts = []
        adds = self._given_or("add_special_tokens", self._add_special_tokens)
        for index, (query,) in enumerate(self._inputs["QUERY"]):
            with naming_row(index, self._num_rows):
                text = arrays.decode_text("text_input", query)
                token_ids = self._tokenizer.encode(text, bool(adds[index, 0]))
            prompts.append(np.array(token_ids, np.int32))
        return prompts

    def _given_or(self, name: str, default: int) -> np.ndarray:
        return self._inputs.get(name, np.full((self._num_rows, 1), default, np.int32))

    def _words(self, name: str) -> list[Sequence[str]]:
        rows = self._inputs.get(name, [()] * self._num_rows)
        check = checks.tuple_of(checks.word)
        return [check(name, [arrays.decode_text(name, word) for word in row]) for row in rows]

    def _word_lists(
        self, name: str, spell: Callable[[list[str]], Sequence[Sequence[int]]]
    ) -> np.ndarray:
        return arrays.encode_word_lists(
            [spell([word for word in row if word]) for row in self._words(name)]
        )

    def _embedding_bias(self) -> np.ndarray:
        words = self._words("EMBEDDING_BIAS_WORDS")
        weights = self._inputs.get("EMBEDDING_BIAS_WEIGHTS", np.zeros((self._num_rows, 0)))
        if not weights.size and not any(map(any, words)):
            return np.zeros((self._num_rows, 0), np.float32)
        if weights.shape[1] != len(words[0]):
            raise InvalidRequestError(
                f"EMBEDDING_BIAS_WORDS has {len(words[0])} entries and EMBEDDING_BIAS_WEIGHTS has "
                f"{weights.shape[1]}, but they must pair up."
            )
        bias = np.zeros((self._num_rows, len(self._tokenizer)), np.float32)
        for row, row_words, row_weights in zip(bias, words, weights, strict=True):
            checked = _WEIGHTS("EMBEDDING_BIAS_WEIGHTS", row_weights)
            for word, weight in zip(self._tokenizer.encode_words(row_words), checked, strict=True):
                np.add.at(row, np.array(word, np.intp), weight)
        return bias


def postprocess(tokenizer: Tokenizer, skip_special_tokens: bool, inputs: Inputs) -> Response:
    """One text for each beam of each row, in one flat list."""
    if "TOKENS_BATCH" not in inputs or 0 in inputs["TOKENS_BATCH"].shape[:2]:
        raise InvalidRequestError("TOKENS_BATCH is required, with at least one sequence.")
    tokens = inputs["TOKENS_BATCH"]
    *rows_and_beams, width = tokens.shape
    lengths = inputs.get("SEQUENCE_LENGTH", np.full(rows_and_beams, width))
    if list(lengths.shape) != rows_and_beams or ((lengths < 0) | (lengths > width)).any():
        raise InvalidRequestError.for_field(
            "SEQUENCE_LENGTH",
            lengths.tolist(),
            f"of shape {rows_and_beams}, with lengths from 0 to {width}",
        )
    texts = [
        tokenizer.decode(tokens[place][:length].tolist(), skip_special_tokens)
        for place, length in np.ndenumerate(lengths)
    ]
    return {"OUTPUT": arrays.encode_texts(texts)}
