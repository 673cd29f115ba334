"""Start Triton with a model, and the OpenAI routes in front of it."""

import argparse
import json
import shlex
from urllib.parse import urlsplit

from beamwright.commands import access_flags, engine_flags, flags, torchrun
from beamwright.commands.chat_template import read_chat_template
from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError
from beamwright.launch import addresses as network
from beamwright.launch import triton_flags
from beamwright.launch.addresses import Addresses
from beamwright.launch.certificate import Certificate
from beamwright.launch.supervisor import Supervisor, say
from beamwright.launch.variables import variable_of, variables_for
from beamwright.launch.workspace import Workspace
from beamwright.triton_backend import request_log
from beamwright.triton_backend.repository import DRAIN_SECONDS

_OTLP_GRPC_PORT = 4317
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
    flags.add_shutdown_delay(group)
    purpose = "time for open requests after Ctrl-C or SIGTERM"
    flags.add_seconds(group, "--drain-seconds", round(DRAIN_SECONDS), purpose)
    group.add_argument(
        "--restart",
        action="store_true",
        help="restart a process that dies, and exit only in a crash loop (default: exit)",
    )
    group.add_argument(
        "--otlp-traces-endpoint",
        type=_traces_url,
        metavar="URL",
        help="send Triton's traces by OTLP over HTTP, as to http://localhost:4318/v1/traces",
    )
    group = parser.add_argument_group("access")
    access_flags.add_triton_api_key(group, "the key that Triton's HTTP and gRPC ports ask for")
    access_flags.add_server_flags(group, "the OpenAI and gRPC ports")
    access_flags.add_ca_certs(group, "--generation-url")
    group = parser.add_argument_group("OpenAI routes")
    flags.add_port(group, "--openai-port", network.OPENAI_PORT)
    group.add_argument("--no-openai", dest="openai", action="store_false", help="serve none")
    flags.add_openai_flags(group)


def run(arguments: argparse.Namespace) -> None:
    rank_variables = torchrun.take_rank(arguments)
    config = engine_flags.engine_config_from(arguments)
    certificate = access_flags.certificate_from(arguments)
    openai_flags = _openai_flags(arguments) + _tls_flags(certificate)
    peer_variables = _peer_variables(arguments)
    path = arguments.chat_template
    template = None if path is None else read_chat_template(path)
    addresses = Addresses(
        host=network.resolve_host(arguments.host),
        http_port=arguments.http_port,
        grpc_port=arguments.grpc_port,
        metrics_port=arguments.metrics_port,
        openai_port=arguments.openai_port if arguments.openai else None,
        has_tls=certificate is not None,
    )
    keys = {("--triton-api-key", "Triton's ports"): arguments.triton_api_key}
    if arguments.openai:
        keys["--api-key", "the OpenAI routes"] = arguments.api_key
    access_flags.warn_of_open_ports(addresses.host, keys)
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
        server_flags = [
            *triton_flags.for_key(arguments.triton_api_key),
            *triton_flags.for_tls(certificate),
            *triton_flags.for_tracing(arguments.otlp_traces_endpoint),
        ]
        supervisor.start_triton(
            repository, server_flags, environment | peer_variables | rank_variables
        )
        if addresses.openai_port is not None:
            if template is not None:  # The file may be a pipe, which can be read only once.
                copy = workspace.folder / "chat_template.jinja"
                copy.write_text(template, encoding="utf-8")
                openai_flags.append(f"--chat-template={copy}")
            variables = variables_for({flag: key for (flag, _), key in keys.items()})
            supervisor.start_openai(addresses.openai_port, openai_flags, environment, variables)
        supervisor.wait_until_ready()
        say(_banner(config.model, addresses, pipeline, has_key=bool(arguments.triton_api_key)))

        supervisor.watch(arguments.restart)
        supervisor.stop()


def _openai_flags(arguments: argparse.Namespace) -> list[str]:
    given = {
        "--" + name.replace("_", "-"): value
        for name in _PASSED_TO_OPENAI
        if (value := getattr(arguments, name)) is not None
    }
    if arguments.allowed_origins:
        given["--allowed-origins"] = ",".join(arguments.allowed_origins)
    if not arguments.openai and (given or arguments.api_key):
        flag = next(iter(given), "--api-key")
        flag += f" (or {variable_of(flag)})"
        raise ConfigError(f"{flag} acts on the OpenAI routes alone, which --no-openai turns off.")
    given.setdefault("--served-model-name", arguments.model)  # Triton may know it by a link.
    given["--request-log"] = arguments.request_log
    trust = ["--trust-remote-code"] if arguments.trust_remote_code else []
    return [f"{flag}={value}" for flag, value in given.items()] + trust


def _tls_flags(certificate: Certificate | None) -> list[str]:
    """The routes show the certificate, and expect that very one from Triton."""
    if certificate is None:
        return []
    return [
        f"--ssl-certfile={certificate.chain_path}",
        f"--ssl-keyfile={certificate.key_path}",
        f"--ssl-ca-certs={certificate.chain_path}",
        f"--triton-server-name={certificate.name}",
    ]


def _peer_variables(arguments: argparse.Namespace) -> dict[str, str]:
    """What the router of the disaggregated pipeline needs to reach the other server."""
    url, ca_certs = arguments.generation_url, arguments.ssl_ca_certs
    if ca_certs and not (url or "").startswith("https://"):
        raise ConfigError("--ssl-ca-certs acts only on a --generation-url after https://.")
    values = {"--triton-api-key": arguments.triton_api_key, "--ssl-ca-certs": ca_certs}
    return variables_for(values) if url else {}


def _traces_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == _OTLP_GRPC_PORT:
        raise argparse.ArgumentTypeError(
            "must be a collector's HTTP address, such as http://localhost:4318: "
            "Triton sends no traces over gRPC"
        )
    return url._replace(path=url.path.rstrip("/") or "/v1/traces").geturl()


def _loading_environment(config: EngineConfig, workspace: Workspace) -> dict[str, str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    environment = {
        "HF_HUB_CACHE": workspace.ascii_name_for(HF_HUB_CACHE),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "PYTHONUNBUFFERED": "1",
    }
    # The files are all here by now, unless the model's own code names another repository.
    return environment if config.trust_remote_code else environment | {"HF_HUB_OFFLINE": "1"}


def _banner(model: str, addresses: Addresses, pipeline: str, *, has_key: bool) -> str:
    http = f"http://{addresses.local(addresses.http_port)}"
    lines = [
        f"Serving {model}"
        + (" on every interface" if addresses.local_host != addresses.host else ""),
        f"  HTTP     {http}",
        f"  gRPC     {addresses.local_grpc}",
        f"  Metrics  http://{addresses.local(addresses.metrics_port)}/metrics",
    ]
    if addresses.openai_port is not None:
        lines.append(f"  OpenAI   {addresses.local_openai}")
    curl = ["curl", f"{http}/v2/models/ensemble/generate", "-d", json.dumps(_EXAMPLE)]
    if pipeline == "whisper" and addresses.openai_port is None:
        curl = ["curl", f"{http}/v2/models/whisper_bls"]
    elif pipeline == "whisper":
        route = f"{addresses.local_openai}/audio/transcriptions"
        curl = ["curl", route, "-F", "file=@speech.mp3"]
    if has_key and curl[1].startswith(f"{http}/"):
        curl += ["-H", "Authorization: Bearer YOUR_KEY"]
    return "\n".join([*lines, "Try it:", f"  {shlex.join(curl)}"])
