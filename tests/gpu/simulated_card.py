"""Two pretend CUDA devices, on which the GPU path's host code runs where there is no card.

Tensors stay in host memory and only claim a device. The pretence keeps the rules that such code
can break: devices do not mix, some calls wait for the device, a copy to the host lands only after
a wait, and a graph replays its calls with the arguments that it captured. It knows nothing of
speed, memory, streams or races.
"""

import threading
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from functools import wraps
from types import SimpleNamespace
from uuid import uuid4

import pytest
import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import GridExecutor

from beamwright.engine.engine import Engine
from beamwright.kernels import gpu, reference

_WAITING_CALLS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
_ANY_DEVICES = {"_has_compatible_shallow_copy_type", "data", "view_as", "expand_as"}
_FREE_BYTES = 2**28
_RUN = uuid4()


class _State(threading.local):
    current_device = 0
    capture = None

    def __init__(self):
        self.pending_copies = []


_state = _State()
_debug = SimpleNamespace(sync_mode=0)


def _card_of(tensor):
    return getattr(tensor.untyped_storage(), "card", None)


def _tensors_in(values):
    """torch's `tree_leaves` would take half of a simulated step's time."""
    if isinstance(values, dict):
        return _tensors_in(list(values.values()))
    if isinstance(values, list | tuple):
        return [tensor for each in values for tensor in _tensors_in(each)]
    return [values] if isinstance(values, torch.Tensor) else []


def _placed(result, card):
    for tensor in _tensors_in(result):
        tensor.untyped_storage().card = card
    return result


def _pinned(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def _as_card(device):
    device = torch.device(device or "cpu")
    index = _state.current_device if device.index is None else device.index
    return torch.device("cuda", index) if device.type == "cuda" else None


def _wait():
    if _state.capture is not None:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    if _debug.sync_mode:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=4)
    while _state.pending_copies:
        target, values = _state.pending_copies.pop()
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            target.copy_(values)


def _run_on(card, function, arguments, options):
    result = _placed(function(*arguments, **options), card)
    if _state.capture is not None:
        _state.capture.append((function, arguments, options, result))
    return result


def _only_card(name, tensors):
    """As in torch, a scalar on the host goes with any device."""
    cards = {_card_of(each) for each in tensors if each.ndim or _card_of(each)}
    if len(cards) > 1:
        raise RuntimeError(f"Expected all tensors of {name} on one device, but found {cards}.")
    return next(iter(cards), None)


def _cross_over(source, non_blocking):
    if not (non_blocking and getattr(source.untyped_storage(), "is_page_locked", False)):
        _wait()


def _move(tensor, *arguments, copy=False, **options):
    source = _card_of(tensor)
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
    is_like = arguments and isinstance(arguments[0], torch.Tensor)
    target = _card_of(arguments[0]) if is_like else _as_card(device) if device else source
    conversion = {"dtype": dtype or tensor.dtype, "copy": copy or source != target}
    if source == target:
        return _run_on(target, torch.Tensor.to, (tensor,), conversion)
    moved = _placed(tensor.to(**conversion), target)
    if target is None and non_blocking and _state.capture is None:
        _state.pending_copies.append((moved, moved.clone()))
        return moved.fill_(torch.nan if moved.is_floating_point() else -99)
    _cross_over(tensor, non_blocking)
    return moved


def _index(function, tensor, key, *value):
    card = _card_of(tensor)
    parts = key if isinstance(key, tuple) else (key,)
    indices = [each for each in parts if isinstance(each, torch.Tensor)]
    if any(_card_of(each) not in (None, card) for each in indices):
        raise RuntimeError("Indices should be on the host, or on the indexed tensor's device.")
    from_host = any(isinstance(each, list) for each in parts) or any(
        _card_of(each) != card for each in (*indices, *_tensors_in(value))
    )
    is_masked = any(each.dtype == torch.bool for each in indices)
    stores_number = value and not _tensors_in(value) and tensor[key].ndim == 0
    if from_host or (card and (is_masked or stores_number)):
        _wait()
    return _run_on(card, function, (tensor, key, *value), {})


def _unrounded_product(left, right):
    return left.float() @ right.float()


