"""Writes a response, whole or as events."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.chat.events import Event, ReplyReader
from beamwright.http_api.errors import ApiError
from beamwright.http_api.generation.chat_plan import ChatPlan
from beamwright.http_api.generation.deltas import Delta
from beamwright.http_api.generation.response import named_event
from beamwright.http_api.generation.usage import Usage
from beamwright.http_api.responses.schemas import AllowedTools, ResponsesBody

_StreamEvent = tuple[str, JsonObject]
"""An event's name without `response.`, and its values."""
_ECHOED = {"instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning"}
_ECHOED |= {"store", "text", "tool_choice", "tools", "truncation", "background", "top_logprobs"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseWriter:
    def __init__(
        self, body: ResponsesBody, plan: ChatPlan, on_done: Callable[[JsonObject], None]
    ) -> None:
        self.plan, self._body, self._on_done = plan, body, on_done
        self._reader = ReplyReader(plan.layout)
        self._key = uuid.uuid4().hex
        self._output: list[JsonObject] = []
        self._response: JsonObject = body.model_dump(include=_ECHOED, by_alias=True) | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": plan.model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "temperature": plan.fields.get("temperature", 1.0),
            "top_p": plan.fields.get("top_p", 1.0),
            "usage": None,
        }
        if isinstance(choice := body.tool_choice, AllowedTools) and choice.tools is None:
            self._response["tool_choice"] = choice.mode
        self._numbers = count()
        self._kind, self._pieces = "", list[str]()
        """The kind of the output item that is being written, and its text so far."""

    def document(self, deltas: list[Delta], usage: Usage) -> JsonObject:
        for _ in self._advance(deltas[0]):
            pass
        return self._finished(usage)

    def events(self, delta: Delta, usage: Callable[[], Usage]) -> Iterator[bytes]:
        if delta.prompt:
            response = {"response": self._response}
            yield from self._written([("created", response), ("in_progress", response)])
        yield from self._written(self._advance(delta))

    def last_events(self, usage: Usage) -> Iterator[bytes]:
        response = self._finished(usage)
        return self._written([(response["status"], {"response": response})])

    def error_events(self, error: ApiError) -> Iterator[bytes]:
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        failed = self._response | {"status": "failed", "error": fault | {"message": str(error)}}
        return self._written([("failed", {"response": failed})])

    def _written(self, stream_events: Iterable[_StreamEvent]) -> Iterator[bytes]:
        for name, values in stream_events:
            yield named_event(f"response.{name}", sequence_number=next(self._numbers), **values)

    def _finished(self, usage: Usage) -> JsonObject:
        self._response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
        self._on_done(self._response)
        return self._response

    def _advance(self, delta: Delta) -> Iterator[_StreamEvent]:
        """Builds the output. Each event must be written before the next is asked for."""
        for event in self._reader.read(delta.reasoning, delta.text, bool(delta.finish_reason)):
            if event.kind == "call" or event.kind not in ("arguments", self._kind):
                yield from self._close("completed")
                yield from self._open(event)
            if event.kind != "call":
                self._pieces.append(event.text)
                yield f"{_STREAMS[self._kind]}.delta", self._place() | {"delta": event.text}
        if not (reason := self._reader.finish_reason(delta.finish_reason)):
            return
        if reason != "length" and self._kind in ("", "reasoning"):
            # Without a message, an agent takes the turn as unfinished and asks again.
            yield from self._close("completed")
            yield from self._open(Event("text", ""))
        self._response["status"] = "incomplete" if reason == "length" else "completed"
        if reason == "length":
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if delta.outputs:
            self._response["outputs"] = delta.outputs
        yield from self._close(self._response["status"])

    def _open(self, event: Event) -> Iterator[_StreamEvent]:
        self._kind, self._pieces = event.kind, []
        items: dict[str, tuple[str, JsonObject]] = {
            "reasoning": ("rs", {"type": "reasoning", "summary": [], "content": []}),
            "text": ("msg", {"type": "message", "role": "assistant", "content": []}),
            "call": ("fc", {"type": "function_call", "call_id": event.call_id, "name": event.text}),
        }
        (prefix, item), index = items[event.kind], len(self._output)
        started: JsonObject = {"id": f"{prefix}_{self._key}_{index}", "status": "in_progress"}
        self._output.append(started | item | ({"arguments": ""} if event.kind == "call" else {}))
        yield "output_item.added", {"output_index": index, "item": self._output[-1]}
        if event.kind != "call":
            yield "content_part.added", self._place() | {"part": self._part("")}

    def _close(self, status: str) -> Iterator[_StreamEvent]:
        if not self._kind:
            return
        item, text, place = self._output[-1], "".join(self._pieces), self._place()
        item["status"], done = status, f"{_STREAMS[self._kind]}.done"
        if self._kind == "call":
            item["arguments"] = text
            yield done, place | {"name": item["name"], "arguments": text}
        else:
            item["content"] = [self._part(text)]
            if self._kind == "reasoning" and self._body.include:
                item["encrypted_content"] = text
            yield done, place | {"text": text}
            yield "content_part.done", place | {"part": self._part(text)}
        yield "output_item.done", {"output_index": place["output_index"], "item": item}
        self._kind = ""

    def _place(self) -> JsonObject:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        if self._kind != "call":
            place["content_index"] = 0
        return place | {"logprobs": []} if self._kind == "text" else place

    def _part(self, text: str) -> JsonObject:
        part: JsonObject = {"type": _STREAMS[self._kind], "text": text}
        return part | {"annotations": [], "logprobs": []} if self._kind == "text" else part
