"""The range of each of a forecast's means, as ratios to it."""

from collections.abc import Sequence
from typing import NamedTuple

from ...catalog.overheads import Ratios, datasheet_error
from ..workload.metrics import METRIC_NAMES, Metric, Metrics


class Ranges(NamedTuple):
    latencies: dict[Metric, Ratios]
    throughput: Ratios  # of a closed loop, or of the rate that would saturate an open one


def simulated_ranges(usual: Metrics, ends: Sequence[Metrics], capacities: Sequence[float]) -> Ranges:
    """The ranges from a faster and a slower server's runs of the same traffic. `capacities` are ratios already.

    Either end may give either bound, since slower steps can space requests out and so shorten a wait.
    """

    def ratios(metric: Metric) -> Ratios:
        mean = usual.statistic(metric, "mean")
        return _around_one([each.statistic(metric, "mean") / mean for each in ends] if mean else [])

    speeds = capacities or [each.requests_per_s / usual.requests_per_s for each in ends]
    return Ranges({metric: ratios(metric) for metric in METRIC_NAMES}, _around_one(speeds))


def datasheet_ranges(ceiling: Metrics) -> Ranges:
    """How far real servers fall short of a ceiling. A whole reply weighs TTFT and TPOT by their shares of it."""
    error, share = datasheet_error(), ceiling.statistic("ttft_ms", "mean") / ceiling.statistic("latency_ms", "mean")
    reply = 1.0, share * error.ttft[1] + (1 - share) * error.tpot[1]
    return Ranges(
        {
            "ttft_ms": error.ttft,
            "tpot_ms": error.tpot,
            "itl_ms": error.tpot,
            "queue_ms": error.ttft,
            "latency_ms": reply,
        },
        error.throughput,
    )


def _around_one(ratios: Sequence[float]) -> Ratios:
    return min([1.0, *ratios]), max([1.0, *ratios])
