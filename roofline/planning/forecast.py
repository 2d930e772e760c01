"""What a simulated run says about latency and throughput."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from ..simulation.replica import Totals
from ..workload.traffic import Traffic

Metric = Literal["ttft_ms", "tpot_ms", "queue_ms", "latency_ms"]
Statistic = Literal["mean", "p50", "p95", "p99"]
Limit = Literal["memory bandwidth", "compute", "interconnect", "host", "KV pool", "sequence limit"]

METRIC_NAMES: dict[Metric, str] = {
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "queue_ms": "queue time",
    "latency_ms": "whole-reply time",
}


class Latency(msgspec.Struct, frozen=True):
    """Milliseconds, over requests. `low` and `high` bound the mean."""

    mean: float
    p50: float
    p95: float
    p99: float
    low: float
    high: float


class Throughput(msgspec.Struct, frozen=True):
    mean: float
    low: float
    high: float


class Forecast(msgspec.Struct, frozen=True, kw_only=True):
    """One workload on one fleet. Throughput is the whole fleet's; batch and pool are one replica's, while busy."""

    ttft_ms: Latency
    tpot_ms: Latency
    queue_ms: Latency
    latency_ms: Latency
    output_tok_s: Throughput
    requests_per_s: float
    decode_step_ms: float  # with no prompt sharing the step, at the usual batch and context
    decode_tok_s: float  # what the fleet would give if it ran only such steps
    mean_batch: float
    mean_context: float
    pool_use: float
    peak_pool_use: float
    preemptions_per_request: float
    overloaded: bool  # requests come faster than they are served, so latency grows without end
    limit: Limit
    joules_per_token: float | None  # the GPUs' while busy, for each output token


@dataclass(frozen=True)
class Served:
    """A finished simulation of one replica."""

    traffic: Traffic
    totals: Totals

    @cached_property
    def _columns(self) -> NDArray[np.float64]:
        scored = self.traffic.requests[self.traffic.scored]
        return np.array([(r.sent, r.queued, r.started, r.first_token, r.finished, r.reply) for r in scored]).T

    @cached_property
    def milliseconds(self) -> dict[Metric, NDArray[np.float64]]:
        sent, queued, started, first_token, finished, replies = self._columns
        gaps = ((finished - first_token) / np.maximum(replies - 1, 1))[replies > 1]
        return {
            "ttft_ms": 1e3 * (first_token - sent),
            "tpot_ms": 1e3 * gaps if len(gaps) else np.zeros(1),  # one-token replies have no second token
            "queue_ms": 1e3 * (started - queued),
            "latency_ms": 1e3 * (finished - sent),
        }

    @property
    def mean_reply(self) -> float:
        return float(self._columns[-1].mean())

    @property
    def requests_per_s(self) -> float:
        """Of a steady closed loop, by Little's law; otherwise as a benchmark counts, from first send to last reply."""
        sent, *_, finished, _ = self._columns
        if self.traffic.clients and self.traffic.scored.start:
            return float(self.traffic.clients / (finished - sent).mean())
        return float(len(sent) / (finished.max() - sent.min()))

    def statistic(self, metric: Metric, statistic: Statistic) -> float:
        values = self.milliseconds[metric]
        return float(values.mean() if statistic == "mean" else np.percentile(values, int(statistic[1:])))

    def latency(self, metric: Metric, error: tuple[float, float]) -> Latency:
        mean = self.statistic(metric, "mean")
        p50, p95, p99 = np.percentile(self.milliseconds[metric], (50, 95, 99)).tolist()
        return Latency(mean, p50, p95, p99, mean * error[0], mean * error[1])
