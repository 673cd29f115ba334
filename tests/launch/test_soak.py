"""`make soak` at a size that CI can afford."""

import re

import pytest

from scripts.soak.__main__ import main
from scripts.soak.usage import Usage, leaks


@pytest.mark.extended
def test_two_thousand_bls_streams_level_off_and_leave_nothing(capsys):
    assert main(["--mix=bls"]) == 0
    counts = re.search(r"(\d+) completed, (\d+) cancelled, (\d+) refused", capsys.readouterr().out)
    completed, cancelled, refused = map(int, counts.groups())
    assert (completed + cancelled, refused) == (1800, 200)
    assert cancelled > 100


def test_growth_after_the_warm_up_is_a_fault():
    warm = Usage(memory_mib=800, threads=260, descriptors=120, shared_memory_mib=5)
    assert leaks(warm, warm._replace(memory_mib=805), openai=False) == []
    assert leaks(warm, warm._replace(threads=300), openai=False) == [
        "threads grew from 260 to 300 after the warm-up."
    ]


def test_the_openai_routes_pool_may_fill_but_no_more():
    warm = Usage(memory_mib=800, threads=260, descriptors=120, shared_memory_mib=5)
    assert leaks(warm, warm._replace(threads=300), openai=True) == []
    assert leaks(warm, warm._replace(threads=310), openai=True) == [
        "threads grew from 260 to 310 after the warm-up."
    ]
