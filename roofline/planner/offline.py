"""Plans a batch job: a number of requests that are served at full throughput, by a deadline."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...catalog.errors import InfeasibleError, InputError
from ..forecast.uncertainty import FAST, SLOW
from ..schema.job import Job
from ..schema.plan import BatchRun, Plan
from ..search.fleet_search import Candidate
from ..workload.limits import MAX_RATE, MIN_RATE
from ..workload.trace import in_words

_JUST_UNDER = 1 - 1e-6  # capacity, which itself counts as overload


class Pace(NamedTuple):
    rate: float  # of the whole fleet
    last_reply_s: float  # which nothing can shorten

    def seconds(self, requests: int) -> float:
        return (requests - 1) / self.rate + self.last_reply_s


def pace(fleet: Candidate) -> Pace:
    simulator, workload = fleet.replica.simulator, fleet.scenario
    rate = _JUST_UNDER * fleet.replicas * simulator.max_throughput(workload, fleet.replicas)
    return Pace(rate, simulator.run_unloaded(workload).statistic("latency_ms", "mean") / 1e3)


def best_of(job: Job, ranked: Sequence[Candidate]) -> Candidate:
    """The fleet with the fewest GPUs, and of those the soonest done. Between cards, prices decide if there are any."""
    requests = job.batch.batch_requests or 1

    def size(fleet: Candidate) -> tuple[bool, int, float]:
        return job.has_fixed_size and not is_on_time(job, pace(fleet)), fleet.gpus, pace(fleet).seconds(requests)

    def cost(fleet: Candidate) -> tuple[bool, float]:
        is_late, _, seconds = size(fleet)
        return is_late, fleet.cost_per_hour * seconds

    leaders = {fleet.card_and_precision: fleet for fleet in sorted(ranked, key=size, reverse=True)}.values()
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


def as_a_rate(job: Job, last_reply_s: float) -> Job:
    """The job as the steady rate that would just finish it in time."""
    requests, deadline = job.batch.batch_requests or 1, job.batch.deadline
    if deadline and deadline <= last_reply_s:
        raise InfeasibleError(f"One request alone takes {in_words(last_reply_s)}. Give a later --deadline.")
    if (rate := requests / (deadline - last_reply_s) if deadline else MIN_RATE) > MAX_RATE:
        raise InputError(f"That is {rate:,.0f} requests a second, and the limit is {MAX_RATE:,}. Allow more time.")
    workload = job.scenarios[0]
    untimed = workload.trace and workload.trace.without_times()
    steady = replace(workload, rate=max(rate, MIN_RATE), concurrency=None, trace=untimed)
    return replace(job.with_sizing(utilisation=1), scenarios=[steady])


def at_full_speed(job: Job, fleet: Candidate) -> tuple[Job, Candidate]:
    """The job and its fleet, at the rate that keeps that fleet busy."""
    workload = replace(fleet.scenario, rate=pace(fleet).rate)
    fixed = replace(job.with_sizing(replicas=fleet.replicas), scenarios=[workload])
    return fixed, replace(fleet, scenario=workload)


def with_duration(job: Job, plan: Plan, fleet: Candidate, gpu_range: tuple[int, int | None] | None) -> Plan:
    """The plan of that fleet at its full speed, with the job's hours and cost."""
    requests, deadline = job.batch.batch_requests or 1, job.batch.deadline
    hours = pace(fleet).seconds(requests) / 3600
    run = BatchRun(
        requests=requests,
        deadline_hours=deadline and deadline / 3600,
        hours=hours,
        hours_low=min(hours, _seconds_at(FAST, fleet, requests) / 3600),
        hours_high=max(hours, _seconds_at(SLOW, fleet, requests) / 3600),
        output_tok_s=requests * fleet.scenario.mean_output / (3600 * hours),
        gpu_hours=hours * plan.fleet.gpus,
        cost=hours * plan.cost.per_hour if plan.cost else None,
        api_cost=job.prices.of_a_request(plan.load.input_len, plan.load.output_len) * requests or None,
    )
    problems, warnings = [], plan.warnings
    if deadline and 3600 * hours > deadline:
        problems.append(f"it takes {in_words(3600 * hours)}, and the deadline is {in_words(deadline)}")
    elif deadline and 3600 * run.hours_high > deadline:
        warnings = ["At the slow end of its range, this fleet would miss the deadline.", *warnings]
    described = replace(plan.fleet, outages=[], sized_for_rate=None, minimum_gpus=None, sized_by=None)
    if gpu_range:
        described = replace(described, gpus_low=gpu_range[FAST], gpus_high=gpu_range[SLOW])
    return replace(plan, batch=run, fleet=described, problems=problems, warnings=warnings)


def _seconds_at(end: int, fleet: Candidate, requests: int) -> float:
    """The job's duration at one end of the forecast's range."""
    replica = fleet.replica.at_end(end, fleet.scenario, fleet.replicas)
    return pace(replace(fleet, replica=replica)).seconds(requests)