class _Devices(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__ if hasattr(function.__self__, "__name__") else name
        if name in _ANY_DEVICES:
            return function(*arguments, **options)
        if name in ("to", "cpu") and not arguments[0].is_meta:
            return _move(*arguments, *(["cpu"] if name == "cpu" else []), **options)
        if name in ("__getitem__", "__setitem__"):
            return _index(function, *arguments)
        if name == "pin_memory":
            return _pinned(arguments[0].clone())
        if options.pop("pin_memory", False):
            return _pinned(function(*arguments, **options))
        if name == "copy_" and _card_of(arguments[0]) != _card_of(arguments[1]):
            _cross_over(arguments[1], options.get("non_blocking"))
            return function(*arguments, **options)
        if options.get("device") is not None:
            if card := _as_card(options["device"]):
                if name in ("tensor", "as_tensor"):
                    _wait()
                return _run_on(card, function, arguments, {**options, "device": "cpu"})
            return function(*arguments, **options)
        card = _only_card(name, _tensors_in((arguments, options)))
        if card is None:
            return function(*arguments, **options)
        if name in ("device", "is_cuda", "is_cpu"):
            return {"device": card, "is_cuda": True, "is_cpu": False}[name]
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {card} device type tensor to numpy.")
        if name == "mm" and options.pop("out_dtype", None):
            return _run_on(card, _unrounded_product, arguments, options)
        if name in _WAITING_CALLS or (name == "where" and len(arguments) == 1):
            _wait()
        return _run_on(card, function, arguments, options)


def _fields_of(value):
    return [getattr(value, each.name) for each in fields(value)]


def _as_device_code(function, is_launch):
    """A kernel: it sees plain memory, and a graph records it as one call."""

    def run(*arguments, **options):
        with torch._C.DisableTorchFunction():
            parts = [_fields_of(each) if is_dataclass(each) else each for each in arguments]
            card = _only_card(function.__name__, _tensors_in(parts))
            assert card is not None, "A kernel was given host memory."
            assert not is_launch or card.index == _state.current_device, "Another card is current."
            return _run_on(card, function, arguments, options)

    return run


class _Graph:
    def replay(self):
        with torch._C.DisableTorchFunction():
            for function, arguments, options, captured in self.calls:
                result = function(*arguments, **options)
                for old, new in zip(_tensors_in(captured), _tensors_in(result), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def _setting(name, value):
    earlier = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, earlier)


def _capturing(graph, **_):
    graph.calls = []
    return _setting("capture", graph.calls)


def _stream(device=None):
    return SimpleNamespace(synchronize=_wait, wait_stream=lambda other: None)


def _event():
    """It is never seen to be done, so the host always runs as far ahead as it may."""
    return SimpleNamespace(record=lambda stream: None, query=lambda: False, synchronize=_wait)


_CUDA = {
    "Event": _event,
    "device_count": lambda: 2,
    "device": lambda device: _setting("current_device", _as_card(device).index),
    "device_of": lambda tensor: _setting("current_device", tensor.device.index),
    "get_device_capability": lambda device: (9, 0),
    "get_device_name": lambda device: "simulated card",
    "get_device_properties": lambda device: SimpleNamespace(
        uuid=f"{_RUN}-{device.index}",
        major=9,
        minor=0,
        memory_clock_rate=2e6,
        memory_bus_width=5120,
    ),
    "reset_peak_memory_stats": lambda device: None,
    "memory_reserved": lambda device: 0,
    "max_memory_reserved": lambda device: 0,
    "is_current_stream_capturing": lambda: _state.capture is not None,
    "mem_get_info": lambda device: (_FREE_BYTES, _FREE_BYTES),
    "get_sync_debug_mode": lambda: _debug.sync_mode,
    "set_sync_debug_mode": lambda mode: setattr(_debug, "sync_mode", mode),
    "current_stream": _stream,
    "Stream": _stream,
    "stream": lambda stream: nullcontext(),
    "graph_pool_handle": lambda: None,
    "CUDAGraph": _Graph,
    "graph": _capturing,
}


@contextmanager
def simulated_cards():
    """In Triton's interpreter the GPU kernels run. Elsewhere the reference stands in, for speed."""
    serve = Engine._run

    @wraps(serve)
    def serve_with_cards(*arguments):
        with _Devices():
            serve(*arguments)

    with pytest.MonkeyPatch.context() as patches, _Devices():
        for name, stand_in in _CUDA.items():
            patches.setattr(torch.cuda, name, stand_in)
        patches.setattr(torch.backends.cuda, "is_built", lambda: True)
        patches.setattr(Engine, "_run", serve_with_cards)
        if triton.knobs.runtime.interpret:
            launch = _as_device_code(GridExecutor.__call__, is_launch=True)
            patches.setattr(GridExecutor, "__call__", launch)
        else:
            for name in set(gpu.__all__) - {"prepare_linear"}:
                kernel = _as_device_code(getattr(reference, name), is_launch=False)
                patches.setattr(gpu, name, kernel)
            patches.setattr(gpu.quantized, "quantized_product", gpu.quantized_product)
        yield
