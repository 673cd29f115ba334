from contextlib import closing

import numpy as np
import pytest

from beamwright.errors import EngineStoppedError
from beamwright.triton_backend.request_log import Tally
from beamwright.triton_backend.wire.arrays import encode_texts
from beamwright.triton_backend.wire.return_path import CalleeError, ReturnPath, SocketOutlet

OUTPUTS = {
    "texts": encode_texts(["聪\n", "", '"\0']).reshape(1, 3),
    "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "empty": np.zeros((1, 2, 0), np.int32),
}


@pytest.fixture
def path():
    with closing(ReturnPath("core", Tally())) as path:
        yield path


def test_arrays_arrive_as_they_were_sent(path):
    outlet = SocketOutlet(path.token, Tally())
    outlet.send(OUTPUTS, final=False)
    outlet.send(None, final=True)
    (received,) = path.responses()
    assert list(received) == list(OUTPUTS)
    for name, array in OUTPUTS.items():
        np.testing.assert_array_equal(received[name], array, strict=True)


def test_an_error_keeps_its_code_after_another_response(path):
    outlet = SocketOutlet(path.token, Tally())
    outlet.send(OUTPUTS, final=False)
    outlet.fail("UNAVAILABLE", "Too late.")
    with pytest.raises(CalleeError, match="Too late") as caught:
        list(path.responses())
    assert caught.value.code == "UNAVAILABLE"


def test_dropping_the_responses_cancels_the_call(path):
    outlet, responses = SocketOutlet(path.token, Tally()), path.responses()
    outlet.send(OUTPUTS, final=False)
    next(responses)
    assert not outlet.is_cancelled()
    responses.close()
    assert outlet.is_cancelled()
    outlet.send(OUTPUTS, final=False)
    assert outlet.is_cancelled()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_callee_that_dies_is_an_error(path):
    SocketOutlet(path.token, Tally()).send(OUTPUTS, final=False)
    with pytest.raises(EngineStoppedError, match="core stopped"):
        list(path.responses())


def test_a_callee_that_is_not_ours_is_an_error(path):
    with pytest.raises(CalleeError, match="core is not one of Beamwright's"):
        list(path.responses())
