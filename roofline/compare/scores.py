"""What cards are ranked by, how sure that is, and how the winner changes with the load."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Literal, NamedTuple

import msgspec

from ..frames import Rows
from ..schema.job import Job
from ..schema.plan import FleetOption, Plan

Measure = Literal["cost of the job", "cost of an hour", "cost of a token", "GPUs", "time for a request"]

_DOUBLINGS, _STEPS_A_DOUBLING = 2, 48  # either way from the planned load
_OF_TWO = 0.5**0.5  # two independent errors, each of this share, are as likely as one whole
_DIGITS = 9  # so that rounding does not break a tie


class Score(NamedTuple):
    """A cost or a number of GPUs, with its range. An infinite `high` means that a target may be out of reach."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> "Score":
        return Score(*(round(factor * each, _DIGITS) for each in self))

    def inverted(self) -> "Score":
        return Score(*(1 / each if each else math.inf for each in (self.value, self.high, self.low)))


class LoadRange(msgspec.Struct, frozen=True):
    """A range of rates over which the same cards win."""

    start: float
    end: float
    winners: tuple[str, ...]


def measure_of(job: Job) -> Measure:
    if job.asks_capacity:
        return "cost of a token" if job.sizing.objective == "cost" else "time for a request"
    if not job.prices.has_gpus or job.sizing.objective == "gpus":
        return "GPUs"
    if job.batch.batch_requests:
        return "cost of the job"
    return "cost of an hour" if job.has_goal else "cost of a token"


def gpus_of(plan: Plan) -> Score:
    fleet = plan.fleet
    low, high = (fleet.gpus_low, fleet.gpus_high or math.inf) if fleet.gpus_low else (fleet.gpus, fleet.gpus)
    return Score(fleet.gpus, low, high)


def rate_of(plan: Plan) -> Score:
    """The highest rate that the fleet carries, for a plan that has found one."""
    fleet, rate = plan.fleet, plan.fleet.max_rate or 0
    return Score(rate, rate if fleet.max_rate_low is None else fleet.max_rate_low, fleet.max_rate_high or rate)


def score(plan: Plan, measure: Measure) -> Score:
    """The less, the better."""
    if measure == "time for a request":
        return rate_of(plan).inverted()
    if measure == "GPUs" or not plan.cost:
        return gpus_of(plan)
    if measure == "cost of the job" and (run := plan.batch):
        return Score(run.hours, run.hours_low, run.hours_high).times(plan.cost.per_hour)
    if measure == "cost of an hour":
        return Score(*(plan.cost.per_hour_of(gpus, plan.fleet.gpus) for gpus in gpus_of(plan))).times(1)
    speed = rate_of(plan) if plan.fleet.max_rate else Score(*msgspec.structs.astuple(plan.output_tok_s))
    return speed.inverted().times(speed.value * plan.cost.per_million_output_tokens)


def own_range(plan: Plan, whole: Score, measure: Measure) -> Score:
    """The score within just that part of its card's error which another card does not share."""
    fleet, error = plan.fleet, plan.fleet.own_error**_OF_TWO
    low, high = whole.value / error, whole.value * error
    if measure in ("GPUs", "cost of an hour") and fleet.minimum_gpus and whole.low < whole.high:
        # A fleet grows in steps. If a target sets its size, the need may be anywhere within the last replica.
        serving, load = (
            fleet.replicas - fleet.spare,
            (fleet.utilisation or 0) * (fleet.sized_for_rate or 0) / (plan.load.rate or 1),
        )
        least, most = (
            (serving * load,) * 2 if fleet.sized_by == "capacity" else (max(serving - 1, serving * load), serving)
        )
        counts = max(1, math.ceil(least / error)), max(serving, math.ceil(most * error))
        low, high = (fleet.gpus * (count + fleet.spare) / fleet.replicas for count in counts)
        if plan.cost and measure != "GPUs":
            low, high = (plan.cost.per_hour_of(gpus, fleet.gpus) for gpus in (low, high))
    return Score(whole.value, min(max(low, whole.low), whole.value), min(high, whole.high))


def ratio(whole: tuple[Score, Score], own: tuple[Score, Score]) -> Score:
    """One card's score over another's, from their `whole` ranges and their `own` ones.

    Most of the error is in the model, the engine and the host, so it takes both cards to the same end of their ranges.
    Only their own parts can take them in opposite directions.
    """
    one, other = whole
    ends = [one.low / other.low, own[0].low / own[1].high, own[0].high / own[1].low]
    if min(one.high, other.high) < math.inf:
        ends.append(one.high / other.high)
    return Score(one.value / other.value, min(ends), max(ends)).times(1)


def cost_by_load(job: Job, plan: Plan) -> list[tuple[float, float]]:
    """The cost of an hour, or the GPUs, at each usual rate. A replica is taken to carry what it does in the plan.

    A fleet of a given size costs the same up to the rate that it can carry, and infinitely much beyond that.
    """
    layout, usual = plan.layout, job.scenarios[0].usual_rate
    options = [
        option
        for option in (plan.fleet, *plan.fleet.runners_up)
        if option.room and (option.layout.gpu, option.layout.weights) == (layout.gpu, layout.weights)
    ]
    if not (options and usual):
        return []

    def needed(option: FleetOption, growth: float) -> float:
        replicas = (
            math.ceil(round((option.replicas - option.spare) * growth / (option.room or 1), _DIGITS)) + option.spare
        )
        gpus: float = math.ceil(round(option.gpus * replicas / option.replicas, _DIGITS))
        if plan.fleet.minimum_gpus is None:
            gpus = option.gpus if growth <= (option.room or 0) else math.inf
        return (
            round(plan.cost.per_hour_of(gpus, plan.fleet.gpus), _DIGITS)
            if plan.cost and measure_of(job) != "GPUs"
            else gpus
        )

    steps = _DOUBLINGS * _STEPS_A_DOUBLING
    growths = (2 ** (step / _STEPS_A_DOUBLING) for step in range(-steps, steps + 1))
    return [(usual * growth, min(needed(option, growth) for option in options)) for growth in growths]


def winning_ranges(curves: Mapping[str, list[tuple[float, float]]]) -> Rows[LoadRange]:
    """The ranges of rates over which each card wins, from each one's `cost_by_load` for one job."""
    winners = []
    for points in zip(*curves.values(), strict=True):
        least = min(amount for _, amount in points)
        names = tuple(name for name, (_, amount) in zip(curves, points, strict=True) if amount == least < math.inf)
        winners.append((points[0][0], names))
    starts = [next(group) for _, group in groupby(winners, key=lambda each: each[1])]
    ends = [rate for rate, _ in (*starts[1:], *winners[-1:])]
    return Rows(LoadRange(start, end, names) for (start, names), end in zip(starts, ends, strict=True))
