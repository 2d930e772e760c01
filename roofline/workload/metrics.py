"""Latency and throughput, from the times that a simulation noted on its requests."""

from functools import cached_property
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from .arrivals import Traffic
from .request import Request

Metric = Literal["ttft_ms", "tpot_ms", "itl_ms", "queue_ms", "latency_ms"]
Statistic = Literal["mean", "p50", "p95", "p99"]

METRIC_NAMES: dict[Metric, str] = {
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "itl_ms": "gap between tokens",
    "queue_ms": "queue time",
    "latency_ms": "whole-reply time",
}

_STRETCHES = 6
_MOST_GAPS = 20_000  # that stand for all those of a sample


class Latency(msgspec.Struct, frozen=True):
    """Statistics of one latency over requests, in milliseconds. `low` and `high` are the mean's error range."""

    mean: float
    p50: float
    p95: float
    p99: float
    low: float
    high: float

    def at_most(self, other: "Latency") -> "Latency":
        mean, p50, p95, p99 = map(min, msgspec.structs.astuple(self)[:4], msgspec.structs.astuple(other)[:4])
        return Latency(mean, p50, p95, p99, min(self.low, mean), self.high)


class Throughput(msgspec.Struct, frozen=True):
    mean: float
    low: float
    high: float


class Metrics:
    """Latency and throughput of the scored requests in one or more simulated samples of traffic."""

    def __init__(self, *samples: Traffic) -> None:
        self.samples, self.clients = samples, samples[0].clients
        self.requests = [request for sample in samples for request in sample.requests[sample.scored]]

    @cached_property
    def _columns(self) -> NDArray[np.float64]:
        rows = [(r.sent, r.queued, r.started, r.first_token, r.finished, r.output_len) for r in self.requests]
        return np.array(rows).T

    @cached_property
    def _of_requests(self) -> dict[Metric, NDArray[np.float64]]:
        sent, queued, started, first_token, finished, replies = self._columns
        gaps = ((finished - first_token) / np.maximum(replies - 1, 1))[replies > 1]
        return {
            "ttft_ms": 1e3 * (first_token - sent),
            "tpot_ms": 1e3 * gaps if len(gaps) else np.zeros(1),  # one-token replies have no second token
            "queue_ms": 1e3 * (started - queued),
            "latency_ms": 1e3 * (finished - sent),
        }

    @cached_property
    def _gaps(self) -> NDArray[np.float64]:
        return np.concatenate([_gap_milliseconds(sample) for sample in self.samples])

    def milliseconds(self, metric: Metric) -> NDArray[np.float64]:
        """A value for each request, in order. The gap between tokens has one for each token, evenly thinned."""
        return self._gaps if metric == "itl_ms" else self._of_requests[metric]

    @property
    def mean_reply(self) -> float:
        return float(self._columns[-1].mean())

    @property
    def requests_per_s(self) -> float:
        """Throughput: by Little's law in a steady closed loop, and otherwise from first send to last reply."""
        sent, *_, finished, _ = self._columns
        if self.clients and self.samples[0].scored.start:
            pauses = sum(request.pause for request in self.requests)
            return float(self.clients * len(sent) / ((finished - sent).sum() + pauses))
        return float(len(sent) / (finished.max() - sent.min()))

    @property
    def cache_hit_share(self) -> float:
        return sum(request.cached for request in self.requests) / sum(request.input_len for request in self.requests)

    def statistic(self, metric: Metric, statistic: Statistic) -> float:
        return _statistic(self.milliseconds(metric), statistic)

    def standard_error(self, metric: Metric, statistic: Statistic) -> float:
        """The standard error over stretches of the run, since requests that share a batch are not independent."""
        values = self.milliseconds(metric)
        if len(values) < 2 * _STRETCHES:
            return 0.0
        stretches = [_statistic(stretch, statistic) for stretch in np.array_split(values, _STRETCHES)]
        return float(np.std(stretches, ddof=1) / np.sqrt(_STRETCHES))

    def latency(self, metric: Metric, error: tuple[float, float]) -> Latency:
        mean = self.statistic(metric, "mean")
        p50, p95, p99 = _percentiles(self.milliseconds(metric), 50, 95, 99)
        return Latency(mean, p50, p95, p99, mean * error[0], mean * error[1])


def _gap_milliseconds(sample: Traffic) -> NDArray[np.float64]:
    """The gaps from the sending of the first scored request to the end of the last."""
    scored, (times, seconds, counts) = sample.requests[sample.scored], np.array(sample.gaps).reshape(-1, 3).T
    within = (times >= min(each.sent for each in scored)) & (times <= max(each.finished for each in scored))
    if not (tokens := np.cumsum(counts * within)).any():
        return np.zeros(1)
    kept = min(int(tokens[-1]), _MOST_GAPS)
    return np.asarray(1e3 * seconds[np.searchsorted(tokens, (np.arange(kept) + 0.5) * tokens[-1] / kept)])


def milliseconds_of(request: Request, metric: Metric) -> float:
    """One request's latency, as `Metrics.milliseconds` computes it for all."""
    if metric == "tpot_ms":
        return 1e3 * (request.finished - request.first_token) / max(request.output_len - 1, 1)
    if metric == "queue_ms":
        return 1e3 * (request.started - request.queued)
    return 1e3 * ((request.first_token if metric == "ttft_ms" else request.finished) - request.sent)


def _statistic(values: NDArray[np.float64], statistic: Statistic) -> float:
    return float(values.mean() if statistic == "mean" else _percentiles(values, int(statistic[1:]))[0])


def _percentiles(values: NDArray[np.float64], *percents: int) -> list[float]:
    """The result of `numpy.percentile`, without its slow import of masked arrays."""
    places = [(len(values) - 1) * percent / 100 for percent in percents]
    found: list[float] = np.interp(places, np.arange(len(values)), np.sort(values)).tolist()
    return found
