"""Triton's own flags for a key, TLS and tracing."""

import os

from beamwright.launch.certificate import Certificate
from beamwright_client.transport import GRPC_KEY_NAME

_ALL_BUT_HEALTH = (
    "inference,metadata,model-config,model-repository,shared-memory,statistics,trace,logging"
)
_WAITING_SPANS = 2**16


def for_key(key: str | None) -> list[str]:
    """Triton takes a key in no other way, so it shows in the process list."""
    if key is None:
        return []
    return [
        f"--http-restricted-api={_ALL_BUT_HEALTH}:Authorization=Bearer {key}",
        f"--grpc-restricted-protocol={_ALL_BUT_HEALTH}:{GRPC_KEY_NAME}={key}",
    ]


def for_tls(certificate: Certificate | None) -> list[str]:
    if certificate is None:
        return []
    return [
        "--grpc-use-ssl=true",
        f"--grpc-server-cert={certificate.chain_path}",
        f"--grpc-server-key={certificate.key_path}",
    ]


def for_tracing(endpoint: str | None) -> list[str]:
    if endpoint is None:
        return []
    service_name = os.environ.get("OTEL_SERVICE_NAME") or "beamwright"
    settings = [
        "mode=opentelemetry",
        "level=TIMESTAMPS",
        "rate=1",
        f"opentelemetry,url={endpoint}",
        f"opentelemetry,resource=service.name={service_name}",
        f"opentelemetry,bsp_max_queue_size={_WAITING_SPANS}",
    ]
    return [f"--trace-config={setting}" for setting in settings]
