"""The benchmarks' bookkeeping. Their timings are not tests."""

from xml.etree import ElementTree

import pytest

from scripts.bench import harness, publish
from scripts.bench.__main__ import NAMES
from scripts.bench.harness import Table
from scripts.bench.serving import merged
from scripts.bench.workloads import WORKLOADS

RATES = Table("Rates", ["Workload", "Ours", "A <b> & c", "Ratio"], [["single", 80.0, 20.0, "4 ×"]])


def test_publishing_replaces_only_what_was_measured(tmp_path, monkeypatch):
    for module in (harness, publish):
        monkeypatch.setattr(module, "RESULTS", tmp_path)
    page, chart = tmp_path / "page.md", tmp_path / "chart.svg"
    monkeypatch.setattr(publish, "PAGE", page)
    monkeypatch.setattr(publish, "CHART", chart)
    kept = "Prose.\n<!-- bench sampling -->\nkept\n<!-- end -->\n"
    page.write_text(f"<!-- bench serving -->\nstale\n<!-- end -->\n{kept}")
    with pytest.raises(SystemExit, match="make bench"):
        publish.main()
    harness.report("guided", RATES)
    publish.main()
    assert "stale" in page.read_text() and not chart.exists()
    harness.report("serving", RATES)
    publish.main()
    assert "stale" not in page.read_text() and page.read_text().endswith(kept)
    assert "| single | 80.0 | 20.0 | 4 × |" in page.read_text()
    drawing = ElementTree.parse(chart)
    assert "A <b> & c" in [text.text for text in drawing.iterfind(".//{*}text")]
    ours, theirs = (int(bar.get("width")) for bar in drawing.findall("{*}rect")[1:])
    assert ours / theirs == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("name", NAMES)
def test_the_page_has_a_place_for_every_benchmark(name):
    assert f"<!-- bench {name} -->" in publish.PAGE.read_text()


def test_a_run_of_some_workloads_keeps_the_others():
    old = {"single": 1.0, "batch": 2.0, "peaks": {"core": 9, "server": 1}}
    new = {"single": 3.0, "peaks": {"core": 5, "server": 2}}
    assert merged(old, new) == {"single": 3.0, "batch": 2.0, "peaks": {"core": 9, "server": 2}}


def test_a_short_output_stops_the_benchmark():
    with pytest.raises(RuntimeError, match="single"):
        WORKLOADS[0].check([63])
