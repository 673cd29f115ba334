"""Sends an order by its route, and reads the texts of its answer."""

import json
from collections import defaultdict
from contextlib import AsyncExitStack, aclosing
from typing import Any, Self

import aiohttp

from beamwright_client import AsyncClient, InvalidRequestError
from scripts.soak.traffic import Order
from tests.support.server import Server


class BrokenAnswerError(Exception):
    """A text that did not end exactly once, with no error to say so. No kill excuses it."""


class Caller(AsyncExitStack):
    def __init__(self, server: Server) -> None:
        super().__init__()
        self._openai_url = server.openai_url
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self._clients = {
            "grpc": AsyncClient(server.grpc_url),
            "http": AsyncClient(server.http_url, protocol="http"),
        }

    async def __aenter__(self) -> Self:
        for connection in (self._session, *self._clients.values()):
            await self.enter_async_context(connection)
        return self

    async def texts(self, order: Order) -> list[str]:
        """A refusal is an InvalidRequestError."""
        answer = _Answer()
        read = self._read_openai if order.route[0] == "openai" else self._read_triton
        await read(order, answer)
        return answer.finished_texts()

    async def _read_triton(self, order: Order, answer: "_Answer") -> None:
        protocol, model = order.route
        client = self._clients[protocol]
        fields = {"model": model, "exclude_input_in_output": True, **order.fields}
        if not order.stream:
            results = [await client.generate(order.prompt, **fields)]
        else:
            async with aclosing(client.stream(order.prompt, **fields)) as stream:
                results = [result async for result in stream]
        for result in results[-1:] if "beam_width" in fields else results:
            for sequence in result.sequences:
                answer.add(sequence.index, sequence.text, sequence.finish_reason)

    async def _read_openai(self, order: Order, answer: "_Answer") -> None:
        path = order.route[1]
        body: dict[str, Any] = {"stream": order.stream, **order.fields}
        if path == "completions":
            body["prompt"] = order.prompt
        else:
            body["messages"] = [{"role": "user", "content": order.prompt}]
        async with self._session.post(f"{self._openai_url}/{path}", json=body) as response:
            text = await response.text()
        if response.status == 400:
            raise InvalidRequestError(text)
        documents = text.split("data: ")[1:-1] if order.stream and response.ok else [text]
        for document in map(json.loads, documents):
            if "error" in document:
                raise RuntimeError(document["error"]["message"])
            for choice in document["choices"]:
                message = choice.get("message") or choice.get("delta") or {}
                piece = choice.get("text", message.get("content", ""))
                answer.add(choice["index"], piece, choice["finish_reason"])


class _Answer:
    def __init__(self) -> None:
        self._texts: dict[int, str] = defaultdict(str)
        self._reasons: dict[int, str] = {}

    def add(self, index: int, text: str, reason: str | None) -> None:
        if index in self._reasons or reason == "cancelled":
            raise BrokenAnswerError(f"Sequence {index} went on after its end, or was cancelled.")
        self._texts[index] += text
        if reason:
            self._reasons[index] = reason

    def finished_texts(self) -> list[str]:
        if not self._texts or self._texts.keys() != self._reasons.keys():
            raise BrokenAnswerError("A sequence never ended.")
        return [self._texts[index] for index in sorted(self._texts)]
