"""`tensorrt_llm`: owns an engine, and takes token ids."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from beamwright.errors import BeamwrightError
from beamwright.logits_limit import check_logits_size
from beamwright.request import Request
from beamwright.triton_backend import lifecycle
from beamwright.triton_backend.adapters.listener import AdapterListener
from beamwright.triton_backend.config.parameters import read_engine_config
from beamwright.triton_backend.core.dispatcher import Dispatcher
from beamwright.triton_backend.core.metrics import Metrics
from beamwright.triton_backend.core.request import CoreRequest, Delivery
from beamwright.triton_backend.core.siblings import Siblings, count_instances
from beamwright.triton_backend.wire import phases
from beamwright.triton_backend.wire import request_decoding as decoding
from beamwright.triton_backend.wire.model_log import ModelLog
from beamwright.triton_backend.wire.reply import Reply, declared_outputs, read_inputs


class TritonPythonModel:
    def initialize(self, args: Mapping[str, str]) -> None:
        with lifecycle.loading(args) as model_config:
            config = read_engine_config(model_config)
            if args["model_instance_kind"] == "GPU" and config.device in ("auto", "cuda"):
                config = replace(config, device=f"cuda:{args['model_instance_device_id']}")
            # Not at the top: Triton first imports this module in a process that only reads it.
            with lifecycle.importing():
                from beamwright.engine.engine import Engine

            self._engine = Engine(config)
            ModelLog.lines.show_notices()
            self._adapter_listener = (
                AdapterListener(args["model_name"], self._engine) if config.lora_dir else None
            )
            self._delivery = _delivery_of(model_config)
            self._outputs = declared_outputs(model_config)
            num_instances = count_instances(model_config)
            self._metrics = Metrics(_metric_labels(args, num_instances))
            self._metrics.report(self._engine.stats(), time.monotonic())
            self._dispatcher = Dispatcher(self._engine, self._metrics)
            cancel = self._dispatcher.requests.cancel
            self._siblings = (
                Siblings(args["model_name"], num_instances, cancel) if num_instances > 1 else None
            )
            lifecycle.drain_on_sigterm(self._dispatcher.drain)

    def execute(self, requests: Sequence[Any]) -> None:
        for request in requests:
            reply = Reply(request, self._outputs)
            with reply.failing_on_error():
                try:
                    self._accept(request, reply)
                except BeamwrightError as error:
                    self._metrics.count_refusal(error)
                    raise

    def finalize(self) -> None:
        if self._siblings:
            self._siblings.close()
        if self._adapter_listener:
            self._adapter_listener.close()
        self._dispatcher.close()
        self._metrics.close()

    def _accept(self, request: Any, reply: Reply) -> None:
        inputs = read_inputs(request)
        if decoding.is_stop(inputs):
            self._stop(request.request_id())
            reply.acknowledge_stop()
            return
        decoding.check_parameters(reply.parameters.keys() - {phases.REQUEST_TYPE})
        rows = decoding.decode_requests(inputs, reply.deadline.seconds_left())
        rows = phases.assign(rows, inputs, reply.parameters, reply.wanted)
        delivery = self._delivery
        if delivery is Delivery.DECOUPLED and reply.parameters.get(decoding.CALLER_IS_UNARY):
            delivery = Delivery.ONE_ROW
        self._check_logits_size(rows, is_padded=delivery is Delivery.ALL_ROWS)
        self._dispatcher.start(CoreRequest(self._engine, rows, reply, delivery))

    def _check_logits_size(self, rows: Sequence[Request], is_padded: bool) -> None:
        """The engine sees one row at a time."""
        if len(rows) > 1:
            limits, fill = self._engine.limits, self._engine.defaults.fill
            asked = [(len(row.prompt_token_ids), fill(row.sampling)) for row in rows]
            check_logits_size(asked, limits.vocab_size, limits.max_seq_len, is_padded)

    def _stop(self, request_id: str) -> None:
        decoding.check_stop_target(request_id)
        self._dispatcher.requests.cancel(request_id)
        if self._siblings:
            self._siblings.announce_stop(request_id)


def _delivery_of(model_config: Mapping[str, Any]) -> Delivery:
    if model_config.get("model_transaction_policy", {}).get("decoupled"):
        return Delivery.DECOUPLED
    dims = {output["name"]: output["dims"] for output in model_config["output"]}
    return Delivery.ALL_ROWS if len(dims.get("text_output", ())) == 2 else Delivery.ONE_ROW


def _metric_labels(args: Mapping[str, str], num_instances: int) -> dict[str, str]:
    labels = {"model": args["model_name"], "version": args["model_version"]}
    if num_instances > 1:
        labels["engine"] = f"{args['model_instance_name']}:{args['model_instance_device_id']}"
    return labels
