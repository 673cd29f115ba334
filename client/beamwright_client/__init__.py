"""A client for Beamwright's models on Triton Inference Server, over gRPC or HTTP."""

from beamwright_client.async_client import AsyncClient
from beamwright_client.errors import (
    AccessError,
    ClientError,
    InvalidRequestError,
    OverloadedError,
    ServerError,
    UnavailableError,
)
from beamwright_client.results import Result, Sequence
from beamwright_client.sync_client import Client

__all__ = [
    "AccessError",
    "AsyncClient",
    "Client",
    "ClientError",
    "InvalidRequestError",
    "OverloadedError",
    "Result",
    "Sequence",
    "ServerError",
    "UnavailableError",
]
