"""What a request gives the model to read: the decoder's prompt and, with an encoder, a source."""

from typing import NamedTuple

import numpy as np

from beamwright import field_checks
from beamwright.engine_limits import EngineLimits
from beamwright.errors import InvalidRequestError
from beamwright.models.checkpoint_defaults import CheckpointDefaults
from beamwright.models.support import EncoderLimits
from beamwright.request import Request
from beamwright.scheduling.plan import Source, TimestampRules
from beamwright.text.tokenizer import Tokenizer

_TOKEN_IDS = field_checks.array(np.int32, 1)
_FEATURES = field_checks.array(np.float32, 2)


class Prompt(NamedTuple):
    """Its attributes mean what those of `RowSettings` do."""

    token_ids: np.ndarray
    source: Source | None = None
    drops_first_space: bool = False
    timestamps: TimestampRules | None = None


class PromptReader:
    def __init__(
        self,
        limits: EngineLimits,
        encoder: EncoderLimits | None,
        defaults: CheckpointDefaults,
        tokenizer: Tokenizer,
    ) -> None:
        self._limits, self._encoder = limits, encoder
        self._defaults, self._tokenizer = defaults, tokenizer
        self.writes_space = bool(encoder and (tokenizer.has_dummy_prefix or defaults.whisper))
        """Whether the model starts its output with a space that is no part of the text."""

    def read(self, request: Request) -> Prompt:
        encoder, sampling, whisper = self._encoder, request.sampling, self._defaults.whisper
        if request.features is not None and not whisper:
            raise InvalidRequestError("encoder_input_features needs a Whisper model.")
        if encoder is None:
            if text := sampling.decoder_text_input:
                allowed = "unset, as the model has no encoder"
                raise InvalidRequestError.for_field("decoder_text_input", text, allowed)
            return Prompt(self._limits.read_prompt(request))
        source = (_read_audio if whisper else _read_text)(request, encoder)
        token_ids = self._read_decoder_prompt(request, hears=bool(whisper))
        starts_text = not self._tokenizer.text_bytes(token_ids[-1])
        is_timed = whisper and whisper.asks_for_timestamps(token_ids) and not sampling.is_guided
        return Prompt(
            np.array(token_ids, np.int32),
            source,
            starts_text and self.writes_space and not sampling.has_reasoning_trigger,
            whisper.timestamps if whisper and is_timed else None,
        )

    def _read_decoder_prompt(self, request: Request, hears: bool) -> list[int]:
        sampling, start = request.sampling, list(self._defaults.start_ids)
        given = {
            "decoder_input_ids": list(request.decoder_token_ids),
            "decoder_text_input": self._tokenizer.encode_output(sampling.decoder_text_input or ""),
            "input_ids": list(request.prompt_token_ids) if hears else [],
        }
        names = [name for name, ids in given.items() if ids and ids != start] or ["input_ids"]
        if len(names) > 1:
            raise InvalidRequestError(f"{' and '.join(names)} each start the output. Give one.")
        token_ids = given[names[0]]
        # Whisper's earlier text stands before its start token.
        if not set(start) <= set(token_ids if hears else token_ids[:1]):
            token_ids = start + token_ids
        if sampling.is_guided and len(token_ids) == 1:  # No grammar would let it be generated.
            token_ids += self._defaults.forced_bos_ids[:1]
        if not 0 < len(token_ids) < self._limits.max_seq_len:
            raise InvalidRequestError(
                f"The decoder's prompt ({names[0]}) has {len(token_ids)} tokens, but needs one, "
                f"and must leave room for a new one within {self._limits.max_seq_len}."
            )
        field_checks.check_token_ids(names[0], token_ids, self._limits.vocab_size)
        return token_ids


def _read_text(request: Request, encoder: EncoderLimits) -> Source:
    given, kept = request.prompt_token_ids, request.sampling.truncate_prompt_tokens
    if kept:
        given = given[-(encoder.longest if kept == -1 else kept) :]
    if (length := len(given)) > encoder.longest:
        raise InvalidRequestError(
            f"The prompt (input_ids) has {length} tokens, but max_seq_len is {encoder.longest} "
            "for the encoder. truncate_prompt_tokens can cut it."
        )
    if (token_ids := _TOKEN_IDS("input_ids", given)) is None:
        raise InvalidRequestError("The prompt (input_ids) is empty, but needs a token.")
    return Source(token_ids, length)


def _read_audio(request: Request, encoder: EncoderLimits) -> Source:
    if request.features is None:
        raise InvalidRequestError(
            "This model reads audio, not text. Call whisper_bls, /v1/audio/transcriptions or "
            "LLM.transcribe, or send encoder_input_features."
        )
    if kept := request.sampling.truncate_prompt_tokens:
        raise InvalidRequestError.for_field("truncate_prompt_tokens", kept, "unset with audio")
    features = _FEATURES("encoder_input_features", request.features)
    most = 2 * encoder.longest
    if features is None or len(features) > most or features.shape[1] != encoder.num_mels:
        raise InvalidRequestError(
            f"encoder_input_features has shape {list(np.shape(request.features))}, but must hold "
            f"from 1 to {most} frames of {encoder.num_mels} mels."
        )
    return Source(np.ascontiguousarray(features), -(-len(features) // 2))
