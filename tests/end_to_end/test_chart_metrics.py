"""The Helm chart names only metrics that the server exports."""

import json
import re
from urllib.request import urlopen

from tests.support.docs import ROOT

CHART = ROOT / "deploy/chart"
_ADDED_BY_PROMETHEUS = {"namespace", "pod"}


def test_the_dashboard_and_the_autoscaler_name_exported_series(tiny_server):
    with urlopen(f"http://{tiny_server.metrics_url}/metrics") as response:
        exported = re.findall(r"^(\w+)\{(.*)\} ", response.read().decode(), re.MULTILINE)

    def is_exported(name, labels):
        return any(name == own and all(x in text for x in labels) for own, text in exported)

    panels = json.loads((CHART / "dashboard.json").read_text())["panels"]
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        ((name, matchers),) = re.findall(r"(\w+)\{(.*?)\}", query)
        grouped = set(re.findall(r"by \((\w+)\)", query)) - _ADDED_BY_PROMETHEUS
        labels = [*re.findall(r'\w+="\w+"', matchers), *(f'{label}="' for label in grouped)]
        assert is_exported(name, labels), query

    autoscaler = (CHART / "templates/autoscaler.yaml").read_text()
    scaled_on = re.findall(r"name: (\w+)\s+selector: \{matchLabels: \{(\w+): (\w+)\}", autoscaler)
    assert len(scaled_on) == autoscaler.count("type: Pods\n") > 0
    for name, label, value in scaled_on:
        assert is_exported(name, [f'{label}="{value}"'])
