import pytest

from beamwright import InvalidRequestError
from beamwright.http_api import limits
from beamwright.http_api.errors import ApiError
from beamwright.http_api.responses.schemas import ResponsesBody
from beamwright.http_api.responses.store import ResponseStore


def history(store, text, previous=None):
    return store.history_of(ResponsesBody(input=text, previous_response_id=previous))


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_STORED_RESPONSES", 2), ("MAX_STORED_BYTES", 2900)]
)
def test_what_was_used_least_recently_goes_first(monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    store = ResponseStore()
    for name in "abc":
        store.put({"id": name, "output": []}, history(store, "x" * 1000))
        assert len(history(store, "y", previous="a")) == 2
    with pytest.raises(ApiError, match="no stored response 'b'"):
        store.get("b")


def test_a_chain_cannot_grow_past_the_limit_on_messages(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MESSAGES", 1)
    store = ResponseStore()
    store.put({"id": "a", "output": []}, history(store, "x"))
    with pytest.raises(InvalidRequestError, match="make 2 items"):
        history(store, "y", previous="a")
