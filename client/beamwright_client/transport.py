"""What the client needs of a protocol."""

import re
import ssl
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from beamwright_client.errors import InvalidRequestError

Tensors = dict[str, np.ndarray]
PROBE_SECONDS = 10
"""Time for a question about the server, as opposed to a request for tokens."""
TLS_SCHEME = "https://"
GRPC_KEY_NAME = "api-key"
"""Triton looks for it in the header `triton-grpc-protocol-api-key`."""
KEY_FORM = "printable ASCII, with no space or line end"
traceparent: ContextVar[str | None] = ContextVar("traceparent", default=None)
"""The W3C header for the gRPC requests of this task, so that Triton's spans join that trace."""


def is_valid_key(key: str) -> bool:
    return re.fullmatch("[!-~]+", key) is not None


@dataclass(frozen=True, kw_only=True)
class Access:
    """What a guarded server asks of a connection."""

    api_key: str | None = field(default=None, repr=False)
    uses_tls: bool = False
    ca_certs: str | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if self.api_key is not None and not is_valid_key(self.api_key):
            raise InvalidRequestError(f"Triton's API key must be {KEY_FORM}.")
        if (self.ca_certs or self.server_name) and not self.uses_tls:
            raise InvalidRequestError(
                f"Certificates to trust, or a server name, need an address after {TLS_SCHEME}."
            )
        if self.ca_certs:
            trusting(self.ca_certs)


def trusting(ca_certs: str | None) -> ssl.SSLContext:
    """The file may hold the server's own certificate. Without one, the system's are trusted."""
    try:
        context = ssl.create_default_context(cafile=ca_certs)
    except OSError as error:
        raise InvalidRequestError(
            f"{ca_certs} gives no PEM certificate: {error.strerror}"
        ) from None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


@dataclass(frozen=True)
class TensorMetadata:
    datatype: str
    shape: tuple[int, ...]
    """With the batch axis. -1 is any size."""


@dataclass(frozen=True, kw_only=True)
class ModelMetadata:
    """One entry point, as the server describes it."""

    name: str
    inputs: Mapping[str, TensorMetadata]
    outputs: Mapping[str, TensorMetadata]
    is_decoupled: bool
    parameters: Mapping[str, str]

    @classmethod
    def from_json(cls, metadata: Mapping[str, Any], config: Mapping[str, Any]) -> Self:
        inputs, outputs = (
            {
                tensor["name"]: TensorMetadata(tensor["datatype"], tuple(map(int, tensor["shape"])))
                for tensor in metadata.get(direction, ())
            }
            for direction in ("inputs", "outputs")
        )
        return cls(
            name=metadata["name"],
            inputs=inputs,
            outputs=outputs,
            is_decoupled=config.get("model_transaction_policy", {}).get("decoupled", False),
            parameters={
                name: value.get("string_value", "")
                for name, value in config.get("parameters", {}).items()
            },
        )


class Transport(Protocol):
    """Every method raises only the errors of `beamwright_client.errors`."""

    async def is_ready(self) -> bool: ...

    async def describe(self, name: str) -> ModelMetadata: ...

    async def parameters(self, name: str) -> dict[str, str]:
        """The parameters of the model's config. Cheap enough to ask before every request."""

    def infer(
        self, model: ModelMetadata, inputs: Tensors, request_id: str
    ) -> AsyncIterator[Tensors]:
        """The outputs of each response that has any, in the shapes that the model gave them."""

    async def close(self) -> None: ...


def infer_inputs(input_class: Any, inputs: Tensors) -> list[Any]:
    """tritonclient has an InferInput class for each protocol, and they take the same calls."""
    return [
        input_class(name, list(one.shape), np_to_triton_dtype(one.dtype)).set_data_from_numpy(one)
        for name, one in inputs.items()
    ]
