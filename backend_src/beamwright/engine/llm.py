"""Beamwright as a library, with no server."""

import io
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from queue import SimpleQueue
from typing import Any, Self, cast, overload

import numpy as np
from torch import Tensor
from tqdm.auto import tqdm

from beamwright import field_checks
from beamwright.constraints.choices.catalogs import CatalogSource
from beamwright.engine.engine import Engine, Ticket
from beamwright.engine_config import DEFAULT_MODEL, EngineConfig
from beamwright.errors import BeamwrightError, InvalidRequestError
from beamwright.fields import keywords_from
from beamwright.media.audio import SAMPLING_RATE, AudioFile, check_samples, read_audio
from beamwright.media.transcription import TranscriptionJob
from beamwright.outbox import Outbox
from beamwright.outputs import RequestOutput, Transcription
from beamwright.request import Request
from beamwright.sampling_config import SamplingConfig

Prompt = str | Sequence[int]
"""Text, or token ids."""

_SHORTEST_LIST_WITH_PROGRESS = 8


class LLM:
    """`settings` are `EngineConfig`'s. By default it omits the prompt and streams each step."""

    def __init__(self, model: str = DEFAULT_MODEL, **settings: Any) -> None:
        settings = {"exclude_input_in_output": True, "stream_interval_ms": 0, **settings}
        self.engine = Engine(EngineConfig(model=str(model), **settings))
        self._finalizer = weakref.finalize(self, self.engine.shutdown)

    @overload
    def generate(
        self, prompts: Prompt, *, progress: bool = True, **fields: Any
    ) -> RequestOutput: ...

    @overload
    def generate(
        self, prompts: Sequence[Prompt], *, progress: bool = True, **fields: Any
    ) -> list[RequestOutput]: ...

    def generate(
        self, prompts: Prompt | Sequence[Prompt], *, progress: bool = True, **fields: Any
    ) -> RequestOutput | list[RequestOutput]:
        """One output for one prompt; for a list of prompts, a list in the same order."""
        sampling = self._sampling(fields)
        if sampling.stream:
            raise InvalidRequestError("stream is true, but generate returns once; use LLM.stream.")
        if isinstance(prompts, Tensor):
            prompts = prompts.tolist()
        if isinstance(prompts, str) or (len(prompts) and isinstance(prompts[0], Integral)):
            return self._generate_all([cast(Prompt, prompts)], sampling, progress)[0]
        return self._generate_all(cast(Sequence[Prompt], prompts), sampling, progress)

    def stream(self, prompt: Prompt, **fields: Any) -> Iterator[RequestOutput]:
        """Yields pieces as they come. Closing or dropping the iterator cancels the request."""
        request = self._request(prompt, self._sampling({**fields, "stream": True}))
        outbox = Outbox()
        ticket = self.engine.submit(request, outbox.put)
        pieces = self._read(outbox, ticket)
        # A generator that was never started does not run its `finally`.
        weakref.finalize(pieces, self.engine.cancel, ticket)
        return pieces

    def transcribe(
        self,
        audio: AudioFile | bytes | np.ndarray | Tensor | Sequence[float],
        *,
        language: str | None = None,
        task: str = "transcribe",
        prompt: str = "",
        timestamps: bool = False,
        sampling_rate: int | None = None,
        **fields: Any,
    ) -> Transcription:
        """`audio` is a file, or one channel of samples. Calls from several threads share steps."""
        if (whisper := self.engine.defaults.whisper) is None:
            raise InvalidRequestError(f"{self.engine.config.model} is not a Whisper model.")
        if isinstance(audio, bytes):
            audio = io.BytesIO(audio)
        if not (isinstance(audio, str | os.PathLike) or hasattr(audio, "read")):
            rate = SAMPLING_RATE if sampling_rate is None else sampling_rate
            samples = check_samples("audio", audio, rate)
        elif sampling_rate is None:
            samples = read_audio(cast(AudioFile, audio))
        else:
            raise InvalidRequestError.for_field("sampling_rate", sampling_rate, "unset for a file")
        job = TranscriptionJob(
            whisper,
            samples,
            fields,
            language=language,
            task=task,
            prompt=prompt,
            timestamps=timestamps,
        )
        if job.is_streamed:
            raise InvalidRequestError("stream is true, but transcribe returns once.")
        for call in job.calls():
            outbox, sampling = Outbox(), SamplingConfig(**call.fields)
            request = Request(
                prompt_token_ids=call.token_ids, sampling=sampling, features=call.features
            )
            for output in self._read(outbox, self.engine.submit(request, outbox.put)):
                job.take(output)
        return job.result()

    def update_weights(self, state_dict: Mapping[str, Tensor]) -> None:
        """Replaces the named weights, once earlier requests have ended and before later ones."""
        self.engine.update_weights(state_dict)

    def load_catalog(self, name: str, items: CatalogSource) -> str:
        """Adds or replaces one, from a file or a list, and returns its `catalog_version`."""
        return self.engine.load_catalog(name, items)

    def load_lora_adapter(self, name: str, path: str, *, load_inplace: bool = False) -> None:
        """Loads a folder inside `lora_dir`. Requests that have begun keep the weights they had."""
        with self.engine.adapters.loading(name, str(path), load_inplace):
            pass

    def unload_lora_adapter(self, name: str) -> None:
        self.engine.adapters.unload(name)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _sampling(self, fields: Mapping[str, Any]) -> SamplingConfig:
        sampling = self.engine.defaults.fill(SamplingConfig(**keywords_from(fields)))
        if sampling.is_greedy and sampling.num_sequences > 1 and not sampling.is_beam_search:
            raise InvalidRequestError(
                f"num_return_sequences is {sampling.num_sequences}, but greedy decoding has one "
                "result; set beam_width, or sample."
            )
        return sampling

    def _request(self, prompt: Prompt, sampling: SamplingConfig) -> Request:
        if isinstance(prompt, str):
            text = field_checks.text("The prompt", prompt)
            prompt = self.engine.tokenizer.encode(text, sampling.add_special_tokens)
        return Request(prompt_token_ids=prompt, sampling=sampling)

    def _read(self, outbox: Outbox, ticket: Ticket) -> Iterator[RequestOutput]:
        try:
            while not (piece := outbox.take()).finished:
                yield piece
            yield piece
        finally:
            self.engine.cancel(ticket)

    def _generate_all(
        self, prompts: Sequence[Prompt], sampling: SamplingConfig, progress: bool
    ) -> list[RequestOutput]:
        config = self.engine.config
        most_open = min(config.max_queue_size, 2 * config.max_batch_size)
        arrivals: SimpleQueue[tuple[int, RequestOutput | BeamwrightError]] = SimpleQueue()
        tickets: list[Ticket] = []
        outputs: dict[int, RequestOutput] = {}
        is_quiet = not progress or len(prompts) < _SHORTEST_LIST_WITH_PROGRESS
        try:
            for _ in tqdm(range(len(prompts)), unit="prompt", disable=is_quiet):
                for index in range(len(tickets), min(len(prompts), len(outputs) + most_open)):
                    deliver = partial(lambda at, item: arrivals.put((at, item)), index)
                    request = self._request(prompts[index], sampling)
                    tickets.append(self.engine.submit(request, deliver))
                index, item = arrivals.get()
                if isinstance(item, BeamwrightError):
                    raise item
                outputs[index] = item
        except BaseException:
            for ticket in tickets:
                self.engine.cancel(ticket)
            raise
        return [outputs[index] for index in range(len(prompts))]
