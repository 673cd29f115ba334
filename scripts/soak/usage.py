"""What the server's processes hold while no request is open."""

from collections.abc import Sequence
from typing import NamedTuple

import psutil

from beamwright.launch.workspace import is_alive
from tests.support.footprint import Footprint
from tests.support.server import Server, wait_until

_IDLE_GAUGES = ('request_type="active"', 'request_type="waiting"', 'kv_cache_block_type="used"')


class Usage(NamedTuple):
    memory_mib: float
    """Resident and private."""
    threads: int
    descriptors: int
    shared_memory_mib: float


ALLOWED_GROWTH = Usage(memory_mib=32, threads=8, descriptors=8, shared_memory_mib=4)
"""After the warm-up. Pools and allocators still grow a little at each new peak of load."""
_OPENAI_POOL_THREADS = 40
"""Starlette's workers: started at a peak of load, up to this many, and ended long after it."""


def idle_usage(server: Server) -> Usage:
    """Raises TimeoutError if a request or a block of the KV cache is never given up."""
    wait_until(lambda: not any(map(server.metric, _IDLE_GAUGES)))
    footprint = Footprint(server.process)
    processes = [psutil.Process(server.process.pid), *footprint.processes]
    memories = [process.memory_info() for process in processes]
    return Usage(
        memory_mib=sum(memory.rss - memory.shared for memory in memories) / 2**20,
        threads=sum(process.num_threads() for process in processes),
        descriptors=sum(process.num_fds() for process in processes),
        shared_memory_mib=sum(region.stat().st_size for region in footprint.regions()) / 2**20,
    )


def leaks(warm: Usage, last: Usage, when: str, *, openai: bool) -> list[str]:
    pool_threads = _OPENAI_POOL_THREADS if openai else 0
    allowances = ALLOWED_GROWTH._replace(threads=ALLOWED_GROWTH.threads + pool_threads)
    return [
        f"{name} grew from {before:.0f} to {after:.0f} {when}."
        for name, before, after, allowed in zip(Usage._fields, warm, last, allowances, strict=True)
        if after - before > allowed
    ]


def strays(footprints: Sequence[Footprint]) -> list[psutil.Process]:
    """Those that once were the launcher's, and live on without it. No usage counts them."""
    earlier = {process for footprint in footprints for process in footprint.processes}
    return list(filter(is_alive, earlier - set(footprints[-1].processes)))
