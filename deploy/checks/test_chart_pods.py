"""Runs the chart's pods as plain processes, with their commands, environments and probes."""

import json
import ssl
from contextlib import contextmanager

import pytest
import urllib3

from deploy.checks.cluster import CHART, write_certificate
from deploy.checks.programs import answers, running
from tests.support.server import HOST, free_ports, wait_until
from tests.support.tiny_models import save_tiny_model

_POOL = urllib3.PoolManager(retries=False, timeout=120, cert_reqs="CERT_NONE")
_COMPLETION = {"prompt": "one", "max_tokens": 4, "end_id": -1}
pytestmark = pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return {
        "keySecret": "keys",
        "model": save_tiny_model(tmp_path_factory.mktemp("model")),
        "gpuResource": "",
        "extraArgs": ["--kv-cache-tokens=4096"],
        "env": [{"name": "OMP_WAIT_POLICY", "value": "PASSIVE"}],
    }


def passes(pod, probe, port=None):
    (container,) = pod["spec"]["containers"]
    request = container[f"{probe}Probe"]["httpGet"]
    ports = {named["name"]: named["containerPort"] for named in container["ports"]}
    host = "[::1]" if "--host=::" in container["args"] else HOST
    url = f"{request['scheme'].lower()}://{host}:{port or ports[request['port']]}{request['path']}"
    # A kubelet checks no certificate.
    return answers(url, context=ssl._create_unverified_context())


def status_of(url, body, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return _POOL.request("POST", url, json=body, headers=headers).status


@contextmanager
def running_replica(cluster, pod, folder):
    """`folder` stands in for its volumes."""
    command, environment = cluster.process_of(pod, "server")
    command = [word.replace("=/tls/", f"={folder}/") for word in command]
    environment["HOME"] = str(folder)
    with running(command, lambda: passes(pod, "startup"), env=environment, cwd=folder) as process:
        assert passes(pod, "readiness") and passes(pod, "liveness")
        yield process


@pytest.fixture(scope="class")
def replica(cluster, on_cpu, tmp_path_factory):
    # Here the router shares the replica's address.
    router = {"enabled": True, "extraArgs": ["--port=9001"]}
    cluster.install("plain", on_cpu | {"router": router})
    pod = cluster.pod("plain")
    with running_replica(cluster, pod, tmp_path_factory.mktemp("replica")) as process:
        yield pod, process


@pytest.mark.usefixtures("replica")
class TestOneReplica:
    def test_each_port_asks_for_its_key(self):
        keys = None, "one-key", "another-key"
        url = f"http://{HOST}:9000/v1/completions"
        assert [status_of(url, _COMPLETION, key) for key in keys] == [401, 200, 401]
        url = f"http://{HOST}:8000/v2/models/ensemble/generate"
        body = {"text_input": "one", "max_tokens": 4}
        assert [status_of(url, body, key) for key in keys] == [403, 403, 200]

    def test_prometheus_has_data_for_every_query_of_the_dashboard(self, replica, tmp_path):
        (port,) = free_ports(1)
        target = f"{HOST}:{replica[0]['metadata']['annotations']['prometheus.io/port']}"
        scraped = {"targets": [target], "labels": {"namespace": "default", "pod": "plain"}}
        job = {"job_name": "pods", "scrape_interval": "1s", "static_configs": [scraped]}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        panels = json.loads((CHART / "dashboard.json").read_text())["panels"]
        queries = {target["expr"] for panel in panels for target in panel["targets"]}
        variables = {"$namespace": "default", "$pod": ".*", "$__rate_interval": "1m"}

        def has_data(query):
            for name, value in variables.items():
                query = query.replace(name, value)
            url = f"http://{HOST}:{port}/api/v1/query"
            series = _POOL.request("GET", url, fields={"query": query}).json()["data"]["result"]
            return series and all(one["value"][1] != "NaN" for one in series)

        def all_have_data():
            status_of(f"http://{HOST}:9000/v1/completions", _COMPLETION, "one-key")
            return all(map(has_data, queries))

        command = ["prometheus", f"--web.listen-address={HOST}:{port}"]
        with running(command, lambda: answers(f"http://{HOST}:{port}/-/ready"), cwd=tmp_path):
            wait_until(all_have_data, 120)

    def test_the_router_finds_it_with_the_rights_that_the_chart_gives(self, cluster, replica):
        pod = cluster.pod("plain", "router")
        command, environment = cluster.process_of(pod, "router")
        token = cluster.run("kubectl", "create", "token", pod["spec"]["serviceAccountName"])
        environment["KUBECONFIG"] = str(cluster.kubeconfig_for("router", token.strip()))
        with running(command, lambda: passes(pod, "liveness", 9001), env=environment):
            assert not passes(pod, "readiness", 9001)
            ready = {"type": "Ready", "status": "True"}
            status = {"phase": "Running", "podIP": HOST, "conditions": [ready]}
            name, patch = replica[0]["metadata"]["name"], json.dumps({"status": status})
            cluster.run("kubectl", "patch", "pod", name, "--subresource=status", "-p", patch)
            wait_until(lambda: passes(pod, "readiness", 9001))
            url = f"http://{HOST}:9001/v1/completions"
            assert [status_of(url, _COMPLETION, key) for key in (None, "one-key")] == [401, 200]
            cluster.run("kubectl", "delete", "pod", name)
            wait_until(lambda: not passes(pod, "readiness", 9001))

    def test_on_sigterm_it_is_unready_but_serves_and_ends_in_its_grace_period(self, replica):
        pod, process = replica
        process.terminate()
        wait_until(lambda: not passes(pod, "readiness"))
        assert status_of(f"http://{HOST}:9000/v1/completions", _COMPLETION, "one-key") == 200
        assert passes(pod, "liveness")
        assert process.wait(pod["spec"]["terminationGracePeriodSeconds"]) == 0


def test_two_ranks_serve_with_tls_on_ipv6(cluster, on_cpu, tmp_path):
    """The certificate names the Service, and not the pod."""
    write_certificate(tmp_path, "DNS:beamwright-secure.default.svc")
    cluster.install("secure", on_cpu | {"tensorParallelSize": 2, "tlsSecret": "tls", "host": "::"})
    with running_replica(cluster, cluster.pod("secure"), tmp_path):
        assert status_of("https://[::1]:9000/v1/completions", _COMPLETION, "one-key") == 200
