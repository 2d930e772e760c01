"""Answers a job that has a fleet and targets but no load: the highest rate that the fleet carries."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError
from ...catalog.models import load_model
from ..calibration import Calibration
from ..explain.notes import with_lengths
from ..forecast.uncertainty import FAST, SLOW
from ..schema.job import Job
from ..schema.plan import Fleet
from ..search.candidates import candidates
from ..search.capacity import max_rate
from ..search.fleet_search import why_none_will_do
from .assemble import Solution

_CLOSE = 0.9  # of the best rate on one sample, within which another layout may still win
_RETREAT, _TRIES = 0.97, 8


def at_max_rate(given: Job, cards: Sequence[Calibration], solve: Callable[[Job], Solution]) -> Solution:
    """The plan at that rate, which is what `solve` gives if the rate is stated."""
    if given.split.is_asked and not given.split.prefill_replicas:
        raise InputError("With no load, prefill workers cannot be sized. Give --prefill-replicas, or a --rate.")
    models = [load_model(given.model, weights) for weights in given.precisions]
    context = given.setup.stated_length or models[0].max_context
    job = replace(given, scenarios=[replace(with_lengths(each, context), seed=0) for each in given.scenarios])
    fleets, _ = candidates(job, models, cards)
    rates = {fleet: max_rate(job, fleet) or 0 for fleet in fleets}
    likely = [fleet for fleet, rate in rates.items() if rate and rate >= _CLOSE * max(rates.values())]
    if not (rate := max((max_rate(job, fleet, confirm=True) or 0 for fleet in likely), default=0)):
        raise InfeasibleError(why_none_will_do(job, fleets))
    for _ in range(_TRIES):  # a server that is set up for a known rate can differ a little
        if not (solution := solve(given.at_rate(rate))).plan.problems:
            return Solution(replace(solution.plan, fleet=_with_capacity(job, solution, rate)), solution.chosen)
        rate = float(f"{_RETREAT * rate:.3g}")
    return solution


def _with_capacity(job: Job, solution: Solution, rate: float) -> Fleet:
    plan, chosen = solution

    def at(end: int) -> float:
        replica = chosen.replica.at_end(end, chosen.scenario, chosen.replicas)
        return max_rate(job, replace(chosen, replica=replica)) or 0

    pause = job.scenarios[[each.name for each in job.scenarios].index(chosen.scenario.name)].think_time
    users = int(rate * (plan.latency_ms.mean / 1e3 + pause))  # by Little's law
    low, high = (min(at(SLOW), rate), max(at(FAST), rate)) if job.has_ranges else (None, None)
    return replace(plan.fleet, max_rate=rate, max_rate_low=low, max_rate_high=high, max_users=users, think_time=pause)
