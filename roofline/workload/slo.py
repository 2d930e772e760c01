"""Latency targets, and whether served traffic meets them."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, get_args

import msgspec

from ..options import Choice, Milliseconds, Options
from .metrics import METRIC_NAMES, Metric, Metrics, Statistic, milliseconds_of
from .request import Request

_ROOM_ABOVE_IDLE = 1.05
_CLEAR_BY = 3.0  # standard errors


class Miss(msgspec.Struct, frozen=True):
    metric: Metric
    statistic: Statistic
    target_ms: float
    forecast_ms: float

    @property
    def name(self) -> str:
        return f"{self.statistic} {METRIC_NAMES[self.metric]}"

    def __str__(self) -> str:
        return f"{self.name} is {self.forecast_ms:,.1f} ms against a target of {self.target_ms:,.10g} ms"

    @property
    def nearest_workable_ms(self) -> float:
        """A round target with a little room above the forecast."""
        roomy = _ROOM_ABOVE_IDLE * self.forecast_ms
        digit = 10.0 ** (math.floor(math.log10(roomy)) - 1)
        return math.ceil(roomy / digit) * digit


def _target(flag: str, what: str) -> Milliseconds:
    return Milliseconds(flag, help=f"Target for {what}: 500, 500ms or 2s.")


class Targets(Options, frozen=True, kw_only=True):
    ttft_ms: Annotated[float | None, _target("--ttft-slo", "time to first token")] = None
    tpot_ms: Annotated[float | None, _target("--tpot-slo", "time per output token")] = None
    itl_ms: Annotated[float | None, _target("--itl-slo", "the gap between two tokens of a reply")] = None
    latency_ms: Annotated[float | None, _target("--latency-slo", "the whole reply")] = None
    queue_ms: Annotated[float | None, _target("--queue-slo", "time in the queue")] = None
    statistic: Annotated[
        Statistic,
        Choice(
            "--slo-percentile",
            among=get_args(Statistic),
            spellings={"50": "p50", "95": "p95", "99": "p99"},
            help="The statistic that must meet the latency targets; p95 by default.",
        ),
    ] = "p95"

    @property
    def limits(self) -> dict[Metric, float]:
        return {metric: limit for metric in METRIC_NAMES if (limit := getattr(self, metric))}

    def misses(self, served: Metrics) -> list[Miss]:
        return [
            Miss(metric, self.statistic, limit, value)
            for metric, limit in self.limits.items()
            if (value := served.statistic(metric, self.statistic)) > limit
        ]

    def scaled(self, factor: float) -> "Targets":
        return msgspec.structs.replace(self, **{metric: factor * limit for metric, limit in self.limits.items()})

    def is_close(self, served: Metrics) -> bool:
        """Whether the result is within the simulation's noise of meeting or missing the targets."""
        statistic = self.statistic
        margins = [
            (limit - served.statistic(metric, statistic), _CLEAR_BY * served.standard_error(metric, statistic))
            for metric, limit in self.limits.items()
        ]
        return all(margin >= -noise for margin, noise in margins) and any(margin < noise for margin, noise in margins)

    def watch(self, requests: Sequence[Request]) -> Callable[[Request], bool]:
        """A callback for each request that ends. It returns True once a target is missed, however fast the rest are."""
        limits = {metric: limit for metric, limit in self.limits.items() if metric != "itl_ms"}  # which no request has
        is_mean = self.statistic == "mean"
        slack: dict[Metric, float] = {}  # milliseconds in all for a mean; slow requests for a percentile
        for metric, limit in limits.items():
            count = sum(request.output_len > 1 for request in requests) if metric == "tpot_ms" else len(requests)
            slack[metric] = count * limit if is_mean else count - int((count - 1) * int(self.statistic[1:]) / 100)

        def is_lost(request: Request) -> bool:
            for metric, limit in limits.items():
                value = milliseconds_of(request, metric)
                slack[metric] -= value if is_mean else value > limit
                if slack[metric] < 0:
                    return True
            return False

        return is_lost
