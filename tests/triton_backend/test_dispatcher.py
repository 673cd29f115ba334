"""The core's senders, with a real engine and replies that the test can hold up."""

import importlib
import sys
import threading
from contextlib import nullcontext
from unittest import mock

import pytest

from beamwright import SamplingConfig
from beamwright.engine.engine import Engine
from beamwright.engine_config import EngineConfig
from beamwright.request import Request
from beamwright.triton_backend.request_log import Tally
from tests.support.tiny_models import save_tiny_model

PATIENCE_SECONDS = 30


class HeldReply:
    """Blocks its sender until it is released, as Triton does while it copies a response."""

    ids, is_closed, failing_on_error = ("", ""), False, nullcontext

    def __init__(self):
        self.reached, self.released = threading.Event(), threading.Event()
        self.tally = Tally()

    def send(self, outputs, final):
        self.reached.set()
        self.released.wait()

    def close(self):
        self.is_closed = True

    def is_cancelled(self):
        return False


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", mock.MagicMock())
    core = importlib.import_module("beamwright.triton_backend.core.request")
    senders = importlib.import_module("beamwright.triton_backend.core.dispatcher")
    engine = Engine(EngineConfig(model=save_tiny_model(tmp_path), kernels="reference"))
    dispatcher, replies = senders.Dispatcher(engine, mock.Mock()), []

    def start(context_only=False, **fields):
        sampling = SamplingConfig(max_tokens=1, **fields)
        request = Request(prompt_token_ids=[5, 6], sampling=sampling, context_only=context_only)
        replies.append(reply := HeldReply())
        dispatcher.start(core.CoreRequest(engine, [request], reply, core.Delivery.DECOUPLED))
        return reply

    yield start
    for reply in replies:
        reply.released.set()
    dispatcher.close()


@pytest.mark.parametrize(
    "field", ["return_context_logits", "return_generation_logits", "context_only"]
)
def test_a_bulky_response_holds_up_no_plain_one(start, field):
    assert start(**{field: True}).reached.wait(PATIENCE_SECONDS)
    assert start().reached.wait(PATIENCE_SECONDS)
