"""The engine's figures on Triton's metrics port. docs/metrics.md lists them."""

import threading
from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as pb_utils

from beamwright.errors import InvalidRequestError, OverloadedError
from beamwright.outputs import EngineStats, RequestMetrics

REPORT_SECONDS = 0.25
"""Metrics are reported in batches: each changed value costs a call to Triton with the GIL held."""

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_REQUESTS = "nv_trt_llm_request_metrics"
_BLOCKS = "nv_trt_llm_kv_cache_block_metrics"
_TOKENS = "beamwright_tokens_total"
_PREEMPTIONS = "beamwright_preemptions_total"
_RETRIES = "beamwright_retried_batches_total"
_REFUSALS = "beamwright_refusals_total"
_QUEUE_TIME = "beamwright_queue_time_seconds"
_FIRST_TOKEN = "beamwright_time_to_first_token_seconds"
_BETWEEN_TOKENS = "beamwright_time_between_tokens_seconds"
_FAMILIES = {
    _REQUESTS: ("GAUGE", "request_type", "Requests in the engine"),
    _BLOCKS: ("GAUGE", "kv_cache_block_type", "Blocks of the KV cache"),
    _TOKENS: ("COUNTER", "token_type", "Tokens of prompts and generated tokens"),
    _PREEMPTIONS: ("COUNTER", None, "Times a request gave up its KV cache blocks"),
    _RETRIES: ("COUNTER", None, "Steps that failed, and whose requests were then run one by one"),
    _REFUSALS: ("COUNTER", "reason", "Requests that the core did not accept"),
    _QUEUE_TIME: ("HISTOGRAM", None, "From a request's arrival to its first step"),
    _FIRST_TOKEN: ("HISTOGRAM", None, "From a request's arrival to its first token"),
    _BETWEEN_TOKENS: ("HISTOGRAM", None, "A request's mean time from one token to the next"),
}
_REASONS: dict[type, str] = {InvalidRequestError: "invalid", OverloadedError: "overloaded"}
_OTHER_REASON = "unavailable"


class Metrics:
    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels = labels
        self._families = {
            name: pb_utils.MetricFamily(
                name=name, description=description, kind=getattr(pb_utils.MetricFamily, kind)
            )
            for name, (kind, _, description) in _FAMILIES.items()
        }
        self._series: dict[tuple[str, str], Any] = {}
        self._reported: dict[tuple[str, str], float] = {}
        self._reported_at = -float("inf")
        # Two threads that change one series at once crash Triton.
        self._lock = threading.Lock()
        for name in (_QUEUE_TIME, _FIRST_TOKEN, _BETWEEN_TOKENS):
            self._metric(name)
        for reason in (*_REASONS.values(), _OTHER_REASON):
            self._metric(_REFUSALS, reason)

    def report(self, stats: EngineStats, now: float) -> None:
        if now - self._reported_at < REPORT_SECONDS:
            return
        self._reported_at = now
        for key, value in _levels(stats).items():
            if value != self._reported.get(key):
                self._change("set", value, *key)
            self._reported[key] = value
        for key, total in _totals(stats).items():
            if total != self._reported.get(key):
                self._change("increment", total - self._reported.get(key, 0), *key)
            self._reported[key] = total

    def observe(self, times: RequestMetrics) -> None:
        """Called once for each request that ends with a result."""
        if times.first_scheduled_time_ns:
            self._observe(_QUEUE_TIME, times.first_scheduled_time_ns - times.arrival_time_ns)
        if times.first_token_time_ns:
            self._observe(_FIRST_TOKEN, times.first_token_time_ns - times.arrival_time_ns)
        if times.num_steps > 1:
            elapsed = times.last_token_time_ns - times.first_token_time_ns
            self._observe(_BETWEEN_TOKENS, elapsed / (times.num_steps - 1))

    def count_refusal(self, error: Exception) -> None:
        self._change("increment", 1, _REFUSALS, _REASONS.get(type(error), _OTHER_REASON))

    def close(self) -> None:
        """Triton wants each series deleted before its family."""
        self._series.clear()
        self._families.clear()

    def _observe(self, name: str, nanoseconds: float) -> None:
        self._change("observe", nanoseconds / 1e9, name)

    def _change(self, method: str, value: float, name: str, variety: str = "") -> None:
        with self._lock:
            getattr(self._metric(name, variety), method)(value)

    def _metric(self, name: str, variety: str = "") -> Any:
        if (name, variety) not in self._series:
            kind, label, _ = _FAMILIES[name]
            labels = {**self._labels, label: variety} if label else dict(self._labels)
            options = {"buckets": list(map(float, _BUCKETS))} if kind == "HISTOGRAM" else {}
            self._series[name, variety] = self._families[name].Metric(labels=labels, **options)
        return self._series[name, variety]


def _levels(stats: EngineStats) -> dict[tuple[str, str], float]:
    used = stats.total_blocks - stats.free_blocks
    return {
        (_REQUESTS, "active"): stats.active_requests,
        (_REQUESTS, "max"): stats.max_batch_size,
        (_REQUESTS, "scheduled"): stats.scheduled_requests,
        (_REQUESTS, "context"): stats.context_requests,
        (_REQUESTS, "waiting"): stats.waiting_requests,
        (_BLOCKS, "max"): stats.total_blocks,
        (_BLOCKS, "free"): stats.free_blocks,
        (_BLOCKS, "used"): used,
        (_BLOCKS, "tokens_per"): stats.tokens_per_block,
        (_BLOCKS, "fraction"): used / stats.total_blocks,
        (_BLOCKS, "reused"): stats.reused_blocks,
    }


def _totals(stats: EngineStats) -> dict[tuple[str, str], float]:
    return {
        (_TOKENS, "prompt"): stats.prompt_tokens,
        (_TOKENS, "generated"): stats.generated_tokens,
        (_PREEMPTIONS, ""): stats.preemptions,
        (_RETRIES, ""): stats.retried_batches,
    }
