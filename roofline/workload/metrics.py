"""Latency and throughput, from the times that a simulation noted on its requests."""

from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from .request import Request
from .traffic import Traffic

Metric = Literal["ttft_ms", "tpot_ms", "queue_ms", "latency_ms"]
Statistic = Literal["mean", "p50", "p95", "p99"]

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


class Metrics:
    """Of traffic that has been served."""

    def __init__(self, traffic: Traffic) -> None:
        self.traffic = traffic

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
        return float(values.mean() if statistic == "mean" else _percentiles(values, int(statistic[1:]))[0])

    def latency(self, metric: Metric, error: tuple[float, float]) -> Latency:
        mean = self.statistic(metric, "mean")
        p50, p95, p99 = _percentiles(self.milliseconds[metric], 50, 95, 99)
        return Latency(mean, p50, p95, p99, mean * error[0], mean * error[1])


def milliseconds_of(request: Request, metric: Metric) -> float:
    """One request's part in `Metrics.milliseconds`."""
    if metric == "tpot_ms":
        return 1e3 * (request.finished - request.first_token) / max(request.reply - 1, 1)
    if metric == "queue_ms":
        return 1e3 * (request.started - request.queued)
    return 1e3 * ((request.first_token if metric == "ttft_ms" else request.finished) - request.sent)


def _percentiles(values: NDArray[np.float64], *percents: int) -> list[float]:
    """As `numpy.percentile`, which would load numpy's masked arrays."""
    places = [(len(values) - 1) * percent / 100 for percent in percents]
    found: list[float] = np.interp(places, np.arange(len(values)), np.sort(values)).tolist()
    return found
