"""Every row of the field table acts, under every spelling, on every entry point."""

import pytest

from beamwright.fields import FIELDS, SCALAR, Field
from tests.support import field_walk
from tests.support.field_walk import walk_fields


def test_every_field_acts_under_every_spelling(tiny):
    walk_fields(tiny)


def test_a_new_row_without_a_proof_fails_the_walk(all_tiny, monkeypatch):
    new_row = Field(("typical_p",), "FP32", SCALAR, "1", "")
    monkeypatch.setattr(field_walk, "FIELDS", (*FIELDS, new_row))
    with pytest.raises(AssertionError, match="needs one proof"):
        walk_fields(all_tiny.core)


def test_two_spellings_must_agree(all_tiny):
    assert all_tiny.ask("one", max_tokens=2, request_output_len=2).reasons == ["length"]
    for field in FIELDS:
        if len(field.spellings) > 1:
            values = dict(zip(field.spellings, (1, 0), strict=True))
            pattern = "(?=.*{} is)(?=.*{} is).*must agree".format(*field.spellings)
            all_tiny.assert_refuses(pattern, "one", **{"max_tokens": 1} | values)
