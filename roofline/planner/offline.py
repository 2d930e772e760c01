"""A batch job: so many requests, at full throughput, by a deadline."""

import math
from collections.abc import Sequence
from dataclasses import replace as changed
from typing import NamedTuple

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError
from ..schema.job import Job
from ..schema.plan import BatchRun, Plan
from ..search.fleet_search import Sized
from ..search.sensitivity import FAST, SLOW
from ..workload.limits import MAX_RATE, MIN_RATE
from ..workload.trace import in_words

_JUST_UNDER = 1 - 1e-6  # capacity, which itself counts as overload


class Pace(NamedTuple):
    rate: float  # of the whole fleet
    last_reply_s: float  # which nothing can shorten

    def seconds(self, requests: int) -> float:
        return (requests - 1) / self.rate + self.last_reply_s


def pace(sized: Sized) -> Pace:
    trials, workload = sized.candidate.replica.trials, sized.binding
    rate = _JUST_UNDER * sized.serving * trials.capacity(workload, sized.serving)
    return Pace(rate, trials.serve_alone(workload).statistic("latency_ms", "mean") / 1e3)


def best_of(job: Job, ranked: Sequence[Sized]) -> Sized:
    """Each card's fewest GPUs, and of those the soonest done. Between cards, prices decide if there are any."""
    requests, spare = job.batch.batch_requests or 1, job.sizing.spare

    def size(sized: Sized) -> tuple[bool, int, float]:
        is_late = bool(job.sizing.replicas) and not is_on_time(job, pace(sized))
        return is_late, sized.candidate.gpus(sized.serving, spare), pace(sized).seconds(requests)

    def cost(sized: Sized) -> tuple[bool, float]:
        is_late, _, seconds = size(sized)
        return is_late, sized.candidate.bill(sized.serving, spare) * seconds

    leaders = {sized.candidate.family: sized for sized in sorted(ranked, key=size, reverse=True)}.values()
    return min(leaders, key=cost) if job.prices.has_gpus and job.sizing.objective != "gpus" else min(leaders, key=size)


def is_on_time(job: Job, speed: Pace) -> bool:
    return speed.seconds(job.batch.batch_requests or 1) <= (job.batch.deadline or math.inf)


def check(job: Job) -> None:
    workload, *others = job.scenarios
    arrives = workload.rate or workload.peak_rate or workload.clients > 1 or workload.requests or workload.burst
    if arrives or others or job.targets.limits or job.routes or workload.growth or workload.retries:
        raise InputError(
            "A batch job sends --batch-requests as fast as they are served. Leave out rates, clients, growth, retries,"
            " latency targets, scenarios and routes."
        )


def in_time(job: Job, last_reply_s: float = 0) -> Job:
    """As a steady rate that would just finish it."""
    requests, deadline = job.batch.batch_requests or 1, job.batch.deadline
    if deadline and deadline <= last_reply_s:
        raise InfeasibleError(f"One request alone takes {in_words(last_reply_s)}. Give a later --deadline.")
    if (rate := requests / (deadline - last_reply_s) if deadline else MIN_RATE) > MAX_RATE:
        raise InputError(f"That is {rate:,.0f} requests a second, and the limit is {MAX_RATE:,}. Allow more time.")
    return at_rate(job, max(rate, MIN_RATE))


def at_rate(job: Job, rate: float) -> Job:
    workload = job.scenarios[0]
    untimed = workload.trace and workload.trace.without_times()
    return replace(
        job,
        scenarios=[replace(workload, rate=rate, concurrency=None, trace=untimed)],
        sizing=replace(job.sizing, utilisation=1),
    )


def finished(job: Job, plan: Plan, sized: Sized, gpu_range: tuple[int, int | None] | None) -> Plan:
    """`plan` is of that fleet at its full speed."""
    requests, deadline = job.batch.batch_requests or 1, job.batch.deadline
    hours = pace(sized).seconds(requests) / 3600
    run = BatchRun(
        requests=requests,
        deadline_hours=deadline and deadline / 3600,
        hours=hours,
        hours_low=min(hours, _seconds_at_an_end(sized, requests, FAST) / 3600),
        hours_high=max(hours, _seconds_at_an_end(sized, requests, SLOW) / 3600),
        output_tok_s=requests * sized.binding.mean_output / (3600 * hours),
        gpu_hours=hours * plan.fleet.gpus,
        cost=hours * plan.cost.per_hour if plan.cost else None,
        api_cost=job.prices.of_a_request(plan.load.input_len, plan.load.output_len) * requests or None,
    )
    problems, warnings = [], plan.warnings
    if deadline and 3600 * hours > deadline:
        problems.append(f"it takes {in_words(3600 * hours)}, and the deadline is {in_words(deadline)}")
    elif deadline and 3600 * run.hours_high > deadline:
        warnings = ["At the slow end of its range, this fleet would miss the deadline.", *warnings]
    fleet = replace(plan.fleet, outages=[], sized_for_rate=None, minimum_gpus=None, sized_by=None)
    if gpu_range:
        fleet = replace(fleet, gpus_low=gpu_range[FAST], gpus_high=gpu_range[SLOW])
    return replace(plan, batch=run, fleet=fleet, problems=problems, warnings=warnings)


def _seconds_at_an_end(sized: Sized, requests: int, end: int) -> float:
    replica = sized.candidate.replica.at_each_end()[end]
    error = replica.error(sized.binding, sized.serving)
    ratios = replica.reply_error(sized.binding, sized.serving)[end], 1 / error.throughput[1 - end]
    there = changed(sized, candidate=changed(sized.candidate, replica=replica))
    return pace(there).seconds(requests) * (min(ratios) if end == FAST else max(ratios))
