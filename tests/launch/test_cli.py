"""The commands' flags and refusals, where no server has to start."""

import os
import socket
import subprocess
import sys
from dataclasses import fields

import pytest

from beamwright import EngineConfig
from beamwright.cli import build_parser, main
from beamwright.commands.engine_flags import engine_config_from
from tests.support.server import BEAMWRIGHT, HOST, free_ports


def config_for(*flags):
    return engine_config_from(build_parser().parse_args(["serve", *flags]))


def refusal(capsys, *argv):
    assert main(argv) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_every_engine_setting_has_a_flag_and_keeps_its_default():
    flags = """--model=m --dtype=float32 --device=cpu --trust-remote-code --kernels=reference
        --no-cuda-graphs --max-batch-size=8 --max-num-tokens=64 --max-seq-len=32 --max-beam-width=2
        --max-queue-size=5 --kv-cache-tokens=128 --no-kv-cache-reuse --exclude-input-in-output
        --revision=v2 --generation-config=auto --quantization=int4 --kv-cache-dtype=int8
        --num-draft-tokens=3 --draft-model=d --lora=a=x=y --lora=b=z --lora-cache-bytes=9
        --engines-per-device=2 --stream-interval-ms=7 --logits-processor=p=m:f
        --catalog=c=items.txt --catalog-scores=renormalized
        --tensor-parallel-size=2 --step-timeout-seconds=9 --lora-dir=l"""
    changed, default = config_for(*flags.split()), config_for()
    assert default == EngineConfig()
    assert changed.loras == {"a": "x=y", "b": "z"}
    for field in fields(EngineConfig):
        assert getattr(changed, field.name) != getattr(default, field.name)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--max-beam-width=8 --max-batch-size=4", "max_beam_width 8 is more than max_batch_size 4"),
        ("--kv-cache-tokens=0", "kv_cache_tokens is 0"),
        ("--catalog=shop=absent.txt", "there is no file absent.txt"),
        ("--lora-dir=absent", "--lora-dir is absent, but there is no such folder"),
        ("--lora=adapter", "must be NAME=PATH"),
        ("--lora=a=x --lora=a=y", "'a' twice"),
        ("--no-openai --api-key=k", "--api-key"),
        ("--no-openai --reasoning-end=</think>", "--reasoning-end"),
        ("--no-openai --allowed-origins=*", "--allowed-origins"),
        ("--host=", "not an IP address"),
        ("--ssl-keyfile=key.pem", "--ssl-keyfile needs --ssl-certfile"),
        ("--ssl-certfile=absent.pem", "absent.pem cannot be read"),
        ("--ssl-ca-certs=ca.pem", "--generation-url"),
    ],
)
def test_settings_that_cannot_work_are_one_line(capsys, flags, cause):
    assert cause in refusal(capsys, "serve", *flags.split())


@pytest.mark.parametrize("flag", ["--http-port=0", "--grpc-port=65536", "--api-key=", "--mod=m"])
def test_malformed_flags_are_usage_errors(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("taken", ["--http-port", "--grpc-port", "--metrics-port", "--openai-port"])
def test_a_taken_port_is_one_line(capsys, taken):
    flags = ("--http-port", "--grpc-port", "--metrics-port", "--openai-port")
    ports = dict(zip(flags, free_ports(4), strict=True))
    with socket.create_server((HOST, ports[taken])):
        line = refusal(capsys, "serve", *(f"{flag}={port}" for flag, port in ports.items()))
    assert f"{HOST}:{ports[taken]} ({taken}): Address already in use" in line


def test_one_port_for_two_services_is_one_line(capsys):
    (port,) = free_ports(1)
    line = refusal(capsys, "serve", f"--http-port={port}", f"--grpc-port={port}")
    assert f"--http-port and --grpc-port are both {port}" in line


@pytest.mark.parametrize("name", ["nobody/no-such-model", "./no such folder"])
def test_a_wrong_model_name_is_one_line(name):
    http, grpc, metrics = free_ports(3)
    ports = [f"--http-port={http}", f"--grpc-port={grpc}", f"--metrics-port={metrics}"]
    finished = subprocess.run(
        [*BEAMWRIGHT, "serve", f"--model={name}", "--no-openai", *ports],
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 1
    (line,) = finished.stderr.splitlines()
    assert line.startswith("beamwright: ")
    assert name in line
    assert "folder" in line.replace(name, "")


@pytest.mark.parametrize(
    "command", ["generate Hi --triton={address}", "chat --url=http://{address}/v1"]
)
def test_a_server_that_is_not_there_is_one_line(capsys, command):
    address = f"{HOST}:{free_ports(1)[0]}"
    assert address in refusal(capsys, *command.format(address=address).split())


@pytest.mark.parametrize("command", ["serve", "repo", "generate", "chat", "openai"])
def test_each_command_has_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: beamwright {command}")


def test_help_imports_nothing_slow():
    code = "import sys, beamwright.cli; beamwright.cli.build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    slow = {"torch", "transformers", "huggingface_hub", "fastapi", "grpc", "aiohttp", "numba"}
    assert "beamwright.commands.serve" in modules
    assert slow.isdisjoint(modules)
