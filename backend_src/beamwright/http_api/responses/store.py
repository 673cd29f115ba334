"""The latest responses, for `previous_response_id`. They are kept in this process only."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import TypeAdapter

from beamwright.errors import InvalidRequestError
from beamwright.http_api import limits
from beamwright.http_api.bodies import JsonObject
from beamwright.http_api.errors import ApiError
from beamwright.http_api.generation.response import json_bytes
from beamwright.http_api.responses.schemas import Item, Reference, ResponsesBody
from beamwright.lru import LruCache

_ITEMS = TypeAdapter(list[Item])


class _Stored(NamedTuple):
    document: JsonObject
    items: list[Item]
    """The whole history, ending in this response's output."""


class ResponseStore:
    """Safe to share between threads. What was used least recently goes first."""

    def __init__(self) -> None:
        self._stored: LruCache[str, _Stored] = LruCache(
            limits.MAX_STORED_BYTES, limits.MAX_STORED_RESPONSES
        )
        self._lock = threading.Lock()

    def history_of(self, body: ResponsesBody) -> list[Item]:
        """The items of the response that it follows, and then its own."""
        earlier = body.previous_response_id
        items = list(self._find(earlier, "previous_response_id").items) if earlier else []
        if (count := len(items) + len(body.input)) > limits.MAX_MESSAGES:
            raise InvalidRequestError(
                f"input and previous_response_id make {count} items, "
                f"but the limit is {limits.MAX_MESSAGES}."
            )
        return items + [self._item(e.id) if isinstance(e, Reference) else e for e in body.input]

    def put(self, document: JsonObject, history: Sequence[Item]) -> None:
        items = [*history, *_ITEMS.validate_python(document["output"])]
        size = len(json_bytes({"response": document, "history": items}))
        with self._lock:
            self._stored.put(document["id"], _Stored(document, items), size)

    def get(self, response_id: str) -> JsonObject:
        return self._find(response_id).document

    def delete(self, response_id: str) -> None:
        self._find(response_id)
        with self._lock:
            self._stored.discard(response_id)

    def _item(self, item_id: str) -> Item:
        """An item's id holds its response's."""
        stored = self._find("resp_" + item_id.partition("_")[2].partition("_")[0], "input")
        output = stored.document["output"]
        for place, item in enumerate(output):
            if item["id"] == item_id:
                return stored.items[place - len(output)]
        raise ApiError(404, f"There is no stored item {item_id[:100]!r}.", param="input")

    def _find(self, response_id: str, param: str | None = None) -> _Stored:
        with self._lock:
            if stored := self._stored.get(response_id):
                return stored
        raise ApiError(
            404,
            f"There is no stored response {response_id[:100]!r}. This server keeps only the "
            "latest, until it restarts. Send the whole history as input instead.",
            param=param,
            code="previous_response_not_found" if param == "previous_response_id" else None,
        )
