"""The least traffic at which hosting costs no more than an API, counting the fleet that this traffic would need."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..workload.limits import MAX_RATE
from .fleet import Sized
from .job import Job
from .needs import Need, fewest

_MOST_REPLICAS = 1024  # beyond which a larger fleet is no cheaper for each request


class BreakEven(NamedTuple):
    rate: float
    gpus: int


def break_even(job: Job, layouts: Sequence[Sized], api_price: float) -> BreakEven | None:
    """The job's scenarios have rates, and all grow together. `api_price` is for one request of the first.

    So many replicas break even if they can carry the rate at which the API would send the same bill.
    """
    found = None
    for sized in sorted(layouts, key=lambda sized: sized.candidate.replica.gpus):
        found = _on_layout(job, sized, api_price, found.rate if found else math.inf) or found
    return found


def _on_layout(job: Job, sized: Sized, api_price: float, below: float) -> BreakEven | None:
    candidate, sizing = sized.candidate, job.sizing

    def rate_of(count: int) -> float:
        return candidate.bill(count, sizing.spare) / 3600 / api_price

    def carries(count: int) -> bool:
        growth = rate_of(count) / (job.scenarios[0].usual_rate or 1)
        grown = [replace(each.scaled(growth), requests=None) for each in job.scenarios]
        needs = (Need(candidate.replica, each, job.targets, 1 / sizing.utilisation) for each in grown)
        return rate_of(count) < MAX_RATE and all(need.holds(count) for need in needs)

    # Prefill workers are as many as this fleet needs, so it grows only as a whole.
    counts = [sized.serving] if candidate.prefill else range(1, _MOST_REPLICAS + 1)
    counts = counts[: bisect_left(counts, below, key=rate_of)]
    if not (counts and (carries(counts[0]) or carries(counts[-1]))):
        return None
    count = fewest(carries, counts[0], 1, counts[0], counts[-1]) or counts[-1]
    return BreakEven(rate_of(count), candidate.gpus(count, sizing.spare))
