"""Finds the lowest rate at which hosting costs no more than an API, counting the fleet that this rate would need."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ..schema.job import Job
from ..workload.limits import MAX_RATE
from .fleet_search import Candidate, suffices
from .replica_count import galloping_search

# Beyond so many replicas, or so many times a fleet with several pools, a larger fleet is no cheaper for each request.
_MOST_REPLICAS, _MOST_COPIES = 1024, 8


class BreakEven(NamedTuple):
    rate: float
    gpus: int


def break_even(job: Job, layouts: Sequence[Candidate], api_price: float) -> BreakEven | None:
    """The job's scenarios have rates, and all grow together. `api_price` is for one request of the first."""
    found, job = None, replace(job, scenarios=[replace(each, requests=None) for each in job.scenarios])
    for fleet in sorted(layouts, key=lambda fleet: fleet.replica.gpus):
        found = _on_layout(job, fleet, api_price, found.rate if found else math.inf) or found
    return found


def _on_layout(job: Job, fleet: Candidate, api_price: float, below: float) -> BreakEven | None:
    """A fleet breaks even if it can carry the rate at which the API would send the same bill."""

    def rate_of(count: int) -> float:
        return fleet.scaled_to(count).cost_per_hour / 3600 / api_price

    def carries(count: int) -> bool:
        growth = rate_of(count) / (job.scenarios[0].usual_rate or 1)
        return rate_of(count) < MAX_RATE and suffices(job.with_traffic_scaled(growth), fleet.scaled_to(count))

    counts = range(1, (_MOST_COPIES * fleet.replicas if fleet.replica.upstream else _MOST_REPLICAS) + 1)
    most = bisect_left(counts, below, key=rate_of)
    if not (most and (carries(1) or carries(most))):
        return None
    count = galloping_search(carries, 1, 1, most) or most
    return BreakEven(rate_of(count), fleet.scaled_to(count).gpus)
