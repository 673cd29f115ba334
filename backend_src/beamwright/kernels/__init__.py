"""Three interchangeable kernel sets: plain torch, tuned CPU and Triton GPU."""

from importlib import import_module

import torch

from beamwright.kernels.interface import Kernels


def load_kernels(device: torch.device, choice: str = "auto") -> Kernels:
    """The device picks the set. Each is imported on first use, with the compiler it needs."""
    tuned = {"cpu": "cpu", "cuda": "gpu"} if choice == "auto" else {}
    return import_module(f"{__name__}.{tuned.get(device.type, 'reference')}")
