"""Start Triton with a model, and the OpenAI routes in front of it."""

import argparse
import json
import shlex

from beamwright.commands import engine_flags, flags
from beamwright.commands.chat_template import read_chat_template
from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.launch import addresses as network
from beamwright.launch.addresses import Addresses
from beamwright.launch.supervisor import Supervisor, say
from beamwright.launch.workspace import Workspace
from beamwright.triton_backend import request_log
from beamwright.triton_backend.repository import DRAIN_SECONDS

_LONGEST_WAIT_SECONDS = 24 * 3600
_EXAMPLE = {"text_input": "The capital of France is", "max_tokens": 16}
_PASSED_TO_OPENAI = ("chat_template", "reasoning_end", "served_model_name")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine_flags.add_repository_flags(parser)
    group = parser.add_argument_group("server")
    flags.add_host(group)
    flags.add_port(group, "--http-port", network.HTTP_PORT)
    flags.add_port(group, "--grpc-port", network.GRPC_PORT)
    flags.add_port(group, "--metrics-port", network.METRICS_PORT)
    flags.add_request_log(group)
    group.add_argument(
        "--shutdown-delay-seconds",
        type=flags.integer_from(0, _LONGEST_WAIT_SECONDS),
        default=0,
        metavar="N",
        help="after SIGTERM, fail readiness and serve this long before the drain (default: 0)",
    )
    group.add_argument(
        "--drain-seconds",
        type=flags.integer_from(0, _LONGEST_WAIT_SECONDS),
        default=round(DRAIN_SECONDS),
        metavar="N",
        help="time for open requests after Ctrl-C or SIGTERM (default: %(default)s)",
    )
    group.add_argument(
        "--restart",
        action="store_true",
        help="restart a process that dies, and exit only in a crash loop (default: exit)",
    )
    group = parser.add_argument_group("OpenAI routes")
    flags.add_port(group, "--openai-port", network.OPENAI_PORT)
    group.add_argument("--no-openai", dest="openai", action="store_false", help="serve none")
    flags.add_openai_flags(group)


def run(arguments: argparse.Namespace) -> None:
    config = engine_flags.engine_config_from(arguments)
    openai_flags = _openai_flags(arguments)
    path = arguments.chat_template
    template = None if path is None else read_chat_template(path)
    addresses = Addresses(
        host=network.resolve_host(arguments.host),
        http_port=arguments.http_port,
        grpc_port=arguments.grpc_port,
        metrics_port=arguments.metrics_port,
        openai_port=arguments.openai_port if arguments.openai else None,
    )
    addresses.require_free()
    with Workspace() as workspace:
        supervisor = Supervisor(
            workspace,
            addresses,
            delay_seconds=arguments.shutdown_delay_seconds,
            drain_seconds=arguments.drain_seconds,
        )
        repository = workspace.folder / "models"
        linked = engine_flags.with_folders_renamed(config, workspace.ascii_name_for)
        pipeline = engine_flags.write_repository_from(arguments, linked, repository)
        supervisor.download(config)

        say(f"Loading {config.model} and warming the kernels...")
        environment = _loading_environment(config, workspace)
        environment |= request_log.launch_environment(arguments.request_log)
        supervisor.start_triton(repository, environment)
        if addresses.openai_port is not None:
            if template is not None:  # The file may be a pipe, which can be read only once.
                copy = workspace.folder / "chat_template.jinja"
                copy.write_text(template, encoding="utf-8")
                openai_flags.append(f"--chat-template={copy}")
            key = {flags.API_KEY_VARIABLE: arguments.api_key} if arguments.api_key else {}
            supervisor.start_openai(addresses.openai_port, openai_flags, environment | key)
        supervisor.wait_until_ready()
        say(_banner(config.model, addresses, pipeline))

        supervisor.watch(arguments.restart)
        supervisor.stop()


def _openai_flags(arguments: argparse.Namespace) -> list[str]:
    given = {
        "--" + name.replace("_", "-"): value
        for name in _PASSED_TO_OPENAI
        if (value := getattr(arguments, name)) is not None
    }
    if not arguments.openai and (given or arguments.api_key):
        flag = next(iter(given), f"--api-key (or {flags.API_KEY_VARIABLE})")
        raise ConfigError(f"{flag} acts on the OpenAI routes alone, which --no-openai turns off.")
    given.setdefault("--served-model-name", arguments.model)  # Triton may know it by a link.
    given["--request-log"] = arguments.request_log
    trust = ["--trust-remote-code"] if arguments.trust_remote_code else []
    return [f"{flag}={value}" for flag, value in given.items()] + trust


def _loading_environment(config: EngineConfig, workspace: Workspace) -> dict[str, str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    environment = {
        "HF_HUB_CACHE": workspace.ascii_name_for(HF_HUB_CACHE),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    # The files are all here by now, unless the model's own code names another repository.
    return environment if config.trust_remote_code else environment | {"HF_HUB_OFFLINE": "1"}


def _banner(model: str, addresses: Addresses, pipeline: str) -> str:
    host = addresses.local_host
    http = f"http://{host}:{addresses.http_port}"
    lines = [
        f"Serving {model}" + (" on every interface" if host != addresses.host else ""),
        f"  HTTP     {http}",
        f"  gRPC     {host}:{addresses.grpc_port}",
        f"  Metrics  http://{host}:{addresses.metrics_port}/metrics",
    ]
    if addresses.openai_port is not None:
        lines.append(f"  OpenAI   http://{host}:{addresses.openai_port}/v1")
    curl = ["curl", f"{http}/v2/models/ensemble/generate", "-d", json.dumps(_EXAMPLE)]
    if pipeline == "whisper" and addresses.openai_port is None:
        curl = ["curl", f"{http}/v2/models/whisper_bls"]
    elif pipeline == "whisper":
        route = f"http://{host}:{addresses.openai_port}/v1/audio/transcriptions"
        curl = ["curl", route, "-F", "file=@speech.mp3"]
    return "\n".join([*lines, "Try it:", f"  {shlex.join(curl)}"])
