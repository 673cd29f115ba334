"""What a real API server makes of the chart."""

import json

import pytest
import yaml

from deploy.checks.cluster import CHART
from tests.support.docs import blocks

KEYS = {"keySecret": "keys"}
EVERYTHING = {
    name: {"enabled": True} for name in ("autoscaling", "podMonitor", "dashboard", "router")
}
AWKWARD_TEXTS = [
    'a: b # "c"\n---\nkind: Secret\n',
    "{{ .Release.Name }} $(BEAMWRIGHT_API_KEY) $$ \\ ' 聪 \u2028 😀",
    "0123",
    "no",
]


def test_helm_finds_nothing_to_warn_of(cluster):
    values = KEYS | EVERYTHING
    assert "0 chart(s) failed" in cluster.run(
        "helm", "lint", "--strict", CHART, "--values=-", given=values
    )


def test_the_manuals_values_give_a_pod_a_card_for_each_rank(cluster):
    values = yaml.safe_load(blocks("docs/deployment.md", "yaml")[0])
    cluster.install("manual", values | KEYS)
    pod = cluster.pod("manual")["spec"]
    (container,) = pod["containers"]
    assert "--tensor-parallel-size=4" in container["args"]
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert pod["terminationGracePeriodSeconds"] == 10 + 60 + 10
    (mount,) = (m for m in container["volumeMounts"] if m["mountPath"] == "/dev/shm")
    (volume,) = (v for v in pod["volumes"] if v["name"] == mount["name"])
    assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": "2Gi"}


def test_every_part_is_accepted_and_points_at_the_pods(cluster):
    cluster.install("whole", KEYS | EVERYTHING)
    (deployment,) = cluster.find("deployments", "whole")
    (scaler,) = cluster.find("horizontalpodautoscalers", "whole")
    assert scaler["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    for component, kinds in ("server", "services,pdb,podmonitors"), ("router", "services"):
        pod = cluster.pod("whole", component)
        names = {port["name"] for port in pod["spec"]["containers"][0]["ports"]}
        found = cluster.find(kinds, "whole", component)
        assert len(found) == len(kinds.split(","))
        for spec in (one["spec"] for one in found):
            selector = spec["selector"].get("matchLabels", spec["selector"])
            assert selector.items() <= pod["metadata"]["labels"].items()
            assert {port["targetPort"] for port in spec.get("ports", [])} <= names
            assert {port["port"] for port in spec.get("podMetricsEndpoints", [])} <= names
    (dashboard,) = cluster.find("configmaps", "whole", "dashboard")
    assert dashboard["data"]["beamwright.json"] == (CHART / "dashboard.json").read_text()


@pytest.mark.parametrize("number", range(len(AWKWARD_TEXTS)))
def test_values_stay_text(cluster, number):
    text, release = AWKWARD_TEXTS[number], f"text{number}"
    values = {
        "model": text,
        "extraArgs": [text],
        "env": [{"name": "NOTE", "value": text}],
        "podAnnotations": {"note": text},
        "router": {"enabled": True, "policy": text, "extraArgs": [text]},
    }
    cluster.install(release, KEYS | values)
    pod = cluster.pod(release)
    command, environment = cluster.process_of(pod, "server")
    assert (command[2], command[-1], environment["NOTE"]) == (f"--model={text}", text, text)
    assert pod["metadata"]["annotations"]["note"] == text
    command, _ = cluster.process_of(cluster.pod(release, "router"), "router")
    assert f"--policy={text}" in command and command[-1] == text


@pytest.mark.parametrize("release", ["123", "a.b", "a" * 53])
def test_any_name_of_a_release_gives_valid_names(cluster, release):
    cluster.install(release, KEYS | EVERYTHING)
    assert cluster.pod(release) and cluster.pod(release, "router")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"keySecret": ""}, "Set keySecret"),
        ({"tensorParalelSize": 2}, "tensorParalelSize"),
        ({"tensorParallelSize": 0}, "tensorParallelSize"),
        ({"extraArgs": ["--tensor-parallel-size", "2"]}, "set tensorParallelSize"),
        ({"extraArgs": ["--api-key=k"]}, "put it in keySecret"),
        ({"resources": {"limits": {"nvidia.com/gpu": 2}}}, "set tensorParallelSize"),
        ({"tlsSecret": "tls", "router": {"enabled": True}}, "plain HTTP"),
    ],
    ids=json.dumps,
)
def test_values_that_cannot_be_honoured_are_refused(cluster, values, message):
    with pytest.raises(RuntimeError, match=message):
        cluster.install("refused", KEYS | values)
