import os
import shutil

import psutil
import pytest

from deploy.checks.cluster import running_cluster

# Read when torch loads. Its idle threads would spin on the cores that other processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

_PROGRAMS = ("helm", "kubectl", "etcd", "kube-apiserver", "kube-controller-manager", "prometheus")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """It has the Secret `keys`, and a stand-in for the Prometheus Operator's PodMonitor."""
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        pytest.exit(f"Not on PATH: {', '.join(missing)}. See docs/deployment.md.", 1)
    if any(state.isup for name, state in psutil.net_if_stats().items() if name != "lo"):
        pytest.exit("A pod listens on every interface. Run this by `make chart-check`.", 1)
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        keys = {"api-key": "one-key", "triton-api-key": "another-key"}
        cluster.create("Secret", "keys", stringData=keys)
        anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        definition = {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
        }
        name, api = "podmonitors.monitoring.coreos.com", "apiextensions.k8s.io/v1"
        cluster.create("CustomResourceDefinition", name, api, spec=definition)
        yield cluster
