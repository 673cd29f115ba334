"""The multimodal pipeline's BLS models: tokenize, embed the images, then relay the core."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from beamwright.errors import InvalidRequestError
from beamwright.triton_backend.allowance import Allowance
from beamwright.triton_backend.disaggregation.phases import IS_CANCELLED
from beamwright.triton_backend.models import bls
from beamwright.triton_backend.multimodal import configs
from beamwright.triton_backend.relay import Call, stop_on

_CALLS_WITH_IMAGES = 8
"""Until it is answered, each holds one of the 32 threads that Triton has for this model's calls."""


class TritonPythonModel(bls.TritonPythonModel):
    def initialize(self, args: Mapping[str, str]) -> None:
        self._calls_with_images = Allowance(_CALLS_WITH_IMAGES)
        super().initialize(args)

    def _core_inputs(self, call: Call) -> dict[str, Any]:
        if "input_ids" not in call.inputs:
            inputs = super()._core_inputs(call)
        elif "text_input" in call.inputs:
            raise InvalidRequestError("Give text_input or input_ids, not both.")
        else:
            inputs = dict(call.inputs)
        images = [inputs.pop(spec.name) for spec in configs.IMAGE_INPUTS if spec.name in inputs]
        prompt = [inputs[name] for name in ("input_ids", "input_lengths") if name in inputs]
        with self._calls_with_images.holding(1, call) if images else nullcontext():
            if call.is_cancelled:
                flag = np.ones((prompt[0].shape()[0], 1), bool)
                return inputs | {IS_CANCELLED.name: pb_utils.Tensor(IS_CANCELLED.name, flag)}
            (encoded,) = call.generate(configs.ENCODERS, prompt + images, configs.ENCODED_AS)
        for tensor in encoded:
            name = configs.ENCODED_AS[tensor.name()]
            is_renamed = name != tensor.name()
            inputs[name] = pb_utils.Tensor(name, tensor.as_numpy().copy()) if is_renamed else tensor
        return inputs

    def _send_stop(self, request_id: str) -> None:
        stop_on([configs.ENCODERS], request_id)
        super()._send_stop(request_id)
