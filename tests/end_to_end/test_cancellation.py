"""The ways a request ends early: the `stop` tensor, a gRPC cancel, and Triton's timeout."""

import numpy as np
import pytest

from tests.support.wire import ENTRY_POINTS, EntryPoint, TritonError, post, wait_for_active

LONG = {"max_tokens": 30000, "end_id": -1, "exclude_input_in_output": True}


def test_stop_ends_its_target_with_the_tokens_so_far(tiny):
    target = tiny.start("one", request_id="target", **LONG)
    other = tiny.start("one", request_id="other", **LONG)
    wait_for_active(tiny.server, 2)
    junk = {"top_k": -5, "temperature": np.nan, "parameters": {"nonsense": 1}}
    assert tiny.ask("", request_id="target", stop=True, **junk).responses == []
    (cut,) = target.answer().sequences
    assert cut.reason == "cancelled"
    assert cut.ids[:3] == tiny.ask("one", **LONG | {"max_tokens": 3}).ids[0]
    wait_for_active(tiny.server, 1)
    tiny.ask(request_id="other", stop=True)
    assert other.answer().reasons == ["cancelled"]
    wait_for_active(tiny.server, 0)


def test_stop_reaches_every_row_and_beam_from_any_entry_point(all_tiny):
    fields = LONG | {"stream": True, "beam_width": [[2], [1]]}
    for shift, point in enumerate(all_tiny.points[:3], 1):
        call = point.start(["one", "two"], request_id="rows", **fields)
        next(call)
        all_tiny.points[shift].ask(request_id="rows", stop=True)
        assert set(call.answer().reasons) == {"cancelled"}


@pytest.mark.parametrize("model", ENTRY_POINTS)
def test_stop_works_over_http(all_tiny, model):
    target = all_tiny.core.start("one", request_id="target", stream=True, **LONG)
    next(target)
    body = {"id": "target", "stop": True}
    assert post(all_tiny.server, f"models/{model}/generate", body)[0] == 200
    assert target.answer().reasons == ["cancelled"]


def test_stop_needs_an_id_but_no_target(tiny):
    assert tiny.ask(request_id="unknown", stop=True).responses == []
    with pytest.raises(TritonError, match=r"INVALID_ARGUMENT.*needs the id"):
        tiny.ask(stop=True)


@pytest.mark.parametrize("model", [model for model in ENTRY_POINTS if model != "ensemble"])
def test_a_grpc_cancel_frees_its_own_request_alone(all_tiny, model):
    """Triton keeps a cancel from the running step of an ensemble."""
    point = EntryPoint(all_tiny.server, model, all_tiny.core.source)
    dropped, kept = (point.start("one", request_id="shared", **LONG) for _ in range(2))
    wait_for_active(point.server, 2)
    dropped.cancel()
    wait_for_active(point.server, 1)
    point.ask("one", max_tokens=50, end_id=-1)
    point.ask(request_id="shared", stop=True)
    assert kept.answer().reasons == ["cancelled"]
    wait_for_active(point.server, 0)


def test_a_timeout_fails_the_request_and_frees_its_place(all_tiny):
    for call in all_tiny.start("one", parameters={"timeout": 200_000}, **LONG):
        with pytest.raises(TritonError, match=r"^UNAVAILABLE.*timeout expired"):
            call.answer()
    wait_for_active(all_tiny.server, 0)


@pytest.mark.parametrize("model", ENTRY_POINTS[1:])
def test_a_timeout_acts_on_generate(all_tiny, model):
    body = {"text_input": "one", "timeout": 50_000, **LONG}
    assert "timeout expired" in post(all_tiny.server, f"models/{model}/generate", body)[1]


def test_the_longest_timeout_can_be_waited_for(all_tiny):
    """While a guide compiles, an idle engine sleeps until the request's deadline."""
    fields = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "patience"}
    answer = all_tiny.ask("one", max_tokens=9, parameters={"timeout": 2**63 - 1}, **fields)
    assert answer.texts == ["patience"]
