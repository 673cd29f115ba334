"""Serve only the OpenAI routes, in front of a Triton server that runs elsewhere."""

import argparse

from beamwright.commands import access_flags, flags
from beamwright.commands.chat_template import read_chat_template
from beamwright.launch import addresses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    access_flags.add_triton_connection(parser)
    parser.add_argument(
        "--triton-metrics", metavar="HOST:PORT", help="Triton's metrics address, for /metrics"
    )
    flags.add_host(parser)
    flags.add_port(parser, "--port", addresses.OPENAI_PORT)
    flags.add_shutdown_delay(parser)
    access_flags.add_server_flags(parser, "the port")
    flags.add_openai_flags(parser)
    flags.add_request_log(parser)
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="a hub name or a folder (default: what Triton loaded)"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run code that comes with the tokenizer"
    )


def run(arguments: argparse.Namespace) -> None:
    host = addresses.resolve_host(arguments.host)
    access_flags.warn_of_open_ports(host, {("--api-key", "the OpenAI routes"): arguments.api_key})
    certificate = access_flags.certificate_from(arguments)
    addresses.require_free(host, {"--port": arguments.port})
    path = arguments.chat_template
    template = None if path is None else read_chat_template(path)

    from beamwright.http_api import server
    from beamwright.http_api.settings import OpenAISettings

    server.run(
        OpenAISettings(
            triton_url=arguments.triton,
            triton_api_key=arguments.triton_api_key,
            triton_ca_certs=arguments.ssl_ca_certs,
            triton_server_name=arguments.triton_server_name,
            metrics_url=arguments.triton_metrics,
            host=host,
            port=arguments.port,
            api_key=arguments.api_key,
            ssl_certfile=certificate.chain_path if certificate else None,
            ssl_keyfile=certificate.key_path if certificate else None,
            allowed_origins=tuple(arguments.allowed_origins),
            shutdown_delay_seconds=arguments.shutdown_delay_seconds,
            reasoning_end=arguments.reasoning_end,
            chat_template=template,
            served_model_name=arguments.served_model_name,
            tokenizer=arguments.tokenizer,
            trust_remote_code=arguments.trust_remote_code,
            request_log=arguments.request_log,
        )
    )
