"""The adapters a request can choose: the server's by name, and those sent before by task id."""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from beamwright.engine_config import EngineConfig
from beamwright.errors import ConfigError, InvalidRequestError, NotFoundError
from beamwright.lru import LruCache
from beamwright.models.loading import LoadedModel
from beamwright.models.lora.adapter import Adapter, make_adaptable
from beamwright.models.lora.directory import AdapterDirectory
from beamwright.models.lora.lora_dir import LoraDir
from beamwright.models.lora.peft_files import read_peft_adapter
from beamwright.models.lora.wire import WireLayout
from beamwright.models.support import failures_as
from beamwright.models.weights.projections import Part
from beamwright.sampling_config import SamplingConfig

MAX_NAME_LENGTH = 256
MAX_LOADED_ADAPTERS = 1024
_ENTRY_BYTES = 2048
"""About what Python needs for one adapted layer. It bounds the count of very small adapters."""

logger = logging.getLogger(__name__)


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
        self._local_name, self._capacity = loaded.local_name, config.lora_cache_bytes
        self._named: dict[str, Adapter] = {}
        """Replaced whole and never changed, so that readers need no lock."""
        for name, source in config.loras.items():
            with failures_as(f"Cannot load LoRA adapter {name} from {source}"):
                self._named[name] = self._from_peft(read_peft_adapter(str(source)))
        # A float32 file is twice what a 16-bit model keeps of it, and each rank keeps a share.
        most_bytes = 4 * self._capacity
        self._lora_dir = LoraDir(str(config.lora_dir), most_bytes) if config.lora_dir else None
        self._costs: dict[str, int] = {}
        """The bytes of each adapter from `lora_dir`.

        Those given at start-up have their own room.
        """
        self._changing = threading.Lock()

    @property
    def names(self) -> list[str]:
        return list(self._named)

    @contextmanager
    def loading(self, name: str, path: str, inplace: bool) -> Iterator[Adapter]:
        """Reads an adapter, and serves it once the block has ended without an error."""
        lora_dir = self._require_lora_dir()
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            allowed = f"1 to {MAX_NAME_LENGTH} printable characters"
            raise InvalidRequestError.for_field("lora_name", name, allowed)
        with self._changing:
            if name in self._named and not inplace:
                raise InvalidRequestError(
                    f"The adapter {name!r} has already been loaded. Set load_inplace to replace it."
                )
            folder = lora_dir.find(path)
            try:
                with failures_as(f"Cannot load LoRA adapter {name!r} from {path!r}"):
                    adapter = self._from_peft(lora_dir.read(folder))
                    self._check_room(costs := self._costs | {name: _cost(adapter)})
            except ConfigError as error:
                raise InvalidRequestError(str(error)) from error
            yield adapter
            self._serve(self._named | {name: adapter}, costs)
            logger.info(f"Adapter {name} is loaded, with the digest {adapter.digest.hex()[:16]}.")

    def unload(self, name: str) -> None:
        """A request that holds the adapter keeps it to its end."""
        self._require_lora_dir()
        with self._changing:
            if name not in self._named:
                raise NotFoundError(f"The adapter {name[:MAX_NAME_LENGTH]!r} cannot be found.")
            self._serve(_without(self._named, name), _without(self._costs, name))
            logger.info(f"Adapter {name} is unloaded.")

    def adapter_for(self, sampling: SamplingConfig) -> Adapter | None:
        """Safe to call from any thread."""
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
            adapter = self.fit(self._layout.read(weights, config))
        except ValueError as error:
            raise InvalidRequestError(
                f"The adapter of lora_task_id {task_id} does not fit the model: {error}"
            ) from error
        return self._sent.put(task_id, adapter)

    def fit(self, matrices: Mapping[str, tuple[Tensor, Tensor]]) -> Adapter:
        return Adapter(matrices, self._parts, self.directory)

    def _by_name(self, name: str) -> Adapter:
        if name not in (named := self._named):
            allowed = ", ".join(named)
            raise InvalidRequestError.for_field(
                "lora_name", name, f"one of {allowed}" if allowed else "unset, as none is loaded"
            )
        return named[name]

    def _from_peft(self, matrices: Mapping[str, tuple[Tensor, Tensor]]) -> Adapter:
        return self.fit({self._local_name(layer): pair for layer, pair in matrices.items()})

    def _require_lora_dir(self) -> LoraDir:
        if self._lora_dir is None:
            raise InvalidRequestError("Adapters load and unload only with a lora_dir.")
        return self._lora_dir

    def _check_room(self, costs: Mapping[str, int]) -> None:
        if len(costs) > MAX_LOADED_ADAPTERS:
            raise ValueError(f"{MAX_LOADED_ADAPTERS} are loaded, which is the limit.")
        if (total := sum(costs.values())) > self._capacity:
            raise ValueError(
                f"the loaded adapters would take {total} bytes with it, "
                f"but lora_cache_bytes is {self._capacity}."
            )

    def _serve(self, named: dict[str, Adapter], costs: dict[str, int]) -> None:
        self._named, self._costs = named, costs
        self._sent.reserve(sum(costs.values()))


class _TaskCache:
    """Drops the least recently used first. A request that holds an adapter keeps it to its end."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._reserved = capacity, 0
        self._adapters: LruCache[int, Adapter] = LruCache(capacity)
        self._lock = threading.Lock()

    def get(self, task_id: int) -> Adapter:
        with self._lock:
            if (adapter := self._adapters.get(task_id)) is None:
                raise InvalidRequestError(
                    f"lora_task_id {task_id} is not in the cache: it was never sent, or has been "
                    "evicted. Send it with lora_weights and lora_config."
                )
            return adapter

    def put(self, task_id: int, adapter: Adapter) -> Adapter:
        if _cost(adapter) > self._capacity - self._reserved:
            taken = f", of which loaded adapters take {self._reserved}" if self._reserved else ""
            raise InvalidRequestError(
                f"The adapter in lora_weights takes {_cost(adapter)} bytes, "
                f"but lora_cache_bytes is {self._capacity}{taken}."
            )
        with self._lock:
            if earlier := self._adapters.get(task_id):
                # Clients that send the weights every time then share one copy.
                adapter = earlier if earlier.digest == adapter.digest else adapter
            self._adapters.put(task_id, adapter, _cost(adapter))
        return adapter

    def reserve(self, num_bytes: int) -> None:
        with self._lock:
            self._reserved = num_bytes
            self._adapters.resize(self._capacity - num_bytes)


def _without(values: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != name}


def _cost(adapter: Adapter) -> int:
    return adapter.packed.num_bytes + _ENTRY_BYTES * adapter.num_layers
