"""What a device offers: the number format that suits it, its threads and its free memory."""

from functools import cache
from pathlib import Path
from typing import Any

import torch

_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
"""Under cgroup v2 and v1: the limit, and where to read the use that cannot be reclaimed."""
_OVERFLOW_IN_FLOAT16 = ("t5", "mt5", "umt5")


def choose_dtype(name: str, device: torch.device, model_config: Any) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.bfloat16 if _cpu_has_bfloat16() else torch.float32
    has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    if model_config.model_type in _OVERFLOW_IN_FLOAT16:
        return torch.bfloat16 if has_bfloat16 else torch.float32
    return torch.bfloat16 if has_bfloat16 and model_config.dtype != torch.float16 else torch.float16


def _cpu_has_bfloat16() -> bool:
    """Emulated bfloat16 is slower than float32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@cache
def share_threads(num_engines: int) -> None:
    """Once a process, whatever it loads later. Full OpenMP teams spin against each other."""
    torch.set_num_threads(max(1, torch.get_num_threads() // num_engines))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return free_host_bytes(Path("/proc/meminfo"), Path("/sys/fs/cgroup"))


def free_host_bytes(meminfo: Path, cgroup: Path) -> int:
    """A container sees the host's memory in /proc, and its own limit only in its cgroup."""
    free = _read_entry(meminfo, "MemAvailable:") * 1024
    for limit_file, stat_file, used in _CGROUP_FILES:
        if (cgroup / limit_file).exists():
            limit = (cgroup / limit_file).read_text().strip()
            if limit != "max":
                free = min(free, int(limit) - _read_entry(cgroup / stat_file, used))
    return max(free, 0)


def _read_entry(path: Path, key: str) -> int:
    words = path.read_text().split() if path.exists() else []
    return int(words[words.index(key) + 1]) if key in words else 0
