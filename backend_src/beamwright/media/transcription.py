"""Transcribes a recording in windows of 30 s, each of which is one request to an engine.

It makes no call itself, so that the library, `whisper_bls` and the HTTP routes can all drive it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from beamwright.errors import InvalidRequestError
from beamwright.fields import FIELDS, keywords_from
from beamwright.media.audio import SAMPLING_RATE
from beamwright.media.spectrogram import HOP, WINDOW_FRAMES, Spectrogram
from beamwright.models.whisper import Whisper
from beamwright.outputs import FinishReason, Segment, Transcription
from beamwright.sampling_config import SamplingConfig

EXACT_FEATURES = "encoder_input_features_fp32"
"""The core's tensor. TensorRT-LLM's is FP16, which would change a float32 model's output."""
_NOT_FOR_A_TRANSCRIPT = (
    *("return_", "num_top_log_probs", "num_return_sequences", "exclude_input", "decoder_"),
    *("add_special", "truncate_", "skip_special", "keep_special"),
    *("draft_", "prompt_embedding", "prompt_vocab", "lora_task", "lora_weights", "lora_config"),
)
SPEECH_FIELDS = tuple(each for each in FIELDS if not each.keyword.startswith(_NOT_FOR_A_TRANSCRIPT))

_FRAME_SECONDS = HOP / SAMPLING_RATE
_FRAMES_PER_TIMESTAMP = 2
_LEAST_ADVANCE = 100
"""Frames. It bounds a recording's windows, whatever timestamps the model is made to write."""


class Call(NamedTuple):
    token_ids: list[int]
    """The decoder's prompt."""
    features: np.ndarray
    fields: dict[str, Any]
    """Keywords of `SamplingConfig`, but for `stream`."""
    stream: bool = False


