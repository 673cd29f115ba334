"""Picks the device, and says what to do about a GPU that is there but cannot be used."""

import os
import re
from pathlib import Path

import torch

from beamwright.errors import ConfigError

_DEVICE_FILES = Path("/dev")
_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_LEAST_DRIVERS = {12: 525, 13: 580}
"""By CUDA's major version."""
_LEAST_CAPABILITY = (8, 0)
_ON_THE_CPU = "start with --device cpu"


def choose_device(name: str) -> torch.device:
    """Left to choose, it takes the CPU only on a machine that shows no NVIDIA GPU."""
    if name == "cpu" or (name == "auto" and not _has_card()):
        return torch.device("cpu")
    card = "cuda:0" if name in ("auto", "cuda") else name
    if card.startswith("cuda") and not torch.backends.cuda.is_built():
        wish = "This machine has an NVIDIA GPU" if name == "auto" else f"device is {name!r}"
        raise ConfigError(
            f"{wish}, but torch {torch.__version__} was built without CUDA. "
            f"Install a CUDA build, or {_ON_THE_CPU}."
        )
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    # With a broken driver, torch counts no card at all.
    if card in cards or (card == "cuda:0" and _has_card()):
        _try_out(torch.device(card))
        return torch.device(card)
    choices = ", ".join(["auto", "cpu", *cards])
    raise ConfigError(f"device is {name!r}, but on this machine must be one of {choices}.")


def device_of_rank(name: str, local_rank: int, local_size: int) -> torch.device:
    """A machine's ranks share its CPU, or take the named card and those after it."""
    if name == "cpu" or (name == "auto" and not _has_card()):
        return torch.device("cpu")
    if not (match := re.fullmatch(r"auto|cuda(?::(\d+))?", name)):
        return choose_device(name)
    first, count = int(match[1] or 0), torch.cuda.device_count()
    if 0 < count < first + local_size:
        raise ConfigError(
            f"tensor_parallel_size puts {local_size} ranks on this machine, from cuda:{first} on, "
            f"but its last GPU is cuda:{count - 1}."
        )
    return choose_device(f"cuda:{first + local_rank}")


def require_kernel_support(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _LEAST_CAPABILITY:
        raise ConfigError(
            f"{device} ({torch.cuda.get_device_name(device)}) has compute capability "
            f"{major}.{minor}, but the GPU kernels need 8.0. Choose another card with --device or "
            f"CUDA_VISIBLE_DEVICES, use this one slowly with --kernels reference, or {_ON_THE_CPU}."
        )


def _has_card() -> bool:
    """Asks the device files too: a torch that cannot use a card may not report it."""
    if torch.cuda.device_count():
        return True
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()[:1] in ("", "-")
    return not is_hidden and any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _try_out(device: torch.device) -> None:
    """Runs a kernel, which also fails if this torch has no code for the card."""
    try:
        torch.ones(1, device=device)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise ConfigError(_explain(device, error)) from error


def _explain(device: torch.device, error: Exception) -> str:
    cuda = int((torch.version.cuda or "0").partition(".")[0])
    text = _DRIVER_FILE.read_text() if _DRIVER_FILE.exists() else ""
    driver = re.search(r"\s(\d{3,})\.[\d.]+\s", text)
    if driver and int(driver[1]) < _LEAST_DRIVERS.get(cuda, 0):
        return (
            f"torch {torch.__version__} is built for CUDA {cuda}, which needs NVIDIA driver "
            f"{_LEAST_DRIVERS[cuda]} or newer, but this machine has {driver[0].strip()}. Update "
            f"the driver, install a torch built for an older CUDA, or {_ON_THE_CPU}."
        )
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return (
        f"torch {torch.__version__} cannot use {device}: {cause}. Check the card with nvidia-smi, "
        f"install a torch that suits it and its driver, or {_ON_THE_CPU}."
    )
