"""What the client needs of a protocol."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

Tensors = dict[str, np.ndarray]
PROBE_SECONDS = 10
"""Time for a question about the server, as opposed to a request for tokens."""


@dataclass(frozen=True)
class TensorSpec:
    datatype: str
    shape: tuple[int, ...]
    """With the batch axis. -1 is any size."""


@dataclass(frozen=True, kw_only=True)
class Model:
    """One entry point, as the server describes it."""

    name: str
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    is_decoupled: bool
    parameters: Mapping[str, str]

    @classmethod
    def from_json(cls, metadata: Mapping[str, Any], config: Mapping[str, Any]) -> Self:
        inputs, outputs = (
            {
                tensor["name"]: TensorSpec(tensor["datatype"], tuple(map(int, tensor["shape"])))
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

    async def describe(self, name: str) -> Model: ...

    def infer(self, model: Model, inputs: Tensors, request_id: str) -> AsyncIterator[Tensors]:
        """The outputs of each response that has any, in the shapes that the model gave them."""

    async def close(self) -> None: ...


def open_transport(protocol: str, url: str) -> Transport:
    # Each protocol's libraries take a while to import.
    if protocol == "grpc":
        from beamwright_client.grpc_transport import GrpcTransport

        return GrpcTransport(url)
    from beamwright_client.http_transport import HttpTransport

    return HttpTransport(url)


def infer_inputs(input_class: Any, model: Model, inputs: Tensors) -> list[Any]:
    """tritonclient has an InferInput class for each protocol, and they take the same calls."""
    return [
        input_class(name, list(array.shape), model.inputs[name].datatype).set_data_from_numpy(array)
        for name, array in inputs.items()
    ]
