import psutil
import pytest

from beamwright import InvalidRequestError
from beamwright.constraints.grammars import limits
from beamwright.errors import OverloadedError
from tests.support.guides import compiled, submit
from tests.support.server import wait_until


def slow_schema(name):
    return {"properties": {f"{name}{n}": {"pattern": f"^a{{{n}}}$"} for n in range(20_000)}}


def sandbox_process(compiler):
    return psutil.Process(compiler._vocabulary(spells_special=False)[1]._sandbox._helper[0].pid)


@pytest.mark.parametrize(
    ("guide_type", "guide", "reason"),
    [
        ("regex", "(", "refused as regex: .*parenthes"),
        ("regex", r"(a)\1", "[Bb]ackreference"),
        ("regex", "a(?=b)", "[Ll]ookahead"),
        ("ebnf_grammar", "root ::= missing", "missing"),
        ("json_schema", {"enum": []}, "enum"),
        ("json_schema", "{'type': 'string'}", "not JSON"),
        ("json_schema", {"type": "text"}, "not a JSON Schema"),
        ("json_schema", {"$ref": "other.json"}, "names no schema within the guide"),
        ("json_schema", {"$ref": "#"}, "only leads back to itself"),
        ("json_schema", {"type": "string", "format": "regex"}, "format 'regex'"),
        ("json_schema", {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ("json_schema", "[" * 100_000 + "]" * 100_000, "nested deeper than the limit of 128"),
        ("json", {"type": "string"}, "use json_schema"),
        ("choice", [], "list of one or more strings"),
        ("structural_tag", {}, "format"),
        ("regex", "a" * (limits.MAX_GUIDE_BYTES + 1), "the limit is 1048576"),
        ("regex", "(" * 200_000 + "a" + ")" * 200_000, "guided_decoding_guide"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_guide_is_refused_with_the_reason(compiler, guide_type, guide, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        compiled(compiler, guide_type, guide)


def test_a_slow_guide_keeps_no_other_waiting_and_is_refused_in_the_end(compiler, monkeypatch):
    monkeypatch.setattr(limits, "MAX_COMPILE_SECONDS", 1.2)
    slow = submit(compiler, "json_schema", slow_schema("slow"))
    assert compiled(compiler, "regex", "beside").grammar is not None
    assert not slow.done()
    with pytest.raises(InvalidRequestError, match="too complex"):
        slow.result(timeout=200)


def test_cancelling_ends_the_compiling(compiler):
    compiled(compiler, "regex", "started")
    sandbox = sandbox_process(compiler)
    wait_until(lambda: not sandbox.children())
    slow = submit(compiler, "json_schema", slow_schema("cancelled"))
    wait_until(sandbox.children)
    assert slow.cancel()
    wait_until(lambda: not sandbox.children())


def test_one_cancel_does_not_cost_another_request_the_same_guide(compiler):
    first, second = (submit(compiler, "regex", "shared") for _ in range(2))
    first.cancel()
    assert second.result(timeout=200).grammar is not None


def test_too_many_waiting_guides_are_refused(compiler, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_GUIDES", 1)
    slow = submit(compiler, "json_schema", slow_schema("waiting"))
    with pytest.raises(OverloadedError):
        submit(compiler, "regex", "one more")
    slow.cancel()


def test_the_cache_keeps_the_latest_grammars_that_fit(compiler, monkeypatch):
    first = compiled(compiler, "regex", "cached 0").grammar
    assert submit(compiler, "regex", "cached 0").result(timeout=0).grammar is first
    monkeypatch.setattr(limits, "MAX_CACHE_BYTES", int(first.memory_size_bytes * 2.5))
    *_, last = (compiled(compiler, "regex", f"cached {n}").grammar for n in (1, 2, 3))
    assert compiled(compiler, "regex", "cached 3").grammar is last
    assert compiled(compiler, "regex", "cached 0").grammar is not first


def test_a_dead_sandbox_is_replaced(compiler):
    compiled(compiler, "regex", "before")
    sandbox = sandbox_process(compiler)
    sandbox.kill()
    wait_until(lambda: sandbox.status() == psutil.STATUS_ZOMBIE)
    assert compiled(compiler, "regex", "after").grammar is not None
