"""Finds the most traffic that a fleet of a given size carries within its targets."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from ..progress import report_progress
from ..schema.job import Job
from ..workload.limits import MAX_RATE, MIN_RATE
from .fleet_search import Candidate, problems
from .replica_count import galloping_search

_STEP = 1.015  # between the rates that are tried
_ABOVE_THE_ESTIMATE, _BELOW = 3.0, 2000.0  # the bounds of the search, as factors on the estimated capacity
_BUSIEST = 0.95  # of saturation. Above it, a queue takes longer to build up than a simulated sample lasts
_FIRST_TRY = 0.7  # of that capacity


def max_rate(job: Job, fleet: Candidate, confirm: bool = False) -> float | None:
    """The highest rate that holds in every scenario, to three digits. None if the targets are missed at any rate."""
    estimate = min(fleet.replicas * fleet.replica.estimate(each).max_rate / (1 + each.growth) for each in job.scenarios)
    return _highest(job.at_rate, fleet, estimate, confirm)


def max_growth(job: Job, fleet: Candidate) -> float | None:
    """The same for a job that has rates, as a multiple of them."""
    used = max(fleet.replica.utilisation(each, fleet.replicas) or 0 for each in job.scenarios)
    return _highest(job.with_traffic_scaled, fleet, 1 / used, confirm=False)


def _highest(loaded: Callable[[float], Job], fleet: Candidate, estimate: float, confirm: bool) -> float | None:
    report_progress(f"Finding what a fleet of {fleet.replica} can carry")
    top = min(_ABOVE_THE_ESTIMATE * estimate, MAX_RATE)

    def load(steps: int) -> float:
        return float(f"{top / _STEP**steps:.3g}")

    def steps_down_to(amount: float) -> int:
        return max(0, int(math.log(top / amount, _STEP)))

    def holds(steps: int, confirm: bool = False) -> bool:
        job = loaded(load(steps))
        if any((fleet.replica.utilisation(each, fleet.replicas) or 0) > _BUSIEST for each in job.scenarios):
            return False
        return not any(problems(job, replace(fleet, scenario=each), confirm=confirm) for each in job.scenarios)

    last = steps_down_to(max(estimate / _BELOW, MIN_RATE))
    steps = galloping_search(holds, min(steps_down_to(_FIRST_TRY * estimate), last), 0, last)
    if steps is not None and confirm:
        steps = galloping_search(lambda steps: holds(steps, confirm=True), steps, steps, last)
    return None if steps is None else load(steps)
