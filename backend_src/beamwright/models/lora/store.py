"""The adapters a request can choose: the server's by name, and those sent before by task id."""

import threading
from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor

from beamwright.engine_config import EngineConfig
from beamwright.errors import InvalidRequestError
from beamwright.models.lora.adapter import Adapter, make_adaptable
from beamwright.models.lora.directory import AdapterDirectory
from beamwright.models.lora.peft_files import read_peft_adapter
from beamwright.models.lora.wire import WireLayout
from beamwright.models.support import failures_as
from beamwright.models.weights.loading import LoadedModel
from beamwright.models.weights.projections import Part
from beamwright.sampling_config import SamplingConfig

_ENTRY_BYTES = 2048
"""About what Python needs for one adapted layer. It bounds the count of very small adapters."""


class AdapterStore:
    def __init__(
        self,
        config: EngineConfig,
        loaded: LoadedModel,
        parts: dict[str, Part],
        device: torch.device,
    ) -> None:
        self.directory = AdapterDirectory(device)
        self._parts = make_adaptable(parts)
        self._layout = WireLayout(self._parts)
        self._has_encoder = loaded.module.config.is_encoder_decoder
        self._sent = _TaskCache(config.lora_cache_bytes)
        self._named = {}
        for name, source in config.loras.items():
            with failures_as(f"Cannot load LoRA adapter {name} from {source}"):
                matrices = read_peft_adapter(str(source))
                local = {loaded.local_name(layer): pair for layer, pair in matrices.items()}
                self._named[name] = Adapter(local, self._parts, self.directory)

    def adapter_for(self, sampling: SamplingConfig) -> Adapter | None:
        """Any thread may call this."""
        task_id, weights, config = (
            sampling.lora_task_id,
            sampling.lora_weights,
            sampling.lora_config,
        )
        if weights is None and config is None:
            if sampling.lora_name is None:
                return None if task_id is None else self._sent.get(task_id)
            if task_id is None:
                return self._by_name(sampling.lora_name)
        if sampling.lora_name is not None:
            raise InvalidRequestError(
                "Give lora_name, or lora_task_id with its lora_weights and lora_config, not both."
            )
        if task_id is None or weights is None or config is None:
            raise InvalidRequestError(
                "To send an adapter, give all of lora_task_id, lora_weights and lora_config."
            )
        if self._has_encoder:
            raise InvalidRequestError(
                "lora_weights cannot tell an encoder's layers from a decoder's. "
                "Start the server with --lora, and give lora_name."
            )
        try:
            adapter = Adapter(self._layout.read(weights, config), self._parts, self.directory)
        except ValueError as error:
            raise InvalidRequestError(
                f"The adapter of lora_task_id {task_id} does not fit the model: {error}"
            ) from error
        return self._sent.put(task_id, adapter)

    def fit(self, matrices: Mapping[str, tuple[Tensor, Tensor]]) -> Adapter:
        return Adapter(matrices, self._parts, self.directory)

    def _by_name(self, name: str) -> Adapter:
        if name not in self._named:
            allowed = ", ".join(self._named)
            raise InvalidRequestError.for_field(
                "lora_name", name, f"one of {allowed}" if allowed else "unset, as none is loaded"
            )
        return self._named[name]


class _TaskCache:
    """Drops the least recently used first. A request that holds an adapter keeps it to its end."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        self._adapters: OrderedDict[int, Adapter] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, task_id: int) -> Adapter:
        with self._lock:
            if task_id not in self._adapters:
                raise InvalidRequestError(
                    f"lora_task_id {task_id} is not in the cache: it was never sent, or has been "
                    "evicted. Send it with lora_weights and lora_config."
                )
            self._adapters.move_to_end(task_id)
            return self._adapters[task_id]

    def put(self, task_id: int, adapter: Adapter) -> Adapter:
        if _cost(adapter) > self._capacity:
            raise InvalidRequestError(
                f"The adapter in lora_weights takes {_cost(adapter)} bytes, "
                f"but lora_cache_bytes is {self._capacity}."
            )
        with self._lock:
            if earlier := self._adapters.pop(task_id, None):
                self._used -= _cost(earlier)
                # Clients that send the weights every time then share one copy.
                adapter = earlier if earlier.digest == adapter.digest else adapter
            self._adapters[task_id] = adapter
            self._used += _cost(adapter)
            while self._used > self._capacity:
                self._used -= _cost(self._adapters.popitem(last=False)[1])
        return adapter


def _cost(adapter: Adapter) -> int:
    return adapter.packed.num_bytes + _ENTRY_BYTES * adapter.num_layers
