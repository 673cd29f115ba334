"""gRPC: one stream for each request, all on one connection."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from typing import Any

import grpc
from tritonclient.grpc import InferInput, InferRequestedOutput
from tritonclient.grpc.aio import InferenceServerClient
from tritonclient.utils import InferenceServerException

from beamwright_client import errors
from beamwright_client.transport import (
    GRPC_KEY_NAME,
    PROBE_SECONDS,
    Access,
    ModelMetadata,
    Tensors,
    infer_inputs,
    traceparent,
)

_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    # By default, gRPC can wait two minutes before it tries a restarted server again.
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.initial_reconnect_backoff_ms", 200),
)
_ERRORS_BY_STATUS = {
    str(grpc.StatusCode.INVALID_ARGUMENT): errors.InvalidRequestError,
    str(grpc.StatusCode.NOT_FOUND): errors.InvalidRequestError,
    str(grpc.StatusCode.UNAVAILABLE): errors.UnavailableError,
    str(grpc.StatusCode.CANCELLED): errors.UnavailableError,
    str(grpc.StatusCode.DEADLINE_EXCEEDED): errors.UnavailableError,
}
_FAILED_WRITE = "Internal error from Core"
"""What grpc.aio puts in place of the status of a stream that ends during a write."""


class GrpcTransport:
    def __init__(
        self,
        url: str,
        channel_options: Iterable[tuple[str, int]] = (),
        access: Access | None = None,
    ) -> None:
        access = access or Access()
        self._url = url
        key_header = f"triton-grpc-protocol-{GRPC_KEY_NAME}"
        self._headers = {key_header: access.api_key} if access.api_key else {}
        name = [("grpc.ssl_target_name_override", access.server_name)] if access.server_name else []
        self._client = InferenceServerClient(
            url,
            ssl=access.uses_tls,
            root_certificates=access.ca_certs,
            channel_args=[*_CHANNEL_OPTIONS, *channel_options, *name],
        )

    async def is_ready(self) -> bool:
        with self._translated_errors():
            return await self._client.is_server_ready(client_timeout=PROBE_SECONDS)

    async def describe(self, name: str) -> ModelMetadata:
        options = {"as_json": True, "client_timeout": PROBE_SECONDS, "headers": self._headers}
        with self._translated_errors():
            metadata = await self._client.get_model_metadata(name, **options)
            config = await self._client.get_model_config(name, **options)
        return ModelMetadata.from_json(metadata, config["config"])

    async def parameters(self, name: str) -> dict[str, str]:
        with self._translated_errors():
            answer = await self._client.get_model_config(
                name, headers=self._headers, client_timeout=PROBE_SECONDS
            )
        return {key: value.string_value for key, value in answer.config.parameters.items()}

    def infer(
        self, model: ModelMetadata, inputs: Tensors, request_id: str
    ) -> AsyncIterator[Tensors]:
        return self.stream(model.name, inputs, request_id)

    async def stream(
        self,
        model_name: str,
        inputs: Tensors,
        request_id: str,
        outputs: Iterable[str] = (),
        parameters: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[Tensors, None]:
        """`infer` with Triton's other options. No `outputs` means all of them."""
        parameters = {**(parameters or {}), **errors.ASK_FOR_CODES}
        request = {
            "model_name": model_name,
            "inputs": infer_inputs(InferInput, inputs),
            "outputs": [InferRequestedOutput(name) for name in outputs],
            "request_id": request_id,
            # tritonclient refuses it among the parameters, which is where it puts it.
            "timeout": parameters.pop("timeout", None),
            "parameters": parameters,
        }

        async def the_request() -> AsyncIterator[dict[str, Any]]:
            yield request

        # Not with the header `triton_grpc_error`: under it, a quick error crashes Triton 2.51.
        trace = {"traceparent": parent} if (parent := traceparent.get()) else {}
        call = self._client.stream_infer(the_request(), headers=self._headers | trace)
        try:
            with self._translated_errors():
                async for result, error in call:
                    if error is not None:
                        raise error
                    if tensors := result.get_response().outputs:
                        yield {tensor.name: result.as_numpy(tensor.name) for tensor in tensors}
        except errors.ServerError as error:
            if error.reason != _FAILED_WRITE:
                raise
            # A unary call meets the same wrong key or dead server, and keeps its status.
            await self.describe(model_name)
            raise self._error(str(grpc.StatusCode.UNAVAILABLE), "It closed the stream.") from None
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._client.close()

    @contextlib.contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except InferenceServerException as error:
            raise self._error(error.status(), error.message()) from None
        except grpc.aio.AioRpcError as error:
            raise self._error(str(error.code()), error.details() or "") from None

    def _error(self, status: str, message: str) -> errors.ClientError:
        kind = _ERRORS_BY_STATUS.get(status, errors.ServerError)
        return errors.from_server(kind, message, self._url)
