"""The multimodal pipeline's `vllm_model`, which takes images too."""

import numpy as np
import triton_python_backend_utils as pb_utils

from beamwright.triton_backend.models import multimodal_bls, vllm
from beamwright.triton_backend.relay.relay import RelayedRequest


class TritonPythonModel(vllm.TritonPythonModel, multimodal_bls.TritonPythonModel):
    def _add_images(self, relayed: RelayedRequest, images: np.ndarray) -> None:
        urls = np.array([[b"data:image/*;base64," + image for image in images]], object)
        relayed.inputs["image_url_input"] = pb_utils.Tensor("image_url_input", urls)
