"""Writes a reply of /v1/completions or /v1/chat/completions, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import ClassVar

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat.events import ReplyReader
from beamwright.http_api.errors import ApiError
from beamwright.http_api.generation.chat_plan import ChatPlan
from beamwright.http_api.generation.deltas import Delta
from beamwright.http_api.generation.plan import RequestPlan
from beamwright.http_api.generation.response import DONE_EVENT, data_event
from beamwright.http_api.generation.scores import limit_alternatives
from beamwright.http_api.generation.usage import Usage
from beamwright.http_api.openai.log_probs import CompletionLogProbs, chat_log_probs
from beamwright.http_api.openai.schemas import Body
from beamwright.vllm_fields import ranked_log_probs


class _ChoicesWriter(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, plan: RequestPlan) -> None:
        self.plan, self._options, self._wants_ids = plan, body.stream_options, body.return_token_ids
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if plan.stream else self.whole_object,
            "created": int(time.time()),
            "model": plan.model_name,
        }

    def document(self, deltas: list[Delta], usage: Usage) -> JsonObject:
        return self._envelope | {"choices": list(map(self._whole, deltas)), "usage": _usage(usage)}

    def events(self, delta: Delta, usage: Callable[[], Usage]) -> Iterator[bytes]:
        for chunk in self._chunks(delta):
            if self._options.include_usage:
                chunk["usage"] = _usage(usage()) if self._options.continuous_usage_stats else None
            yield data_event(self._envelope | chunk)

    def last_events(self, usage: Usage) -> Iterator[bytes]:
        if self._options.include_usage:
            yield data_event(self._envelope | {"choices": [], "usage": _usage(usage)})
        yield DONE_EVENT

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        yield data_event(error.body) + DONE_EVENT

    @abstractmethod
    def _whole(self, delta: Delta) -> JsonObject: ...

    @abstractmethod
    def _chunks(self, delta: Delta) -> Iterator[JsonObject]: ...

    def _choice(self, delta: Delta) -> JsonObject:
        choice: JsonObject = {"index": delta.choice, "logprobs": None, **delta.item}
        choice["finish_reason"] = delta.finish_reason
        if self._wants_ids:
            choice["token_ids"] = delta.token_ids
        return choice if delta.outputs is None else {**choice, "outputs": delta.outputs}

    def _about_prompt(self, delta: Delta) -> JsonObject:
        """vLLM's additions."""
        about: JsonObject = {}
        if delta.prompt and self._wants_ids:
            about["prompt_token_ids"] = delta.prompt
        if delta.prompt and (count := self.plan.num_prompt_log_probs) is not None:
            spell = self.plan.tokenizer.token_bytes
            about["prompt_logprobs"] = [
                None if value is None else ranked_log_probs(token, value, others, count, spell)
                for token, value, others in delta.prompt_tokens
            ]
        return about

    def _has_more_than_text(self, delta: Delta) -> bool:
        has_ids = self._wants_ids and delta.token_ids
        return bool(delta.finish_reason or delta.tokens or delta.outputs or has_ids)


class CompletionWriter(_ChoicesWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: Body, plan: RequestPlan) -> None:
        super().__init__(body, plan)
        self._log_probs: defaultdict[int, CompletionLogProbs]
        self._log_probs = defaultdict(lambda: CompletionLogProbs(plan.tokenizer, plan.has_encoder))

    def _whole(self, delta: Delta) -> JsonObject:
        choice = self._choice(delta) | {"text": delta.echo + delta.text} | self._about_prompt(delta)
        if delta.reasoning:
            choice["reasoning_content"] = delta.reasoning
        if (count := self.plan.num_log_probs) is not None:
            echoed = limit_alternatives(delta.prompt_tokens, count) if self.plan.echoes else []
            choice["logprobs"] = self._log_probs[delta.choice].write(
                delta.echo, echoed, delta.tokens, delta.text
            )
        return choice

    def _chunks(self, delta: Delta) -> Iterator[JsonObject]:
        has_text = delta.echo or delta.text or delta.reasoning
        if has_text or delta.prompt or self._has_more_than_text(delta):
            yield {"choices": [self._whole(delta)]}


class ChatWriter(_ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: Body, plan: ChatPlan) -> None:
        super().__init__(body, plan)
        self._readers: defaultdict[int, ReplyReader] = defaultdict(lambda: ReplyReader(plan.layout))
        self._num_calls: defaultdict[int, int] = defaultdict(int)

    def document(self, deltas: list[Delta], usage: Usage) -> JsonObject:
        return super().document(deltas, usage) | self._about_prompt(deltas[0])

    def _whole(self, delta: Delta) -> JsonObject:
        parts = self._message_parts(delta)
        for call in parts.get("tool_calls", ()):
            del call["index"]
        no_content = None if "tool_calls" in parts else ""
        message = {"role": "assistant", "content": no_content, "refusal": None} | parts
        return self._choice(delta) | {"message": message}

    def _chunks(self, delta: Delta) -> Iterator[JsonObject]:
        if delta.prompt:
            # OpenAI's SDK counts the first chunk's log-probabilities twice, so it gets none.
            opening = {"delta": {"role": "assistant", "content": ""}}
            choice = super()._choice(Delta(choice=delta.choice)) | opening
            yield {"choices": [choice]} | self._about_prompt(delta)
        parts = self._message_parts(delta)
        if parts or self._has_more_than_text(delta):
            yield {"choices": [self._choice(delta) | {"delta": parts}]}

    def _message_parts(self, delta: Delta) -> JsonObject:
        parts: JsonObject = {"reasoning_content": "", "content": delta.echo, "tool_calls": []}
        calls, reader = parts["tool_calls"], self._readers[delta.choice]
        for kind, text, call_id in reader.read(
            delta.reasoning, delta.text, bool(delta.finish_reason)
        ):
            index = self._num_calls[delta.choice]
            if kind == "call":
                self._num_calls[delta.choice] += 1
                function = {"name": text, "arguments": ""}
                calls.append(
                    {"index": index, "id": call_id, "type": "function", "function": function}
                )
            elif kind == "arguments" and calls:
                calls[-1]["function"]["arguments"] = text
            elif kind == "arguments":
                calls.append({"index": index - 1, "function": {"arguments": text}})
            else:
                parts["content" if kind == "text" else "reasoning_content"] += text
        return {name: value for name, value in parts.items() if value}

    def _choice(self, delta: Delta) -> JsonObject:
        choice = super()._choice(delta)
        if self.plan.num_log_probs is not None:
            choice["logprobs"] = chat_log_probs(delta.tokens, self.plan.tokenizer)
        choice["finish_reason"] = self._readers[delta.choice].finish_reason(delta.finish_reason)
        return choice


def _usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
