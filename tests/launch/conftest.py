import subprocess

import pytest

from tests.launch.serving import CONTEXT
from tests.support.tiny_models import save_tiny_model


@pytest.fixture(scope="session")
def model_flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / 'it\'s a "tiny" modèle'
    save_tiny_model(folder, max_position_embeddings=CONTEXT)
    return [f"--model={folder}", f"--kv-cache-tokens={4 * CONTEXT}"]


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A folder with two authorities, and `site`, which the first has signed for *.example.test."""
    folder = tmp_path_factory.mktemp("tls")
    signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    names = ["-addext", "subjectAltName=IP:::1,IP:127.0.0.1,DNS:*.example.test"]
    for name, options in (("ca", []), ("stranger", []), ("site", signed + names)):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        command += f" -subj /CN={name} -keyout {name}.key -out {name}.pem"
        subprocess.run([*command.split(), *options], cwd=folder, check=True, capture_output=True)
    return folder
