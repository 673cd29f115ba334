"""Certificates, origins and the warning of open ports, where no server has to start."""

import subprocess

import pytest

from beamwright.cli import build_parser, main
from beamwright.errors import ConfigError
from beamwright.launch.certificate import Certificate
from beamwright_client import Client


def test_a_certificate_is_read_as_people_save_it_and_only_once(certificates, tmp_path):
    text = (certificates / "site.key").read_text() + (certificates / "site.pem").read_text()
    both = tmp_path / "both.pem"
    both.write_text(text, encoding="utf-8-sig", newline="\r\n")
    certificate = Certificate.read(str(both), None)
    both.unlink()
    assert certificate.name == "*.example.test"
    assert subprocess.check_output(["cat", certificate.key_path], text=True) == text
    assert (
        Certificate.read(*(str(certificates / f"ca.{end}") for end in ("pem", "key"))).name == "ca"
    )


@pytest.mark.parametrize(
    ("certfile", "keyfile"), [("site.pem", "ca.key"), ("site.key", "site.pem"), ("site.pem", None)]
)
def test_files_that_make_no_pair_are_refused(certificates, monkeypatch, certfile, keyfile):
    monkeypatch.chdir(certificates)
    with pytest.raises(ConfigError, match="a certificate and its own key"):
        Certificate.read(certfile, keyfile)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"api_key": "s3cret\n"}, "line end"),
        ({"ca_certs": "ca.pem"}, "https://"),
        ({"url": "https://127.0.0.1:1", "ca_certs": __file__}, "no PEM certificate"),
    ],
)
def test_the_client_refuses_access_that_cannot_work(options, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        Client(**options)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    "text", ["http://a.test, http://[::1]:3000", '["http://a.test:80", "http://[::1]:3000/"]']
)
def test_origins_may_be_listed_in_one_flag(text):
    arguments = build_parser().parse_args(["openai", f"--allowed-origins={text}"])
    assert arguments.allowed_origins == ["http://a.test", "http://[::1]:3000"]


@pytest.mark.parametrize(
    ("flags", "missing"),
    [
        ("--host=0.0.0.0", ["--triton-api-key.", "--api-key."]),
        ("--host=:: --api-key=k", ["--triton-api-key."]),
        ("--host=0.0.0.0 --no-openai --triton-api-key=k", []),
        ("--host=[::1]", []),
        ("--host=localhost", []),
    ],
)
def test_a_port_opened_with_no_key_is_warned_of(capsys, flags, missing):
    # With one port for two services, the command ends before it binds anything.
    assert main(["serve", *flags.split(), "--http-port=1", "--grpc-port=1"]) == 1
    *warnings, refusal = capsys.readouterr().err.splitlines()
    assert "are both 1" in refusal
    assert [line.split()[-1] for line in warnings] == missing
