"""`make soak` at a size that CI can afford."""

import asyncio
import re
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from beamwright_client import InvalidRequestError, UnavailableError
from scripts.soak import load as load_module
from scripts.soak.__main__ import main, victims_by_round
from scripts.soak.caller import BrokenAnswerError
from scripts.soak.load import Load, Outage
from scripts.soak.traffic import probe_of
from scripts.soak.usage import Usage, leaks
from scripts.soak.victims import victims


@pytest.mark.extended
def test_two_thousand_bls_streams_level_off_and_leave_nothing(capsys):
    assert main(["--mix=bls"]) == 0
    counts = re.search(r"(\d+) completed, (\d+) cancelled, (\d+) refused", capsys.readouterr().out)
    completed, cancelled, refused = map(int, counts.groups())
    assert (completed + cancelled, refused) == (1800, 200)
    assert cancelled > 100


def test_growth_after_the_warm_up_is_a_fault():
    warm = Usage(memory_mib=800, threads=260, descriptors=120, shared_memory_mib=5)
    assert leaks(warm, warm._replace(memory_mib=805), "after the warm-up", openai=False) == []
    assert leaks(warm, warm._replace(threads=300), "after the warm-up", openai=False) == [
        "threads grew from 260 to 300 after the warm-up."
    ]


def test_the_openai_routes_pool_may_fill_but_no_more():
    warm = Usage(memory_mib=800, threads=260, descriptors=120, shared_memory_mib=5)
    assert leaks(warm, warm._replace(threads=300), "after the warm-up", openai=True) == []
    assert leaks(warm, warm._replace(threads=310), "after the warm-up", openai=True) == [
        "threads grew from 260 to 310 after the warm-up."
    ]


def test_every_process_is_killed_and_the_last_four_rounds_are_calm():
    rounds = victims_by_round(16, num_ranks=2)
    assert [bool(doomed) for doomed in rounds] == [False] + [True] * 5 + [False] * 4
    assert Counter(v for doomed in rounds for v in doomed) == dict.fromkeys(victims(2), 2)


@pytest.mark.parametrize(
    ("error", "outage_end", "fault"),
    [
        (UnavailableError(), float("inf"), None),
        (UnavailableError(), 0, "Failed"),
        (BrokenAnswerError(), float("inf"), "Failed"),
        (InvalidRequestError(), float("inf"), "Refused"),
        (TimeoutError(), float("inf"), "Lost"),
    ],
)
def test_a_kill_excuses_only_a_plain_error_during_its_outage(monkeypatch, error, outage_end, fault):
    class Failing(AsyncExitStack):
        async def texts(self, order):
            raise error

    monkeypatch.setattr(load_module, "Caller", lambda server: Failing())
    monkeypatch.setattr(load_module, "_LONGEST_PAUSE_SECONDS", 0)
    load = Load(None, concurrency=1)
    load.outages.append(Outage("Triton", end=outage_end))
    asyncio.run(load.send([probe_of(("grpc", "ensemble"))]))
    assert [re.match(r"\w+", text)[0] for text in load.faults] == ([fault] if fault else [])
