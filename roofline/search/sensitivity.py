"""How a fleet's size would change with the forecast's error, with no headroom, and with more traffic."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from ..forecast.uncertainty import FAST, SLOW
from ..schema.job import Job
from .fleet_search import Candidate, sized, suffices

_BISECTIONS = 4
_POOLED_ENOUGH = 4  # replicas, beyond which sharing a router evens their loads little more
_MOST_SPARE_CAPACITY = 8.0  # that is looked for


def gpu_range(job: Job, layouts: Sequence[Candidate]) -> tuple[int, int | None]:
    """The GPUs needed if steps are as fast, and as slow, as their range allows. None if no fleet would then do.

    `layouts` are the fleets of one card, starting with the chosen one.
    """
    best = layouts[0]
    high = next(filter(None, (_gpus_at(SLOW, job, fleet) for fleet in layouts)), None)
    return min(best.gpus, _gpus_at(FAST, job, best) or best.gpus), high and max(best.gpus, high)


def minimum_gpus(job: Job, layouts: Sequence[Candidate]) -> int:
    """The GPUs needed with no headroom and no spares, on whichever of the layouts then needs fewest."""
    gpus, bare = layouts[0].replicas * layouts[0].replica.gpus, job.with_sizing(utilisation=1)
    for fleet in layouts if job.headroom > 1 else ():
        guess = replace(fleet, replicas=math.ceil(fleet.replicas / job.headroom))
        if fleet is layouts[0] and _scales_in_proportion(job, guess):
            gpus = guess.replicas * fleet.replica.gpus
        least = int((fleet.replicas - 1) / job.headroom) + 1  # any fewer get a rate each that has already failed
        if smaller := sized(bare, guess, most=(gpus - 1) // fleet.replica.gpus, least=least):
            gpus = smaller.replicas * fleet.replica.gpus
    return gpus + sum(pool.min_workers * pool.replica.gpus for pool in layouts[0].replica.upstream)


def spare_capacity(job: Job, fleet: Candidate) -> float:
    """The traffic that the fleet would carry with its headroom intact, over the traffic that it was sized for."""
    count = fleet.replicas
    used = max(fleet.replica.utilisation(workload, count) or 0 for workload in job.scenarios)
    low, high = 1.0, min(1 / (used * job.headroom), count / (count - 1) if count > 1 else _MOST_SPARE_CAPACITY)
    if not job.targets.limits or high <= low:
        return max(low, high)
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if suffices(job.with_traffic_scaled(middle), fleet) else (low, middle)
    return low


def _scales_in_proportion(job: Job, fleet: Candidate) -> bool:
    """Whether a fleet of this size does as well as a larger one, if each of its replicas gets the same rate."""
    steady = all(each.design_rate and not (each.burst or each.conversations or each.requests) for each in job.scenarios)
    return steady and fleet.replicas > _POOLED_ENOUGH and not fleet.replica.upstream


def _gpus_at(end: int, job: Job, fleet: Candidate) -> int | None:
    """The GPUs that the same server would need at one end of its range, from which its latencies' ranges come too."""
    usual, workload = fleet.replica, fleet.scenario
    replica = usual.at_end(end, workload, fleet.replicas)
    if usual.upstream:  # a search over several pools is long, so each is taken in proportion
        slowdown = replica.step_model.slowdown
        own = math.ceil(slowdown.decode * fleet.replicas)
        return replace(fleet, replicas=own, replica=usual.with_upstream_scaled(slowdown.prefill)).gpus
    near = math.ceil(fleet.replicas * usual.speed_over(replica, workload))
    there = sized(job, replace(fleet, replica=replica, replicas=near), least=fleet.replicas if end == SLOW else 1)
    return there.gpus if there else None
