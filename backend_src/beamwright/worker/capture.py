"""Capturing work as a CUDA graph, and finding out whether it can be."""

import gc
import warnings
from collections.abc import Callable

import torch

Work = Callable[[], None]


def count_host_syncs(work: Callable[[], object]) -> int:
    """How often torch makes the host wait for the GPU during `work`, on any thread."""
    earlier_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(earlier_mode)
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def record_graph(stream: torch.cuda.Stream, pool: "torch.cuda._POOL_HANDLE", work: Work) -> Work:
    # Compiling, and cuBLAS's set-up for a shape and a stream, must come before the capture.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    # Collecting an earlier engine's graph in the middle of a capture would spoil it.
    gc.disable()
    try:
        # Other threads, such as another engine's, may go on using the GPU meanwhile.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            work()
    finally:
        if was_collecting:
            gc.enable()
    return graph.replay
