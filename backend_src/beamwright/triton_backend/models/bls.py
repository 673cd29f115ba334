"""`tensorrt_llm_bls` and its unary twin: tokenize, then relay what the core says."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import triton_python_backend_utils as pb_utils

from beamwright.errors import InvalidRequestError
from beamwright.triton_backend import lifecycle
from beamwright.triton_backend.config.model_configs import CORE, PREPROCESSING
from beamwright.triton_backend.config.parameters import read_parameters
from beamwright.triton_backend.config.tensors import TOKENIZED_AS
from beamwright.triton_backend.relay.relay import Relay, RelayedRequest, Tensors, stop_on

_PARAMETERS = {"tensorrt_llm_model_name": str, "max_open_requests": int}
_DEFAULT_MAX_OPEN_REQUESTS = 4096


class TritonPythonModel:
    own_parameters: Mapping[str, type] = {}
    reads_request_parameters = False

    def initialize(self, args: Mapping[str, str]) -> None:
        with lifecycle.loading(args) as model_config:
            parameters = read_parameters(model_config, {**_PARAMETERS, **self.own_parameters})
            self._parameters = parameters
            self._load()
            self._core = parameters.get("tensorrt_llm_model_name", CORE)
            self._relay = Relay(
                self._route,
                self._send_stop,
                model_config,
                max_open=parameters.get("max_open_requests", _DEFAULT_MAX_OPEN_REQUESTS),
                route_reads_parameters=self.reads_request_parameters,
            )

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            self._relay.accept(request)

    def finalize(self) -> None:
        self._relay.close()

    def _load(self) -> None:
        """A hook for a pipeline's BLS model that needs more than the core's name."""

    def _send_stop(self, request_id: str) -> None:
        stop_on([self._core], request_id)

    def _route(self, relayed: RelayedRequest) -> Iterator[Tensors]:
        inputs = self._core_inputs(relayed)
        yield from relayed.generate(self._core, list(inputs.values()), relayed.reply.wanted)

    def _core_inputs(self, relayed: RelayedRequest) -> dict[str, Any]:
        """Tensors by the core's names: the text tokenized, and the rest as it came."""
        inputs = dict(relayed.inputs)
        if "text_input" not in inputs:
            raise InvalidRequestError("text_input is required.")
        query = pb_utils.Tensor("QUERY", inputs.pop("text_input").as_numpy())
        options = [inputs[name] for name in inputs.keys() & {"add_special_tokens"}]
        tokenized = relayed.ask(PREPROCESSING, [query, *options], dict(TOKENIZED_AS))
        return inputs | {
            new: pb_utils.Tensor(new, tokenized[old].as_numpy()) for old, new in TOKENIZED_AS
        }
