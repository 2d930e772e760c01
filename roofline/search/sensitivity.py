"""How sure a fleet's size is, and how much more traffic it would carry."""

import math
from collections.abc import Sequence
from dataclasses import replace as changed

from msgspec.structs import replace

from ..schema.job import MAX_REPLICAS, Job
from .fleet_search import Sized
from .replica_count import Need

FAST, SLOW = 0, 1  # the ends of a range

_HALVINGS = 4
_MOST_ROOM = 8.0  # that is looked for


def gpu_range(job: Job, layouts: Sequence[Sized]) -> tuple[int, int | None]:
    """If steps are as fast, or as slow, as their range allows. None if no fleet would then meet the targets.

    `layouts` are those of one card, the chosen one first.
    """
    best = layouts[0]
    gpus = best.candidate.gpus(best.serving, job.sizing.spare)
    high = next(filter(None, (_gpus_at_an_end(job, sized, SLOW) for sized in layouts)), None)
    return min(gpus, _gpus_at_an_end(job, best, FAST) or gpus), high and max(gpus, high)


def room(job: Job, sized: Sized) -> float:
    """The traffic that the fleet would carry with its headroom intact, over the traffic that it was sized for."""
    replica, count, headroom = sized.candidate.replica, sized.serving, 1 / job.sizing.utilisation
    used = max(replica.utilisation(workload, count) or 0 for workload in job.scenarios)
    low, high = 1.0, min(1 / (used * headroom), count / (count - 1) if count > 1 else _MOST_ROOM)
    if not job.targets.limits or high <= low:
        return max(low, high)
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        needs = (Need(replica, workload.scaled(middle), job.targets, headroom) for workload in job.scenarios)
        low, high = (middle, high) if all(need.holds(count) for need in needs) else (low, middle)
    return low


def _gpus_at_an_end(job: Job, sized: Sized, end: int) -> int | None:
    """Slower steps are, on a stretched clock, the same steps under more traffic and tighter targets."""
    candidate, replica = sized.candidate, sized.candidate.replica.at_each_end()[end]
    ratio = replica.reply_error(sized.binding, sized.serving)[end]
    if pool := candidate.prefill:  # each kind of worker in proportion, since their search is long
        fed = changed(candidate, prefill=changed(pool, workers=math.ceil(ratio * pool.workers)))
        decoding = candidate.replica.reply_error(sized.binding, sized.serving)[end]
        return fed.gpus(math.ceil(decoding * sized.serving), job.sizing.spare)
    targets = replace(job.targets, **{metric: limit / ratio for metric, limit in job.targets.limits.items()})
    count = 1
    for workload in job.scenarios:
        stretched = workload.scaled(ratio) if workload.design_rate else workload
        need = Need(replica, stretched, targets, 1 / job.sizing.utilisation)
        rough = need.roughly(count, MAX_REPLICAS)
        if not (sure := rough and need.surely(rough)):
            return None
        count = max(count, sure)
    return candidate.gpus(count, job.sizing.spare)
