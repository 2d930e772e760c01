"""What the user asks of a fleet: latency targets, room to spare, and prices."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import msgspec

from ...catalog.dtypes import Dtype
from ...catalog.errors import InputError
from ..options import MAX_MILLISECONDS, MAX_PRICE, MAX_REPLICAS, check_bounds
from ..parallel.sharding import GPUS_PER_HOST
from .forecast import METRIC_NAMES, Metric, Served, Statistic

Objective = Literal["gpus", "cost"]


class Miss(msgspec.Struct, frozen=True):
    metric: Metric
    statistic: Statistic
    target_ms: float
    forecast_ms: float

    def __str__(self) -> str:
        name = f"{self.statistic} {METRIC_NAMES[self.metric]}"
        return f"{name} is {self.forecast_ms:,.1f} ms against a target of {self.target_ms:,.10g} ms"


class Targets(msgspec.Struct, frozen=True, kw_only=True):
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    latency_ms: float | None = None
    queue_ms: float | None = None
    statistic: Statistic = "p95"

    def __post_init__(self) -> None:
        check_bounds(self, dict.fromkeys(METRIC_NAMES, (0.001, MAX_MILLISECONDS)))
        if self.statistic not in get_args(Statistic):
            raise InputError(f"A target applies to {', '.join(get_args(Statistic))}, not to {self.statistic!r}.")

    @property
    def limits(self) -> dict[Metric, float]:
        return {metric: limit for metric in METRIC_NAMES if (limit := getattr(self, metric))}

    def misses(self, served: Served) -> list[Miss]:
        return [
            Miss(metric, self.statistic, limit, value)
            for metric, limit in self.limits.items()
            if (value := served.statistic(metric, self.statistic)) > limit
        ]


class Sizing(msgspec.Struct, frozen=True, kw_only=True):
    utilisation: float = 0.7  # the design rate, as a share of the most at which the fleet still meets its targets
    spare: int = 0  # replicas
    replicas: int | None = None  # judge a fleet of this size, rather than find one
    gpus_per_node: int = GPUS_PER_HOST
    precisions: tuple[Dtype, ...] = ()  # of the weights, to search among
    objective: Objective | None = None  # cost where there are prices, and otherwise GPUs

    def __post_init__(self) -> None:
        counts = {"spare": (0, MAX_REPLICAS), "replicas": (1, MAX_REPLICAS), "gpus_per_node": (1, 256)}
        check_bounds(self, {"utilisation": (0.01, 1), **counts})
        if self.objective not in (None, *get_args(Objective)):
            raise InputError(f"The objective is gpus or cost, not {self.objective!r}.")


class Prices(msgspec.Struct, frozen=True, kw_only=True):
    """In any one currency."""

    gpu_hour: float | Sequence[float] | None = None  # with several cards, one for each
    api_input: float = 0.0  # for a million tokens
    api_output: float = 0.0

    def __post_init__(self) -> None:
        check_bounds(self, dict.fromkeys(("api_input", "api_output"), (0, MAX_PRICE)))
        if not all(0 < price <= MAX_PRICE for price in self._hourly):
            raise InputError(f"The price of a GPU-hour must be above 0, and at most {MAX_PRICE:,}.")
        if (self.api_input or self.api_output) and not self._hourly:
            raise InputError("To compare with an API, give the price of a GPU-hour too: --price.")

    @property
    def _hourly(self) -> tuple[float, ...]:
        if isinstance(self.gpu_hour, Sequence):
            return tuple(self.gpu_hour)
        return () if self.gpu_hour is None else (self.gpu_hour,)

    def for_cards(self, cards: int) -> tuple[float | None, ...]:
        if self._hourly and len(self._hourly) != cards:
            raise InputError(f"Give one price for each card, with a decimal point: {cards}, not {len(self._hourly)}.")
        return self._hourly or (None,) * cards


def nearest_workable(miss: Miss) -> float:
    """A round target with a little room above what an idle replica gives."""
    roomy = 1.05 * miss.forecast_ms
    digit = 10.0 ** (math.floor(math.log10(roomy)) - 1)
    return math.ceil(roomy / digit) * digit