class TranscriptionJob:
    """Make each of `calls()` in turn, and hand all its responses to `take` before the next."""

    def __init__(
        self,
        model: Whisper,
        samples: np.ndarray,
        fields: Mapping[str, Any],
        *,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str = "",
        timestamps: bool = False,
        prefix: list[int] | None = None,
    ) -> None:
        """`prefix` is the decoder's whole prompt, in place of the language, task and prompt."""
        self._model, self._task, self._prefix = model, task, prefix
        self._fields = {"max_tokens": model.longest, **keywords_from(fields)}
        for name in self._fields.keys() - {field.keyword for field in SPEECH_FIELDS}:
            raise InvalidRequestError(f"{name} has no meaning for a transcript.")
        sampling = SamplingConfig(**self._fields)
        self.is_streamed = self._fields.pop("stream", False)
        model.check_task(task)
        self._language = model.language_code(language) if language else None
        if not model.languages:
            self._language = "en"
        self._earlier, self.duration = model.earlier_text(prompt), len(samples) / SAMPLING_RATE
        is_long = len(samples) // HOP > WINDOW_FRAMES
        if prefix:
            model.check_prefix(prefix, is_long)
        if sampling.is_guided and is_long:
            raise InvalidRequestError(
                f"The audio lasts {self.duration:.1f} s, but a guide (guided_decoding_guide_type "
                "or a reasoning trigger) covers one window of 30 s."
            )
        # Timestamps say where the next window starts. No grammar would allow them.
        self._writes_timestamps = (timestamps or is_long) and not sampling.is_guided
        self._wants_segments = timestamps
        self._spectrogram = Spectrogram(samples, model.num_mels)
        self._segments: list[Segment] = []
        self._pieces: list[Any] = []
        self._finish_reason: FinishReason = "end_id"
        self._text, self._num_sent, self._seek = "", 0, 0
        self._is_probing = False
        self._is_beam_search = sampling.is_beam_search
        self._no_speech_prob = 0.0

    def calls(self) -> Iterator[Call]:
        model = self._model
        while self._seek < self._spectrogram.num_frames:
            features = self._spectrogram.window(self._seek)
            if self._wants_segments or not (self._language or self._prefix):
                self._is_probing = True
                yield Call([model.token("startoftranscript")], features, self._probe_fields())
                if self._is_probing:  # It was cancelled.
                    return
            token_ids = self._decoder_prompt()
            # A window with timestamps may end in a segment that the next one writes again.
            streams = self.is_streamed and not model.asks_for_timestamps(token_ids)
            own = {"exclude_input_in_output": True, "return_log_probs": self._wants_segments}
            yield Call(
                token_ids, features, {**self._fields, **own, "num_return_sequences": 1}, streams
            )

    def take(self, response: Any) -> str:
        """Takes a `RequestOutput`, or a client's `Result`. Returns the text that is newly final."""
        best, opening = response.sequences[0], ""
        if self._is_probing:
            self._read_probe(best)
            return ""
        settled = getattr(response, "tensors", {}).get("settled_lengths")
        self._is_beam_search |= settled is not None
        self._pieces = [best] if self._is_beam_search else [*self._pieces, best]
        text = "".join(piece.text for piece in self._pieces)
        if best.finish_reason:
            self._close_window(text, best.finish_reason)
        else:
            opening = " " + (text if settled is None else text[: settled[0, 2]])
        final = (self._text + opening).strip()
        added, self._num_sent = final[self._num_sent :], max(len(final), self._num_sent)
        return added

    def result(self) -> Transcription:
        return Transcription(
            text=self._text.strip(),
            language=self._language,
            duration=self.duration,
            segments=self._segments if self._wants_segments else None,
            finish_reason=self._finish_reason,
        )

    def _probe_fields(self) -> dict[str, Any]:
        """The first logits name the language, and tell how likely it is that nobody speaks."""
        kept = {name: self._fields.get(name) for name in ("lora_name", "priority", "cache_salt")}
        own = {"max_tokens": 1, "end_id": -1, "beam_width": 1, "exclude_input_in_output": True}
        return kept | own | {"return_generation_logits": True}

    def _read_probe(self, probe: Any) -> None:
        if probe.finish_reason == "cancelled":
            self._finish_reason = "cancelled"
            return
        model, logits, self._is_probing = self._model, probe.generation_logits[0], False
        self._language = self._language or max(
            model.languages, key=lambda c: logits[model.token(c)]
        )
        weights = np.exp(logits - logits.max())
        self._no_speech_prob = float(weights[model.token("nospeech", "nocaptions")] / weights.sum())

    def _decoder_prompt(self) -> list[int]:
        model, switch = self._model, self._model.token("notimestamps")
        if prefix := self._prefix:
            return prefix[:-1] if self._writes_timestamps and prefix[-1] == switch else prefix
        instruction = model.instruction(self._language or "en", self._task)
        return self._earlier + instruction + [switch] * (not self._writes_timestamps)

    def _close_window(self, text: str, reason: FinishReason) -> None:
        tokens = [token for piece in self._pieces for token in piece.token_ids]
        log_probs = [each for piece in self._pieces for each in piece.log_probs or ()]
        is_last, self._pieces = reason in ("stop_words", "cancelled"), []
        spans, advance = _cut(tokens, self._model.timestamps.first_id, keeps_rest=is_last)
        texts = [self._model.tokenizer.text_of(own).decode(errors="replace") for own, *_ in spans]
        # The engine's text is cut at a stop word, and lacks the first space.
        whole = " " * "".join(texts).startswith(" ") + text
        segment = Segment(
            seek=self._seek,
            avg_log_prob=sum(log_probs) / max(len(log_probs), 1),
            no_speech_prob=self._no_speech_prob,
        )
        for (own, *frames), spelt in zip(spans, texts, strict=True):
            shown = whole if len(spans) == 1 and advance == WINDOW_FRAMES else whole[: len(spelt)]
            whole, self._text = whole[len(shown) :], self._text + shown
            start, end = (min((self._seek + at) * _FRAME_SECONDS, self.duration) for at in frames)
            if shown.strip():
                self._segments.append(
                    replace(
                        segment, start=round(start, 2), end=round(end, 2), text=shown, token_ids=own
                    )
                )
        if is_last or (reason == "length" and advance == WINDOW_FRAMES):
            self._finish_reason = reason
        self._seek += self._spectrogram.num_frames if is_last else max(advance, _LEAST_ADVANCE)


def _cut(
    tokens: list[int], first_timestamp: int, keeps_rest: bool
) -> tuple[list[tuple[list[int], int, int]], int]:
    """A window's segments, each with its first and last frame, and the frames that they cover.

    Two timestamps in a row part two segments. A single one at the end means that no speech follows.
    Otherwise the last segment is unfinished, and is left to the next window.
    """
    frames = [(token - first_timestamp) * _FRAMES_PER_TIMESTAMP for token in tokens]
    edges = [0, *(at for at in range(1, len(tokens)) if min(frames[at - 1 : at + 1]) >= 0)]
    is_closed = len(tokens) > 1 and frames[-2] < 0 <= frames[-1]
    is_whole = is_closed or keeps_rest or len(edges) == 1
    spans = [
        (tokens[a:b], max(frames[a], 0), frames[b - 1] if frames[b - 1] > 0 else WINDOW_FRAMES)
        for a, b in pairwise(edges + [len(tokens)] * is_whole)
        if a < b
    ]
    return spans, WINDOW_FRAMES if is_whole else spans[-1][2]
