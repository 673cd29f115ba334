"""Kubernetes without nodes: etcd, the API server and the controllers that make pods."""

import base64
import json
import os
import re
import secrets
import ssl
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from deploy.checks.programs import answers, running
from tests.support.docs import ROOT
from tests.support.server import HOST, free_ports, wait_until

CHART = ROOT / "deploy/chart"


class Cluster:
    def __init__(self, folder, url, token):
        self.folder, self._url = folder, url
        self.kubeconfig = self.kubeconfig_for("admin", token)

    def kubeconfig_for(self, user, token):
        cluster = {"server": self._url, "certificate-authority": f"{self.folder}/tls.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "own",
            "clusters": [{"name": "own", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": user}}],
        }
        path = self.folder / f"{user}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    def run(self, program, *words, given=None):
        """A warning, such as of an unknown field or a pod's privileges, is a failure too."""
        command = [program, f"--kubeconfig={self.kubeconfig}", *map(str, words)]
        environment = os.environ | {"HOME": str(self.folder)}
        done = subprocess.run(
            command, input=yaml.dump(given), env=environment, capture_output=True, text=True
        )
        if done.returncode or done.stderr:
            raise RuntimeError(done.stdout + done.stderr)
        return done.stdout

    def install(self, release, values):
        self.run("helm", "upgrade", "--install", release, CHART, "--values=-", given=values)

    def create(self, kind, name, api_version="v1", **parts):
        given = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **parts}
        self.run("kubectl", "create", "--filename=-", given=given)

    def find(self, kind, release, component="server"):
        labels = f"app.kubernetes.io/instance={release},app.kubernetes.io/component={component}"
        return json.loads(self.run("kubectl", "get", kind, "-l", labels, "-o", "json"))["items"]

    def pod(self, release, component="server"):
        wait_until(lambda: self.find("pods", release, component), 120)
        return self.find("pods", release, component)[0]

    def process_of(self, pod, stage):
        """The command and environment that a kubelet would give it, on the Dockerfile's stage."""
        (container,) = pod["spec"]["containers"]
        command, environment = _image(stage)
        own = {}
        for variable in container.get("env", []):
            if (value := self._value_of(variable)) is not None:
                own[variable["name"]] = value

        def expanded(match):
            return own.get(match[1], match[0]) if match[1] else "$"

        command += [re.sub(r"\$\$|\$\((\w+)\)", expanded, word) for word in container["args"]]
        return command, environment | own

    def _value_of(self, variable):
        if "valueFrom" not in variable:
            return variable["value"]
        source = variable["valueFrom"]["secretKeyRef"]
        data = json.loads(self.run("kubectl", "get", "secret", source["name"], "-o=json"))["data"]
        if source.get("optional") and source["key"] not in data:
            return None
        return base64.b64decode(data[source["key"]]).decode()


def _image(stage):
    stages = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "").split("\nFROM ")
    (text,) = (text for text in stages if text.startswith(f"base AS {stage}\n"))
    command = json.loads(re.search("^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    settings = " ".join(re.findall("^ENV (.*)", text, re.MULTILINE)).split()
    folders = Path(sys.executable).parent, ROOT / ".venv-router/bin", os.defpath
    path = os.pathsep.join(map(str, folders))
    return command, {"PATH": path} | dict(setting.split("=", 1) for setting in settings)


def write_certificate(folder, subject):
    """Self-signed, as tls.crt and tls.key."""
    command = [
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=check"),
        *("-addext", f"subjectAltName={subject}", "-addext", "basicConstraints=CA:FALSE"),
        *("-keyout", folder / "tls.key", "-out", folder / "tls.crt"),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return folder / "tls.crt", folder / "tls.key"


@contextmanager
def running_cluster(folder):
    store_port, peer_port, port = free_ports(3)
    store, url, token = f"http://{HOST}:{store_port}", f"https://{HOST}:{port}", secrets.token_hex()
    certificate, key = write_certificate(folder, f"IP:{HOST}")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    etcd = [
        *("etcd", f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://{HOST}:{peer_port}"),
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
    ]
    api_server = [
        *("kube-apiserver", f"--etcd-servers={store}", f"--secure-port={port}"),
        *(f"--bind-address={HOST}", f"--advertise-address={HOST}"),
        *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
        *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *(f"--service-account-issuer={url}", "--service-cluster-ip-range=10.0.0.0/24"),
        "--endpoint-reconciler-type=none",
    ]
    cluster = Cluster(folder, url, token)
    controllers = [
        *("kube-controller-manager", f"--kubeconfig={cluster.kubeconfig}", "--secure-port=0"),
        *("--controllers=deployment,replicaset,serviceaccount", "--leader-elect=false"),
    ]
    headers = {"authorization": f"Bearer {token}"}
    context = ssl.create_default_context(cafile=certificate)
    with ExitStack() as stack:
        stack.enter_context(running(etcd, lambda: answers(f"{store}/health")))
        stack.enter_context(running(api_server, lambda: answers(f"{url}/readyz", headers, context)))
        stack.enter_context(running(controllers))
        policies = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster.run("kubectl", "label", "namespace", "default", *policies)
        yield cluster
