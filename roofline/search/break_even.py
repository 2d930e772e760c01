"""The least traffic at which hosting costs no more than an API, counting the fleet that this traffic would need."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace as changed
from typing import NamedTuple

from msgspec.structs import replace

from ..forecast.disaggregated import SplitModel
from ..schema.job import Job
from ..workload.limits import MAX_RATE
from .fleet_search import Candidate, Sized
from .replica_count import Need, fewest

# Beyond these, a larger fleet is no cheaper for each request.
_MOST_REPLICAS, _MOST_SPLIT_FLEETS = 1024, 8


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
    sizing = job.sizing

    def rate_of(count: int) -> float:
        return _fed(sized, count).bill(count, sizing.spare) / 3600 / api_price

    def carries(count: int) -> bool:
        growth, replica = rate_of(count) / (job.scenarios[0].usual_rate or 1), _fed(sized, count).replica
        grown = [replace(each.scaled(growth), requests=None) for each in job.scenarios]
        needs = (Need(replica, each, job.targets, 1 / sizing.utilisation) for each in grown)
        return rate_of(count) < MAX_RATE and all(need.holds(count) for need in needs)

    counts = range(1, (_MOST_SPLIT_FLEETS * sized.serving if sized.candidate.prefill else _MOST_REPLICAS) + 1)
    most = bisect_left(counts, below, key=rate_of)
    if not (most and (carries(1) or carries(most))):
        return None
    count = fewest(carries, 1, 1, 1, most) or most
    return BreakEven(rate_of(count), _fed(sized, count).gpus(count, sizing.spare))


def _fed(sized: Sized, count: int) -> Candidate:
    """With any prefill workers in the same proportion to so many replicas."""
    candidate, pool, own = sized.candidate, sized.candidate.prefill, sized.candidate.replica
    if not pool:
        return candidate
    workers = math.ceil(pool.workers * count / sized.serving)
    replica = SplitModel(own.deployment, own.calibration, pool.replica, workers)
    return changed(candidate, replica=replica, prefill=changed(pool, workers=workers))
