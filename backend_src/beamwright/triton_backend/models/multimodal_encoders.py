"""`multimodal_encoders`: token ids and images to the core's token ids and prompt table."""

from collections.abc import Mapping, Sequence
from typing import Any

from beamwright.engine_config import EngineConfig
from beamwright.triton_backend import lifecycle
from beamwright.triton_backend.config.parameters import read_parameters
from beamwright.triton_backend.pipelines.multimodal.configs import ENCODER_SETTINGS
from beamwright.triton_backend.pipelines.multimodal.prompt_tensors import read_prompts
from beamwright.triton_backend.pipelines.multimodal.tower_queue import Encoding, TowerQueue
from beamwright.triton_backend.wire import request_decoding as decoding
from beamwright.triton_backend.wire.model_log import ENSEMBLE
from beamwright.triton_backend.wire.reply import Reply, read_inputs


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with lifecycle.loading(args) as model_config:
            kinds = {key: kind for key, (_, kind) in ENCODER_SETTINGS.items()}
            values = read_parameters(model_config, kinds)
            config = EngineConfig(**{ENCODER_SETTINGS[key][0]: values[key] for key in values})
            # Not at the top: Triton may first import this module in a process that only reads it.
            with lifecycle.importing():
                from beamwright.media.prompts import PromptEncoder
                from beamwright.media.vision import VisionModel

            self._encoder = PromptEncoder(VisionModel(config))
            self._queue = TowerQueue(self._encoder, config.max_queue_size)
            lifecycle.drain_on_sigterm(self._queue.drain)

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            reply = Reply(request)
            reply.is_early_step = reply.entry == ENSEMBLE
            with reply.failing_on_error():
                self._accept(request, reply)

    def finalize(self) -> None:
        self._queue.close()

    def _accept(self, request: Any, reply: Reply) -> None:
        inputs = read_inputs(request)
        if decoding.is_stop(inputs):
            decoding.check_stop_target(request.request_id())
            self._queue.waiting.cancel(request.request_id())
            reply.acknowledge_stop()
            return
        decoding.check_parameters(reply.parameters)
        prompts = read_prompts(inputs, self._encoder)
        encoding = Encoding(prompts, reply)
        if encoding.num_bytes:
            self._queue.put(encoding)
        else:  # Text alone does not wait behind other requests' images.
            encoding.run(self._encoder)
