"""Writes a message, whole or as events."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace

from pydantic_core import from_json

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat.events import Event, ReplyReader
from beamwright.http_api.errors import CONTEXT_EXCEEDED, ApiError
from beamwright.http_api.generation.chat_plan import ChatPlan
from beamwright.http_api.generation.deltas import Delta
from beamwright.http_api.generation.response import named_event
from beamwright.http_api.generation.usage import Usage

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class MessageWriter:
    def __init__(self, plan: ChatPlan) -> None:
        self.plan = plan
        self._reader = ReplyReader(plan.layout)
        self._envelope = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": plan.model_name,
        }
        self._index, self._kind = -1, ""
        self._ending: JsonObject = {"stop_reason": None, "stop_sequence": None}

    def document(self, deltas: list[Delta], usage: Usage) -> JsonObject:
        blocks: list[JsonObject] = []
        for event in self._read(deltas[0]):
            if event.kind == "arguments":
                blocks[-1]["input"] = from_json(event.text, allow_partial=True)
            else:
                blocks.append(_block(event, event.text))
        return self._envelope | {"content": blocks, **self._ending, "usage": _usage(usage)}

    def events(self, delta: Delta, usage: Callable[[], Usage]) -> Iterator[bytes]:
        if delta.prompt:
            start = {"content": [], **self._ending, "usage": _usage(replace(usage(), generated=0))}
            yield named_event("message_start", message=self._envelope | start)
        for event in self._read(delta):
            if event.kind == "call" or event.kind not in ("arguments", self._kind):
                yield from self._close_block()
                self._index, self._kind = self._index + 1, event.kind
                block = _block(event, "")
                yield named_event("content_block_start", index=self._index, content_block=block)
            if event.kind != "call":
                kind, key = _DELTAS[event.kind]
                change = {"type": kind, key: event.text}
                yield named_event("content_block_delta", index=self._index, delta=change)

    def last_events(self, usage: Usage) -> Iterator[bytes]:
        yield from self._close_block()
        yield named_event("message_delta", delta=self._ending, usage=_usage(usage))
        yield named_event("message_stop")

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        yield named_event("error", error=error_body(error)["error"])

    def _close_block(self) -> Iterator[bytes]:
        if self._kind:
            yield named_event("content_block_stop", index=self._index)

    def _read(self, delta: Delta) -> list[Event]:
        events = self._reader.read(delta.reasoning, delta.text, bool(delta.finish_reason))
        if reason := self._reader.finish_reason(delta.finish_reason):
            self._ending = {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}
            if reason == "stop" and delta.stop_reason in self.plan.fields.get("stop_words", ()):
                self._ending = {"stop_reason": "stop_sequence", "stop_sequence": delta.stop_reason}
            if delta.outputs:
                self._ending["outputs"] = delta.outputs
        return events


def error_body(error: ApiError) -> JsonObject:
    fallback = "api_error" if error.status >= 500 else "invalid_request_error"
    # Anthropic's clients know an overlong prompt by these words.
    message = f"prompt is too long: {error}" if error.code == CONTEXT_EXCEEDED else str(error)
    kind = _ERROR_TYPES.get(error.status, fallback)
    described: JsonObject = {"type": kind, "message": message, "code": error.code}
    if error.param == "thread":  # Told so, the SDK's tool runner sends the whole history instead.
        described["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": described}


def _block(event: Event, text: str) -> JsonObject:
    if event.kind == "call":
        return {"type": "tool_use", "id": event.call_id, "name": event.text, "input": {}}
    if event.kind == "reasoning":
        # Some clients send a block back only if it has a signature. Nothing checks it here.
        return {"type": "thinking", "thinking": text, "signature": "unsigned"}
    return {"type": "text", "text": text}


def _usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
